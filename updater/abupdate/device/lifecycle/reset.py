"""Asking for a factory reset. The initrd carries it out, and strikes the request off when it is done."""

from abupdate import durable
from abupdate.device.record.device import Device
from abupdate.device.record.outcome import Outcome, Result
from abupdate.disk.initrd import RESET_REQUEST
from abupdate.disk.reserve import Reserve
from abupdate.errors import Code, Error


def is_pending(device: Device) -> bool:
    return (device.state_folder / RESET_REQUEST).exists()


def request(device: Device) -> Outcome:
    if not device.state_is_persistent:
        raise Error(
            "the state partition cannot be mounted, so it cannot hold the request",
            hint="Flash the card anew.",
            code=Code.STATE_UNAVAILABLE,
        )
    Reserve(device.state_folder).lend(lambda: durable.write(device.state_folder / RESET_REQUEST, b""))
    durable.sync_filesystem(device.state_folder)
    message = "The next boot clears /var, /home, /root and the changes to /etc."
    return Outcome(Result.REBOOT_NEEDED, device.running.version, message)


def cancel(device: Device) -> Outcome:
    if not is_pending(device):
        return Outcome(Result.NOTHING_TO_DO, device.running.version, "No factory reset is pending.")
    (device.state_folder / RESET_REQUEST).unlink()
    durable.sync_filesystem(device.state_folder)
    return Outcome(Result.DONE, device.running.version, "The factory reset is cancelled.")
