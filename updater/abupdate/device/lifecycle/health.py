"""Health checks: the units before boot-complete.target, and the executables in the drop-in folders."""

import os
import subprocess
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from abupdate.device.lifecycle import dropins, journal
from abupdate.errors import Code, Error
from abupdate.process import background, output

TARGET = "boot-complete.target"
TICK = 5  # seconds
# The exit status with which a check says that the fault may not be the release's.
TRY_AGAIN = os.EX_TEMPFAIL
NETWORK = "/network"  # in the note, while the built-in check waits; no file has that name
CHECKS_UNIT = "abupdate-checks.service"


@dataclass(frozen=True)
class Unhealthy:
    reason: str
    log: list[str]
    final: bool = True  # otherwise it only costs a try


class TryAgain(Error):
    code = Code.UNHEALTHY


def run_executables(folders: tuple[Path, ...], note: Path) -> None:
    """Runs the checks in order of name. `note` holds the name of one that is running or has failed."""
    unsure = None
    for path in dropins.find(folders):
        note.write_text(path.name, errors="surrogateescape")
        if (code := dropins.execute("health check", path)) == TRY_AGAIN:
            unsure = unsure or path.name  # a later one may yet find a fault that is the release's
        elif code:
            raise Error(f"the health check {path.name} failed with exit status {code}", code=Code.UNHEALTHY)
    if unsure:
        note.write_text(unsure, errors="surrogateescape")
        raise TryAgain(f"the health check {unsure} asks for another try")
    note.unlink(missing_ok=True)


def _first_column(*command: str) -> list[str]:
    return [line.split()[0] for line in output("systemctl", "--plain", "--no-legend", *command).splitlines()]


def show(properties: str, *units: str) -> list[dict[str, str]]:
    shown = output("systemctl", "show", f"--property=Id,{properties}", "--", *units) if units else ""
    return [dict(line.split("=", 1) for line in block.splitlines()) for block in shown.split("\n\n") if block]


def rewind() -> None:
    """Has the checks run again when the target is next started. A service that is one stays up."""
    [target] = show("After,Requires,Wants", TARGET)
    checks = set(target["After"].split()) & {*target["Requires"].split(), *target["Wants"].split()}
    done = [unit["Id"] for unit in show("SubState", *sorted(checks)) if unit["SubState"] == "exited"]
    output("systemctl", "stop", "--job-mode=ignore-requirements", "--", TARGET, *done)


def _restarted() -> list[str]:
    """Services that systemd starts again when they crash. They never show as failed while it does."""
    units = show("NRestarts,SubState", "*.service")
    return sorted(u["Id"] for u in units if u["NRestarts"] != "0" or "auto-restart" in u["SubState"])


def _describe(units: list[str], note: Path) -> str:
    check = note.read_text(errors="replace") if note.exists() else CHECKS_UNIT
    return ", ".join(check if unit == CHECKS_UNIT else unit for unit in units)


def _start(units: Sequence[str], end: float, tick: Callable[[], None]) -> int | None:
    """Returns systemctl's exit status, or None if the time has run out."""
    with background("systemctl", "start", "--job-mode=fail", "--", *units) as job:
        while job.returncode is None and time.monotonic() < end:
            tick()
            try:
                job.communicate(timeout=max(0, min(TICK, end - time.monotonic())))
            except subprocess.TimeoutExpired:
                continue
        return job.returncode


def wait(
    deadline: int, note: Path, *, tick: Callable[[], None], first: Sequence[str] = (), goal: str = TARGET
) -> Unhealthy | None:
    """Waits for the verdict, at most `deadline` seconds. Calls `tick` every TICK seconds meanwhile.

    A live trial has units to start `first`. As in a boot, only the checks say whether they work.
    """
    end = time.monotonic() + deadline
    status = None if first and _start(first, end, tick) is None else _start([goal], end, tick)
    timed_out = status is None

    failed = _first_column("list-units", "--failed")
    # A unit counts by being ordered before the target, whether or not the target requires it.
    checks = set(output("systemctl", "show", "--value", "--property=After", TARGET).split())
    failed_checks = [unit for unit in failed if unit in checks]
    unsure = [unit for unit in failed_checks if _exit_status(unit) == str(TRY_AGAIN)]
    if status == 0 and not failed_checks:
        return None
    restarted = [unit for unit in _restarted() if unit not in failed]
    crashed = [*restarted, *sorted(failed, key=checks.__contains__)]
    also = f"; restarted units: {', '.join(restarted)}" if restarted else ""
    if timed_out:
        jobs = [line.split() for line in output("systemctl", "--no-legend", "list-jobs").splitlines()]
        units = [job[1] for job in jobs if job[-1] == "running"]
        log = journal.of_this_boot(units, crashed)
        if _describe([unit for unit in units if unit in checks], note) == NETWORK and unsure == failed_checks:
            return Unhealthy(f"it could not reach its server within {deadline} s", log, final=False)
        waiting = f"; still waiting for {_describe(units, note)}" if units else ""
        return Unhealthy(f"the health checks did not pass within {deadline} s{waiting}{also}", log)
    others = [unit for unit in failed if unit not in checks]
    final = not unsure or unsure != failed_checks
    reason = f"{goal} was not reached"
    if failed_checks:
        answer = "failed" if final else "asked for another try"
        reason = f"the health check {_describe(failed_checks, note)} {answer}"
    if others:
        reason += f"; failed units: {', '.join(others)}"
    return Unhealthy(reason + also, journal.of_this_boot(failed, crashed), final)


def _exit_status(unit: str) -> str:
    return output("systemctl", "show", "--value", "--property=ExecMainStatus", unit)
