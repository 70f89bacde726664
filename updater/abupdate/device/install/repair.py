"""Repairing the running release from its own bundle."""

from abupdate.boot.deployment import Deployment
from abupdate.device.install import download, verify
from abupdate.device.install import plan as planning
from abupdate.device.lifecycle import boot_sets
from abupdate.device.record.device import Device
from abupdate.release.bundle import Bundle
from abupdate.release.manifest import Manifest
from abupdate.release.reader import BundleReader, Unfit


def staged_copy(device: Device) -> Deployment | None:
    """A sound one of the running release."""
    staged = device.pending
    return staged if staged and staged.id == device.running.id and not verify.verify(device, staged) else None


def examine(device: Device, bundle: Bundle) -> tuple[BundleReader, Manifest, planning.Plan | None]:
    """There is no plan if the release's own files are sound."""
    if bundle.header.base:
        raise Unfit("a delta cannot repair a release")
    reader = download.open_reader(device, bundle, None)
    installed = verify.intact_manifest(device, device.running)
    release = installed or reader.manifest
    if (damage := verify.damage_of(device, device.running, release.entries)) or not installed:
        return reader, release, planning.from_files(device, reader, planning.without(release.entries, damage))
    return reader, release, None


def repair_boot_files(device: Device, deployment: Deployment, release: Manifest) -> bool:
    """In place: the entry names them already, so a trial would prove nothing. Returns whether any was bad."""
    repaired = device.loader.entries.restore_files(deployment, release, device.tree(deployment))
    if deployment != device.running or device.state.boot_sets.trial:
        return repaired
    return boot_sets.renew(device) if verify.boot_set_damage(device, deployment) else repaired
