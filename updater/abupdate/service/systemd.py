"""All that the service asks of the system around it: the clock, timers, units and the reboot."""

import json
import os
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from abupdate import log
from abupdate.device.lifecycle import health
from abupdate.errors import Code, Error
from abupdate.process import run

# It has to run in emergency mode too, where sysinit.target is not reached.
_TIMER = (
    "AccuracySec=1s",
    "DefaultDependencies=no",
    "Conflicts=shutdown.target",
    "Before=shutdown.target",
    "IgnoreOnIsolate=yes",
)
_AFTER_KILLED_RUN = 900  # seconds
_FREEZING = 30
_CGROUPS = Path("/sys/fs/cgroup")
_SYSTEM = (
    *("abupdate-", "systemd-", "dbus.", "init.scope", "multipathd."),
    *("getty@", "serial-getty@", "session-", "ssh.", "sshd@", "wpa_supplicant"),
)


def _groups(parent: Path) -> Iterator[Path]:
    for group in sorted(parent.glob("*/")):
        if group.suffix == ".slice":
            yield from _groups(group)
        elif group.suffix in (".service", ".scope") and not group.name.startswith(_SYSTEM):
            yield group


def _set_frozen(groups: list[Path], value: str) -> None:
    for group in groups:
        with log.ignoring(f"reaching {group.name}", OSError):  # it may have ended since
            (group / "cgroup.freeze").write_text(value)


class Systemd:
    def local_time(self) -> time.struct_time:
        return time.localtime()

    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    def start(self, unit: str) -> None:
        run("systemctl", "start", "--no-block", unit)

    def schedule(self, seconds: float, *, first: bool) -> None:
        """A timer for each run of abupdate-auto.service, since the server and the window say when one is due.

        A later one counts from the end of this run: a timer that elapsed during it would start nothing.
        """
        delay = max(1, round(seconds))
        timer = [f"--on-unit-inactive={_AFTER_KILLED_RUN if first else delay}"]
        timer += [f"--on-active={delay}"] * first
        self._replace_timer("abupdate-auto", timer)

    def schedule_report(self, seconds: float) -> None:
        """From the end of this run of abupdate-report.service."""
        self._replace_timer("abupdate-report", [f"--on-unit-inactive={max(1, round(seconds))}"])

    def _replace_timer(self, name: str, options: list[str]) -> None:
        run("systemctl", "stop", f"{name}.timer", check=False)
        properties = [f"--timer-property={line}" for line in _TIMER]
        run("systemd-run", "--no-block", f"--unit={name}.service", *options, *properties)

    def inhibitors(self) -> list[str]:
        """Not through systemctl, which also holds back for anyone who is logged in, as for a kiosk's user."""
        logind = ["org.freedesktop.login1", "/org/freedesktop/login1", "org.freedesktop.login1.Manager"]
        answer = run("busctl", "--json=short", "call", *logind, "ListInhibitors", check=False)
        if answer.returncode:
            # Without logind, nobody can hold a lock.
            has_logind = not run("systemctl", "is-active", "systemd-logind", check=False).returncode
            return ["whoever logind does not name"] if has_logind else []
        locks = json.loads(answer.stdout)["data"][0]
        return [who for what, who, _, mode, *_ in locks if "shutdown" in what.split(":") and mode != "delay"]

    def reboot(self) -> None:
        """The policy has weighed the inhibitors. The caller is done, so it is deaf to the shutdown."""
        before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM, signal.SIGHUP})
        try:
            run("systemctl", "--no-block", "--check-inhibitors=no", "reboot")
        except BaseException:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)
            raise

    def reset(self) -> None:
        """Stops no unit first."""
        run("systemctl", "reboot", "--force")
        time.sleep(60)

    def notify(self, message: str) -> None:
        import socket

        if address := os.environ.get("NOTIFY_SOCKET"):
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
                sender.sendto(message.encode(), "\0" + address[1:] if address[0] == "@" else address)

    def await_checks(
        self,
        deadline: int,
        note: Path,
        tick: Callable[[], None],
        first: Sequence[str] = (),
        goal: str = health.TARGET,
    ) -> health.Unhealthy | None:
        return health.wait(deadline, note, tick=tick, first=first, goal=goal)

    def rewind_checks(self) -> None:
        health.rewind()

    def run_unit(self, unit: str) -> None:
        """Until it says that it is ready, or has ended."""
        run("systemctl", "start", unit, check=False)

    def run_for(self, unit: str, seconds: int, command: Sequence[str]) -> str:
        """For a program that forks once it is ready. Returns its last words, if it fails before that."""
        run("systemctl", "stop", unit, check=False)
        options = [
            f"--unit={unit}",
            "--collect",
            "--service-type=forking",
            f"--property=RuntimeMaxSec={seconds}",
        ]
        if not run("systemd-run", *options, "--", *command, check=False).returncode:
            return ""
        run("journalctl", "--sync", check=False)
        said = run(
            "journalctl", "--boot", "--output=cat", "--lines=1", f"--identifier={command[0]}", check=False
        )
        return said.stdout.decode(errors="replace").strip() or "it has ended"

    def survey(self, units: Sequence[str]) -> tuple[list[str], list[str]]:
        """Those of them that there is reason to stop, and those that a boot would start or that were up."""
        found = health.show(
            "LoadState,ActiveState,WantedBy,RequiredBy", *(u.replace("@.", "@*.") for u in units)
        )
        up = [unit["Id"] for unit in found if unit["ActiveState"] != "inactive"]
        wanted = (u["Id"] for u in found if u["WantedBy"] or u["RequiredBy"] or u["LoadState"] == "not-found")
        return up, sorted({*up, *wanted})

    def stop(self, units: Sequence[str]) -> None:
        """What only requires them stays up."""
        if units:
            run("systemctl", "stop", "--job-mode=ignore-requirements", "--", *units)

    def reload(self) -> None:
        run("systemctl", "daemon-reload")

    def applications(self) -> list[str]:
        """The units with processes that are not the system's own."""
        return [group.name for group in _groups(_CGROUPS)]

    @contextmanager
    def frozen(self, units: Sequence[str], note: Path) -> Iterator[None]:
        """Should this process be killed meanwhile, its unit thaws the control groups that `note` lists.

        Not through systemctl, whose thaw can fail, and leave a unit frozen.
        """
        groups, end = (
            [group for group in _groups(_CGROUPS) if group.name in units],
            time.monotonic() + _FREEZING,
        )
        note.touch(0o600)
        note.write_text("".join(f"{group}\n" for group in groups))
        try:
            _set_frozen(groups, "1")
            for group in groups:
                with suppress(FileNotFoundError):
                    while "frozen 1" not in (group / "cgroup.events").read_text():
                        if time.monotonic() > end:
                            raise Error(f"{group.name} cannot be frozen", code=Code.TIMEOUT)
                        time.sleep(0.01)
            yield
        finally:
            _set_frozen(groups, "0")
            note.unlink()

    def is_heading_for(self, *targets: str) -> bool:
        """Also true of a target that was left again, as emergency mode is when the checks start after it."""
        if b"start" in run("systemctl", "--no-legend", "list-jobs", *targets).stdout.split():
            return True
        times = run("systemctl", "show", "--value", "--property=ActiveEnterTimestampMonotonic", *targets)
        return any(reached != b"0" for reached in times.stdout.split())
