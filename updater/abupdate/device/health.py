"""Health checks: the units before boot-complete.target, and the executables in the drop-in folders."""

import os
import subprocess
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from abupdate.device import journal
from abupdate.errors import Error, explain
from abupdate.process import output, run

TARGET = "boot-complete.target"
# A file in a later folder replaces the one of the same name in an earlier folder.
FOLDERS = (Path("/usr/lib/abupdate/health.d"), Path("/etc/abupdate/health.d"))
TICK = 5  # seconds
_CHECKS_UNIT = "abupdate-checks.service"


@dataclass(frozen=True)
class Unhealthy:
    reason: str
    log: list[str]


def run_executables(folders: tuple[Path, ...], note: Path) -> None:
    """Runs the checks in order of name. `note` holds the name of one that is running or has failed."""
    checks = {path.name: path for folder in folders if folder.is_dir() for path in folder.iterdir()}
    for name, path in sorted(checks.items()):
        # Masked by a link to /dev/null, or an editor's leavings.
        if path.is_char_device() or name.startswith(".") or name.endswith("~"):
            continue
        note.write_text(name, errors="surrogateescape")
        # A check that has lost its execute bit must not count as passed.
        if not path.is_file() or not os.access(path, os.X_OK):
            raise Error(f"the health check {path} is not executable", hint="Run chmod +x on it.")
        try:
            code = subprocess.run([path], stdin=subprocess.DEVNULL).returncode
        except OSError as error:
            raise Error(f"cannot run the health check {explain(error)}", hint="Check its #! line.") from None
        if code:
            raise Error(f"the health check {name} failed with exit status {code}")
    note.unlink(missing_ok=True)


def _first_column(*command: str) -> list[str]:
    return [line.split()[0] for line in output("systemctl", "--plain", "--no-legend", *command).splitlines()]


def _queued_or_active(*units: str) -> bool:
    jobs = output("systemctl", "--no-legend", "list-jobs", *units).split()
    return "start" in jobs or not run("systemctl", "is-active", *units, check=False).returncode


def in_emergency() -> bool:
    return _queued_or_active("emergency.target", "rescue.target")


def interrupted() -> bool:
    return _queued_or_active("emergency.target", "rescue.target", "shutdown.target")


def _describe(units: list[str], note: Path) -> str:
    check = note.read_text(errors="replace") if note.exists() else _CHECKS_UNIT
    return ", ".join(check if unit == _CHECKS_UNIT else unit for unit in units)


def wait(deadline: int, note: Path, *, tick: Callable[[], None]) -> Unhealthy | None:
    """Waits for the verdict, at most `deadline` seconds. Calls `tick` every TICK seconds meanwhile."""
    end = time.monotonic() + deadline
    with subprocess.Popen(
        ["systemctl", "start", "--job-mode=fail", TARGET], stderr=subprocess.DEVNULL
    ) as job:
        while job.returncode is None and time.monotonic() < end:
            tick()
            try:
                job.wait(max(0, min(TICK, end - time.monotonic())))
            except subprocess.TimeoutExpired:
                continue
        timed_out = job.returncode is None
        job.kill()

    if timed_out:
        jobs = [line.split() for line in output("systemctl", "--no-legend", "list-jobs").splitlines()]
        units = [job[1] for job in jobs if job[-1] == "running"]
        waiting = f"; still waiting for {_describe(units, note)}" if units else ""
        return Unhealthy(
            f"the health checks did not pass within {deadline} s{waiting}", journal.of_this_boot(units)
        )
    failed = _first_column("list-units", "--failed")
    # A unit counts by being ordered before the target, whether or not the target requires it.
    checks = set(output("systemctl", "show", "--value", "--property=After", TARGET).split())
    failed_checks = [unit for unit in failed if unit in checks]
    if not job.returncode and not failed_checks:
        return None
    others = [unit for unit in failed if unit not in checks]
    reason = f"{TARGET} was not reached"
    if failed_checks:
        reason = f"the health check {_describe(failed_checks, note)} failed"
    if others:
        reason += f"; failed units: {', '.join(others)}"
    return Unhealthy(reason, journal.of_this_boot(failed))
