"""The one way to change a device's deployments: lock, recover, change, save."""

from collections.abc import Iterator
from contextlib import contextmanager

from abupdate import progress
from abupdate.device.lifecycle import trial
from abupdate.device.record.device import Device
from abupdate.device.record.this_boot import housekeeping


@contextmanager
def changing(device: Device) -> Iterator[None]:
    """The lock comes with `attach`, since a talk with a server holds it across several changes."""
    assert device.locked
    recover(device)
    yield
    device.save_state()


def recover(device: Device) -> None:
    """Finishes what a power cut, a reset or a killed command has left."""
    if device.loader.repair():
        progress.warn("the boot partition needed a repair")
        with housekeeping("restoring the boot files", device.boot):
            device.restore_boot_files(device.default)
    trial.reject_if_final(device)
    trial.finish_commit(device)
