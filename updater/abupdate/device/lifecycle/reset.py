"""Asking for a factory reset. The initrd carries it out, and strikes the request off when it is done."""

from pathlib import Path

from abupdate import durable
from abupdate.boot.deployment import Deployment
from abupdate.device.record.device import Device
from abupdate.device.record.outcome import Outcome, Result
from abupdate.device.record.this_boot import ThisBoot
from abupdate.disk.initrd import FORGET_OWNER, RESET_REQUEST
from abupdate.disk.reserve import Reserve
from abupdate.errors import Code, Error

_MARK = "usr/lib/abupdate/forgets-owner"  # in a release whose initrd heeds FORGET_OWNER


def is_pending(device: Device) -> bool:
    return (device.state_folder / RESET_REQUEST).exists()


def check(device: Device, *, keep_setup: bool | None) -> None:
    if not device.state_is_persistent:
        raise Error(
            "the state partition cannot be mounted, so it cannot hold the request",
            hint="Flash the card anew.",
            code=Code.STATE_UNAVAILABLE,
        )
    if keep_setup is None and (found := setup_of_unknown_origin(device)):
        raise Error(
            f"this card does not say whether the factory or an owner set up {', '.join(found)}",
            hint="Add --forget-setup to remove that, or --keep-setup to keep it.",
            details={"found": found},
            code=Code.NOT_CONFIRMED,
        )


def setup_of_unknown_origin(device: Device) -> list[str]:
    from abupdate.device.setup import ownership  # not for `status`

    state = device.state_folder
    return [ownership.describe(state, path) for path in ownership.of_unknown_origin(state)]


def request(device: Device, *, keep_setup: bool | None = None) -> Outcome:
    """Unless `keep_setup` says otherwise, what an owner has set up goes too."""
    check(device, keep_setup=keep_setup)
    state, content = device.state_folder, "" if keep_setup else f"{FORGET_OWNER}\n"
    Reserve(state).lend(lambda: durable.write(state / RESET_REQUEST, content.encode()))
    durable.sync_filesystem(state)
    message = "The next boot clears /var, /home, /root and the changes to /etc."
    if not keep_setup:
        is_done = prepare_for(device, *filter(None, (device.armed, device.default)))
        message += (
            f" The owner's SSH keys and network settings {'are removed already' if is_done else 'go too'}."
        )
    return Outcome(Result.REBOOT_NEEDED, device.running.version, message)


def prepare_for(device: Device, *upcoming: Deployment) -> bool:
    """An older initrd would clear only the data. For one, it removes the set-up now, and returns True."""
    file = device.state_folder / RESET_REQUEST
    if not file.exists() or FORGET_OWNER.encode() not in file.read_bytes():
        return False
    if all((device.tree(deployment) / _MARK).exists() for deployment in upcoming):
        return False
    _forget_owner(device.state_folder)
    return True


def forget_owner(boot: ThisBoot) -> None:
    """The initrd runs this before it formats the data partition."""
    _forget_owner(boot.state)


def _forget_owner(state: Path) -> None:
    from abupdate.device.setup import ownership

    ownership.forget_owner(state)


def cancel(device: Device) -> Outcome:
    if not is_pending(device):
        return Outcome(Result.NOTHING_TO_DO, device.running.version, "No factory reset is pending.")
    (device.state_folder / RESET_REQUEST).unlink()
    durable.sync_filesystem(device.state_folder)
    return Outcome(Result.DONE, device.running.version, "The factory reset is cancelled.")
