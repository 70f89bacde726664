"""The monthly check of the card: a scrub, and the boot files, which no checksum of Btrfs covers."""

from typing import Any

from abupdate import progress
from abupdate.boot.deployment import Deployment
from abupdate.device import attach
from abupdate.device.install import repair, verify
from abupdate.device.lifecycle.change import recover
from abupdate.device.record.device import Device
from abupdate.device.record.this_boot import ThisBoot
from abupdate.device.storage import scrub
from abupdate.errors import Error, explain


def run(boot: ThisBoot) -> None:
    # An update waits for the system partitions, since it may add and remove devices, but not for the data.
    with attach.running(boot, write=True, wait=True) as device:
        results = scrub.scrub_systems(device)
        try:
            recover(device)
        except (Error, OSError) as error:
            progress.warn(f"the boot files are not checked: {explain(error)}")
            damaged = []
        else:
            damaged = [d.number for d in device.committed if not _is_sound(device, d, results[d.partition])]
    results |= {name: scrub.scrub(mount, repair=True) for name, mount in scrub.other_mounts(device)}
    scrub.save(device.state_folder, results, damaged)


def _is_sound(device: Device, deployment: Deployment, scrubbed: dict[str, Any]) -> bool:
    """Once its boot files are mended from the release's own copies. The rest takes its bundle."""
    try:
        if repair.mend_boot_files(device, deployment, device.manifest(deployment)):
            progress.warn(f"the boot files of release {deployment.version} were damaged, and are mended")
        # A bad block may lie in another release, or in none.
        if (scrubbed["finished"] and not scrubbed["errors"]) or not verify.verify(device, deployment):
            return True
        progress.warn(f"release {deployment.version} is damaged")
    except (Error, OSError) as error:
        progress.warn(f"release {deployment.version} is damaged: {explain(error)}")
    return False
