"""Checking a maker's watchdog times.

The Pi's timer takes a time modulo 16 s. For a longer time, the kernel restarts it every 8 s. So 120 s
arms 8 s, and the device resets by itself.
"""

from contextlib import suppress
from pathlib import Path

from abupdate import parsing
from abupdate.build.project.findings import Finding

_SETTINGS = ("RuntimeWatchdogSec", "RebootWatchdogSec", "ShutdownWatchdogSec", "KExecWatchdogSec")
_RANGE, _SAFE = 16, 10


def check(tree: Path) -> list[Finding]:
    folders = [tree / top / "systemd" for top in ("usr/lib", "usr/local/lib", "etc")]
    drop_ins = {file.name: file for folder in folders for file in folder.glob("system.conf.d/*.conf")}
    last = {}
    for file in [tree / "etc/systemd/system.conf", *(drop_ins[name] for name in sorted(drop_ins))]:
        shown = f"/{file.relative_to(tree)}"
        for number, line in parsing.lines(file.read_bytes() if file.is_file() else b"", shown):
            name, _, value = (part.strip() for part in line.partition("="))
            if name in _SETTINGS:
                last[name] = f"{shown}, line {number}: {name}={value}", value
    findings = []
    for place, value in last.values():
        with suppress(ValueError):  # such as "off"
            seconds = parsing.seconds(value)
            if seconds >= _RANGE and (armed := seconds % _RANGE) < _SAFE:
                message = f"{place} would arm a Pi's watchdog for only {armed} s, and reset a healthy device"
                findings.append(Finding(message, f"Write {seconds - armed + _RANGE - 1}s."))
    return findings
