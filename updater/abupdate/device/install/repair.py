"""Mending the running release from its own bundle."""

from functools import partial

from abupdate.device import hooks, verify
from abupdate.device.install import apply
from abupdate.device.install import plan as planning
from abupdate.device.lifecycle import upkeep
from abupdate.device.model import Device
from abupdate.device.outcome import Outcome, Result
from abupdate.errors import Code, Error
from abupdate.release import opening
from abupdate.release.bundle import Bundle
from abupdate.release.reader import Unfit


def repair(device: Device, source: str) -> Outcome:
    running = device.running
    with apply.authenticated(device, source) as bundle:
        if bundle.header.id != running.id:
            raise Error(
                f"the bundle's release {bundle.header.version} is not the running {running.version}"
                + ", locally changed" * running.local,
                hint="Name the bundle that it came from, or install this one with 'abupdate apply'.",
                code=Code.INVALID_ARGUMENT,
            )
        upkeep.prepare(device)
        planning.require_default(device)
        with apply.metered(device, bundle):
            outcome = opening.or_full(bundle, partial(_mend, device))
    apply.tidy(device)
    return outcome


def _mend(device: Device, bundle: Bundle) -> Outcome:
    running, version = device.running, device.running.version
    name = f"Release {version}, mended,"
    if (staged := device.pending) and staged.id == running.id and not verify.verify(device, staged):
        return apply.arm(device, staged, name)
    if bundle.header.base:
        raise Unfit("a delta cannot mend a release")
    contents = apply.open_contents(device, bundle, None)
    installed = verify.intact_manifest(device, running)
    release = installed or contents.manifest
    damage = verify.damage_of(device, running, release.entries)
    if damage or not installed:
        hooks.ask(device, version)
        plan = planning.from_files(device, contents, planning.without(release.entries, damage))
        return apply.arm(device, apply.install(device, contents, plan), name)
    # The default's entry names these too, so a trial would prove nothing.
    if lacking := device.esp.lacking(upkeep.boot_files(running, release)):
        device.esp.copy(lacking, device.tree(running))
        return Outcome(Result.DONE, version, f"The boot files of release {version} are mended.")
    return Outcome(Result.NOTHING_TO_DO, version, f"Release {version} is intact.")
