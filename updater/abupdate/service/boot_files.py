"""Looking for rot in the kernel and initrd that a trial shares with the running release.

They are most of what a small update would read. Nothing needs them before the next boot, so they are
checked as the device shuts down.
"""

from collections.abc import Collection

from abupdate import log, progress
from abupdate.service.access import Access, Attached

UNIT = "abupdate-boot-files.service"


def checked_at_shutdown(device: Attached) -> Collection[str]:
    """The names of the files that staging need not read. There are none, unless the unit has started."""
    if device.boot:
        with log.ignoring(f"starting {UNIT}"):
            device.access.systemd.start(UNIT)
            return device.loader.entries.files_of(device.running)
    return ()


def at_shutdown(access: Access) -> None:
    """For whatever can boot next. It takes the lock only to repair."""
    with access.reading() as device:
        # A trial mostly has the default's files.
        upcoming = {device.loader.entries.files_of(d): d for d in (device.armed, device.default) if d}
        damaged = [d for d in upcoming.values() if device.loader.entries.damaged_files(d, device.manifest(d))]
    if not damaged:
        return
    with access.writing("repair", quietly=True) as device, device.locked():
        device.loader.entries.repair()
        for deployment in filter(device.deployments.__contains__, damaged):
            device.restore_boot_files(deployment)
            progress.warn(f"the boot files of release {deployment.version} were damaged, and are repaired")
