"""The maker's programs that hear of each step of an update. They do not run for a disk at a workstation."""

from pathlib import Path

from abupdate import progress
from abupdate.device import attach
from abupdate.device.lifecycle import dropins
from abupdate.device.record.device import Device
from abupdate.device.record.this_boot import ThisBoot
from abupdate.errors import Code, Error

TIMEOUT = 300
_MOST_WAITING = 8


class Veto(Error):
    """A hook says "not now"."""

    code = Code.VETOED


def _hooks(device: Device) -> list[Path]:
    return dropins.find(dropins.folders(device.root, "hooks.d")) if device.root else []


def _call(hook: Path, event: str, version: str) -> None:
    if status := dropins.execute("hook", hook, event, version, timeout=TIMEOUT):
        raise Error(f"the hook {hook.name} ended with exit status {status}", code=Code.PROGRAM_FAILED)


def run_before(device: Device, version: str) -> None:
    for hook in _hooks(device):
        try:
            _call(hook, "before-stage", version)
        except Error as error:
            hint = error.hint or "Run the command again later."
            raise Veto(f"release {version} is held back: {error}", hint=hint) from None


def run_after(device: Device, event: str, version: str) -> None:
    for hook in _hooks(device):
        try:
            _call(hook, event, version)
        except Error as error:
            progress.warn(f"{event}: {error}")


def queue(device: Device, event: str, version: str) -> None:
    """For later in this boot. It is saved with the state, so that no power cut loses it."""
    if _hooks(device):
        device.state.events = [*device.state.events, [event, version]][-_MOST_WAITING:]


def run_queued(boot: ThisBoot) -> None:
    """Without the lock, so that a hook may run any verb."""
    with attach.running(boot, write=False) as device:
        for event, version in (told := device.state.events):
            run_after(device, event, version)
    with attach.running(boot, write=True, wait=True) as device:
        device.state.events = device.state.events[len(told) :]
        device.save_state()
