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
from abupdate.errors import Error, explain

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
    sets, slots, set_id = device.state.boot_sets, device.loader.slots, ""
    sets.trial = None
    try:
        if not (files := of(device, deployment)) or (set_id := files.id) == slots.active().id:
            return None
        if slots.lacks_tryboot():
            decline(device, deployment, set_id, f"{IGNORED}; update the EEPROM")
            return None
        _note_proven(device)
        sets.trial = SetTrial(deployment.number, *slots.fill(files), tries)
    except (Error, OSError) as error:
        decline(device, deployment, set_id, str(explain(error)))
    return sets.trial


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
    """A rollback has no trial, so it brings back only a set on which its target has run."""
    sets, slots = device.state.boot_sets, device.loader.slots
    sets.trial = None
    if target.number in sets.proven and slots.are_used():
        if of(device, target):
            prepare(device, target, tries=0)
        elif slots.active().name and slots.holds(Slot("", "")):
            sets.trial = SetTrial(target.number, "", "", 0)
    return sets.trial


def finish_switch(device: Device) -> bool:
    """Follows the entry's write in a commit or a rollback. Returns whether there was a set to activate."""
    sets, slots = device.state.boot_sets, device.loader.slots
    if not (trial := trial_of(device, device.default)) or not trial.proven:
        return False
    try:
        if slots.holds(Slot(trial.slot, trial.id)):
            slots.activate(trial.slot)
            text = f"{trial.id or 'the one that was flashed'} is active"
            history.record(device.state, history.Event.BOOT_SET, device.default, text)
        sets.trial, sets.declined, sets.reason = None, "", ""
    except (Error, OSError) as error:
        decline(device, device.default, trial.id, str(explain(error)))
    return True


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
        device.loader.slots.activate(device.loader.slots.fill(files).name)
    return bool(files)
