"""The monthly check of the card, and the repair of what it finds."""

from typing import Any

from abupdate import progress
from abupdate.boot.deployment import Deployment
from abupdate.device.install import repair, verify
from abupdate.device.lifecycle import trial
from abupdate.device.record.device import Device
from abupdate.device.record.outcome import Result
from abupdate.device.storage import scrub
from abupdate.errors import Code, Error, explain
from abupdate.service import locks, operations
from abupdate.service.access import Access, Attached
from abupdate.service.install import Installer
from abupdate.sources.channel import Channel
from abupdate.sources.files import authenticated
from abupdate.sources.source import Source


def run(access: Access) -> None:
    """A scrub, and a check of the boot files, which no checksum of Btrfs covers.

    It holds the lock for the system partitions, since an update may add and remove devices. Whoever wants
    that lock stops it.
    """
    with access.writing("scrub") as device:
        with device.locked():
            if holder := locks.for_updates(access.boot).holder():
                raise Error(f"the scrub makes way for {holder}", code=Code.BUSY)
            results, damaged = scrub.scrub_systems(device), []
            try:
                trial.recover(device)
            except (Error, OSError) as error:
                progress.warn(f"the boot files are not checked: {explain(error)}")
            else:
                damaged = [
                    d.number for d in device.committed if not _is_sound(device, d, results[d.partition])
                ]
        results |= {name: scrub.scrub(mount, repair=True) for name, mount in scrub.other_mounts(device)}
        scrub.save(device.state_folder, results, damaged)


def _is_sound(device: Device, deployment: Deployment, scrubbed: dict[str, Any]) -> bool:
    """Once its boot files are repaired from the release's own copies. The rest takes its bundle."""
    try:
        if repair.repair_boot_files(device, deployment, device.manifest(deployment)):
            progress.warn(f"the boot files of release {deployment.version} were damaged, and are repaired")
        # A bad block may lie in another release, or in none.
        if (scrubbed["finished"] and not scrubbed["errors"]) or not verify.verify(device, deployment):
            return True
        progress.warn(f"release {deployment.version} is damaged")
    except (Error, OSError) as error:
        progress.warn(f"release {deployment.version} is damaged: {explain(error)}")
    return False


def repair_from_channel(device: Attached, server: Source) -> bool:
    """For a running release that the scrub has found damaged. Returns whether a sound copy is staged."""
    boot, running, staged = device.access.boot, device.running, device.staged
    if running.number not in scrub.damaged(device) or (staged and staged.id != running.id):
        return False
    if staged and staged == device.armed:
        return True
    is_rejected = device.state.rejection(running.id)
    if isinstance(server, Channel) and not is_rejected:
        for release in server.index().releases:
            if release.id == running.id:
                with authenticated(device, server.bundle(release).location, size=release.size) as bundle:
                    outcome = Installer(device).repair(bundle)
                progress.say(operations.announce(device, outcome).message)
                boot.warn("damage", None)
                if outcome.result is not Result.REBOOT_NEEDED:
                    scrub.note_repaired(device, running.number)
                return outcome.result is Result.REBOOT_NEEDED
    why = "its repaired copy was rejected" if is_rejected else "no channel has its bundle"
    progress.warn(text := f"release {running.version} is damaged, and {why}; the next update replaces it")
    boot.warn("damage", text)
    return False
