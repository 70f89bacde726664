"""What systemd reads in a release: the presets of units, the watchdog's times, and the clock's epoch."""

import os
import re
import time
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from abupdate import parsing
from abupdate.build.boot import kernel
from abupdate.build.project.findings import Finding
from abupdate.build.steps.packaged import Packaged
from abupdate.errors import Code, Error

_PRESETS = "99-abupdate-packages.preset"  # the first match counts, so any other preset overrules it
_WATCHDOGS = ("RuntimeWatchdogSec", "RebootWatchdogSec", "ShutdownWatchdogSec", "KExecWatchdogSec")
_RANGE, _SAFE = 16, 10
DATE_VARIABLE = "ABUPDATE_DATE"
_EPOCH = "usr/lib/clock-epoch"
# As in "#1 SMP Debian 6.12.57-1 (2025-11-05)".
_BANNER = re.compile(rb"Linux version [^\0\n]*\((\d{4}-\d\d-\d\d)\)")


def _is_the_projects(tree: Path, scope: str, name: str, packaged: Packaged) -> bool:
    """Also if it replaces a package's unit, or gives it an [Install] section."""
    folders = [tree / top / "systemd" / scope for top in ("etc", "usr/local/lib", "usr/lib")]
    units = [folder / name for folder in folders]
    drop_ins = [path for folder in folders for path in (folder / f"{name}.d").glob("*.conf")]
    return any(
        path.is_file()
        and not path.is_symlink()
        and not packaged.has(path)
        and b"[Install]" in path.read_bytes()
        for path in (*units, *drop_ins)
    )


def write_presets(tree: Path, packaged: Packaged) -> None:
    """Keeps Debian's units as their packages have left them.

    mkosi runs `systemctl preset-all`, which enables every unit that no preset names. That suits a project's
    own. But a package enables what it needs as it installs, and the rest of its units are optional.
    """
    for scope in ("system", "user"):
        lines = ["# As their packages, or the project's scripts, have left them.\n"]
        lines += [
            f"ignore {path.name}\n"
            for path in sorted((tree / "usr/lib/systemd" / scope).iterdir())
            if path.is_file() and not path.is_symlink() and b"[Install]" in path.read_bytes()
            if not _is_the_projects(tree, scope, path.name, packaged)
        ]
        (folder := tree / f"usr/lib/systemd/{scope}-preset").mkdir(exist_ok=True)
        (folder / _PRESETS).write_text("".join(lines))


def check_watchdog(tree: Path) -> list[Finding]:
    """The Pi's timer takes a time modulo 16 s. For a longer time, the kernel restarts it every 8 s.

    So 120 s arms 8 s, and the device resets by itself.
    """
    folders = [tree / top / "systemd" for top in ("usr/lib", "usr/local/lib", "etc")]
    drop_ins = {file.name: file for folder in folders for file in folder.glob("system.conf.d/*.conf")}
    last = {}
    for file in [tree / "etc/systemd/system.conf", *(drop_ins[name] for name in sorted(drop_ins))]:
        shown = f"/{file.relative_to(tree)}"
        for number, line in parsing.lines(file.read_bytes() if file.is_file() else b"", shown):
            name, _, value = (part.strip() for part in line.partition("="))
            if name in _WATCHDOGS:
                last[name] = f"{shown}, line {number}: {name}={value}", value
    findings = []
    for place, value in last.values():
        with suppress(ValueError):  # such as "off"
            seconds = parsing.seconds(value)
            if seconds >= _RANGE and (armed := seconds % _RANGE) < _SAFE:
                message = f"{place} would arm a Pi's watchdog for only {armed} s, and reset a healthy device"
                findings.append(Finding(message, f"Write {seconds - armed + _RANGE - 1}s."))
    return findings


def set_epoch(tree: Path, named: str) -> None:
    """systemd starts the clock no earlier than the time of /usr/lib/clock-epoch.

    That comes from the sources, and never from the builder's clock, so that a build can be repeated.
    """
    banner = _BANNER.search((kernel.folder(tree) / "vmlinuz").read_bytes())
    dates = [_seconds(banner[1].decode())] if banner else []
    if named:
        try:
            dates.append(_seconds(named))
        except ValueError:
            raise Error(f"{DATE_VARIABLE} must be a date such as 2026-12-31", code=Code.BAD_PROJECT) from None
        if dates[-1] > time.time() + 86400:
            hint = "No device would set its clock back from there."
            raise Error(f"{DATE_VARIABLE}={named} lies in the future", hint=hint, code=Code.BAD_PROJECT)
    # mkosi has made the file, with the date that it gives every file.
    if (path := tree / _EPOCH).exists():
        os.utime(path, (max([int(path.stat().st_mtime), *dates]),) * 2)


def _seconds(date: str) -> int:
    return int(datetime.strptime(date, "%Y-%m-%d").replace(tzinfo=UTC).timestamp())
