"""Which boot set a deployment gets, and what came of trying it. `trial` arms and commits by these answers.

A set that cannot be installed or tried never holds a release up: that then runs on the active set.
"""

from abupdate import log, progress
from abupdate.boot.boot_set import BootSet
from abupdate.boot.deployment import Deployment
from abupdate.boot.slots import Slot
from abupdate.device.record import history
from abupdate.device.record.device import Device
from abupdate.device.record.state import SetTrial
from abupdate.errors import Code, Error, explain

IGNORED = "the firmware ignores the request to try it"
DID_NOT_START = "its boot set did not start"


def of(device: Device, deployment: Deployment) -> BootSet | None:
    return BootSet.of(device.tree(deployment)) if device.loader.slots.are_used() else None


def trial_of(device: Device, deployment: Deployment) -> SetTrial | None:
    trial = device.state.boot_sets.trial
    return trial if trial and trial.deployment == deployment.number else None


def running_trial(device: Device) -> SetTrial | None:
    """The trial of the set on which the device runs now."""
    trial = trial_of(device, device.running) if device.boot else None
    return trial if trial and not trial.probing and device.loader.slots.booted() == trial.slot else None


def decline(device: Device, deployment: Deployment, set_id: str, why: str) -> None:
    sets = device.state.boot_sets
    sets.trial, sets.declined = None, set_id
    sets.reason = f"the boot set of release {deployment.version} is not in use: {why}"
    progress.warn(sets.reason)
    history.record(device.state, history.Event.BOOT_SET, deployment, f"{set_id} is not in use: {why}")


def prepare(device: Device, deployment: Deployment, *, tries: int) -> SetTrial | None:
    """Fills the idle slot, unless the deployment's set is the active one. No tryboot may be armed."""
    sets, set_id = device.state.boot_sets, ""
    sets.trial = None
    try:
        if files := of(device, deployment):
            set_id = files.id
            _fill(device, deployment, files, tries)
    except (Error, OSError) as error:
        decline(device, deployment, set_id, str(explain(error)))
    return sets.trial


def _fill(device: Device, deployment: Deployment, files: BootSet, tries: int) -> None:
    slots = device.loader.slots
    if files.id == slots.active().id:
        return
    if slots.lacks_tryboot():
        decline(device, deployment, files.id, f"{IGNORED}; update the EEPROM")
        return
    _note_proven(device)
    slot = slots.fill(files)
    slots.aim_tryboot(slot.name)  # so that arming has nothing left to write to the firmware partition
    device.state.boot_sets.trial = SetTrial(deployment.number, *slot, tries)


def aim_tryboot(device: Device, deployment: Deployment, trial: SetTrial, slot: str) -> bool:
    """Declines the set, and returns False, if no tryboot of `slot` can be asked for."""
    try:
        _require_whole(device, trial)
        device.loader.slots.aim_tryboot(slot)
    except (Error, OSError) as error:
        decline(device, deployment, trial.id, str(explain(error)))
        return False
    return True


def _require_whole(device: Device, trial: SetTrial) -> None:
    if not device.loader.slots.holds(Slot(trial.slot, trial.id)):
        raise Error("its slot no longer holds it", code=Code.DAMAGED_DISK)


def _note_proven(device: Device) -> None:
    sets, active = device.state.boot_sets, device.loader.slots.active()
    proven = []
    for deployment in device.committed:
        with log.ignoring("reading an earlier release's boot set"):
            files = None if deployment.number in sets.proven else of(device, deployment)
            if deployment.number in sets.proven or (files.id == active.id if files else not active.name):
                proven.append(deployment.number)
    sets.proven = proven


def prepare_return(device: Device, target: Deployment) -> SetTrial | None:
    """A rollback has no trial, so it brings back only a set on which its target has run, or else raises."""
    sets, slots = device.state.boot_sets, device.loader.slots
    sets.trial = None
    if target.number in sets.proven and slots.are_used():
        try:
            if files := of(device, target):
                _fill(device, target, files, 0)
            elif slots.active().name and slots.holds(Slot("", "")):
                slots.aim_tryboot("")
                sets.trial = SetTrial(target.number, "", "", 0)
        except (Error, OSError) as error:
            cause = explain(error)
            raise cannot_return(target, str(cause), cause.code) from None
    return sets.trial


def cannot_return(target: Deployment, why: str, code: Code = Code.DAMAGED_DISK) -> Error:
    return Error(
        f"nothing is rolled back, since release {target.version} cannot have its boot set: {why}",
        hint="Apply that release with --allow-downgrade, which gives it a trial on the active set.",
        code=code,
    )


def activate(device: Device, trial: SetTrial) -> str | None:
    """Follows the entry's write in a commit or a rollback. A failure declines the set, and is returned."""
    sets, slots = device.state.boot_sets, device.loader.slots
    try:
        _require_whole(device, trial)
        slots.activate(trial.slot, of(device, device.default))
    except (Error, OSError) as error:
        if not _is_active(device, trial):  # it may have failed after the write that decides
            decline(device, device.default, trial.id, why := str(explain(error)))
            return why
    text = f"{trial.id or 'the one that was flashed'} is active"
    history.record(device.state, history.Event.BOOT_SET, device.default, text)
    sets.trial, sets.declined, sets.reason = None, "", ""
    return None


def _is_active(device: Device, trial: SetTrial) -> bool:
    with log.ignoring("reading config.txt"):
        return device.loader.slots.active() == Slot(trial.slot, trial.id)
    return False


def is_due(device: Device) -> bool:
    """Whether the running release, which is committed, should give its set a trial of its own."""
    if device.pending or device.running != device.default or not (files := of(device, device.running)):
        return False
    sets = device.state.boot_sets
    if files.id != device.loader.slots.active().id:
        return files.id != sets.declined
    sets.trial, sets.declined, sets.reason = None, "", ""
    return False


def waits_for_reboot(device: Device) -> bool:
    trial = trial_of(device, device.default)
    return bool(trial and trial.alone and device.loader.tryboot_armed())


def renew(device: Device) -> bool:
    """Replaces the active set by a sound copy in the other slot, so that a power cut cannot make it worse."""
    if files := of(device, device.running):
        device.loader.slots.activate(device.loader.slots.fill(files).name, files)
    return bool(files)
