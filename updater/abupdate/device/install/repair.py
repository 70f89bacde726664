"""Mending the running release from its own bundle."""

from functools import partial

from abupdate.boot.deployment import Deployment
from abupdate.device.install import apply, download, verify
from abupdate.device.install import plan as planning
from abupdate.device.install.apply import ServerProbe
from abupdate.device.lifecycle import boot_sets, hooks
from abupdate.device.lifecycle.change import changing
from abupdate.device.record.device import Device
from abupdate.device.record.outcome import Outcome, Result
from abupdate.errors import Code, Error
from abupdate.release import opening
from abupdate.release.bundle import Bundle
from abupdate.release.manifest import Manifest
from abupdate.release.reader import Unfit


def repair(device: Device, bundle: Bundle, reaches_server: ServerProbe) -> Outcome:
    running = device.running
    if bundle.header.id != running.id:
        changed = ", locally changed" if running.local else ""
        raise Error(
            f"the bundle's release {bundle.header.version} is not the running {running.version}{changed}",
            hint="Name the bundle that it came from, or install this one with 'abupdate apply'.",
            code=Code.INVALID_ARGUMENT,
        )
    with changing(device):
        planning.require_default(device)
        with apply.metered(device, bundle):
            outcome = opening.or_full(bundle, partial(_mend, device, reaches_server))
    apply.drop_downloads(device)
    return outcome


def _mend(device: Device, reaches_server: ServerProbe, bundle: Bundle) -> Outcome:
    running, version = device.running, device.running.version
    name = f"Release {version}, mended,"
    if (staged := device.pending) and staged.id == running.id and not verify.verify(device, staged):
        return apply.arm(device, staged, reaches_server, name=name)
    if bundle.header.base:
        raise Unfit("a delta cannot mend a release")
    reader = download.open_reader(device, bundle, None)
    installed = verify.intact_manifest(device, running)
    release = installed or reader.manifest
    damage = verify.damage_of(device, running, release.entries)
    if damage or not installed:
        hooks.run_before(device, version)
        plan = planning.from_files(device, reader, planning.without(release.entries, damage))
        return apply.arm(device, apply.install(device, reader, plan), reaches_server, name=name)
    if mend_boot_files(device, running, release):
        return Outcome(Result.DONE, version, f"The boot files of release {version} are mended.")
    return Outcome(Result.NOTHING_TO_DO, version, f"Release {version} is intact.")


def mend_boot_files(device: Device, deployment: Deployment, release: Manifest) -> bool:
    """In place: the entry names them already, so a trial would prove nothing. Returns whether any was bad."""
    mended = device.loader.restore_files(deployment, release, device.tree(deployment))
    if deployment != device.running or device.state.boot_sets.trial:
        return mended
    return boot_sets.renew(device) if verify.boot_set_damage(device, deployment) else mended
