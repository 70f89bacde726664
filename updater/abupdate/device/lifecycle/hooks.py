"""The maker's programs that hear of each step of an update. They do not run for a disk at a workstation."""

from collections.abc import Sequence
from pathlib import Path

from abupdate import progress
from abupdate.device.lifecycle import dropins
from abupdate.device.record.device import Device
from abupdate.errors import Code, Error

FOLDER = "hooks.d"
TIMEOUT = 300
_MOST_WAITING = 8
_NOT_RUN = (126, 127)  # how shells, env and the loader of libraries say that a program could not start


def find(device: Device) -> list[Path]:
    return dropins.find(dropins.folders(device.root, FOLDER)) if device.root else []


def call(hook: Path, event: str, version: str, *, timeout: int | None = None) -> None:
    status = dropins.execute("hook", hook, event, version, timeout=timeout or TIMEOUT)
    if status in _NOT_RUN:
        raise dropins.CannotRun(
            f"the hook {hook.name} could not run a program: exit status {status}",
            hint="Check its #! line, and that the release has what it calls.",
        )
    if status:
        raise Error(f"the hook {hook.name} ended with exit status {status}", code=Code.PROGRAM_FAILED)


def run_before(device: Device, version: str, *, can_veto: bool = True) -> None:
    """Only a hook that ran can veto. One that cannot run would hold back the release that fixes it."""
    for hook in find(device):
        try:
            call(hook, "before-stage", version)
        except Error as error:
            if can_veto and not isinstance(error, dropins.CannotRun):
                message = f"release {version} is held back: {error}"
                raise Error(message, hint="Run the command again later.", code=Code.VETOED) from None
            progress.warn(f"before-stage: {error}")
            if device.boot and isinstance(error, dropins.CannotRun):
                device.boot.warn("hooks", f"{error}, so it holds no update back")


def run_after(device: Device, event: str, version: str, *, only: Sequence[Path] = ()) -> list[Path]:
    """Returns those that ran and failed."""
    failed = []
    for hook in only or find(device):
        try:
            call(hook, event, version)
        except Error as error:
            progress.warn(f"{event}: {error}")
            failed += [] if isinstance(error, dropins.CannotRun) else [hook]
    return failed


def queue(device: Device, event: str, version: str) -> None:
    """For later in this boot. It is saved with the state, so that no power cut loses it."""
    if find(device):
        device.state.events = [*device.state.events, [event, version]][-_MOST_WAITING:]
