"""The trial, as a state machine. No other module changes a trial, a rejection, the default or the one-shot.

    NONE         arm              ARMED
    ARMED        begin            RUNNING, after a boot
    ARMED        begin_live       RUNNING, without one; and by call_off_live ARMED again
    RUNNING      mark_healthy     HEALTHY
    HEALTHY      commit           COMMITTED, and by finish_commit NONE
    HEALTHY      commit           ARMED without its boot set, if that cannot become the active one
    RUNNING      fail             FAILED, as does HEALTHY
    RUNNING      (a reset)        INTERRUPTED, as does HEALTHY
    FAILED       retry_or_reject  ARMED while tries remain, else NONE; as does INTERRUPTED
    FAILED       reject_if_final  NONE
    ARMED        disarm           NONE
    any          roll_back        NONE

The phase is not stored. It follows from the state partition and the boot loader, so that no power cut
between a write to one and a write to the other can make it wrong. Each transition orders its writes so
that such a cut leaves another of these phases.

A recall is the trial of a release that was committed before: open_recall arms it, and once it is at NONE
again, close_recall puts back whatever that has changed.

A boot set goes through the phases with its release. If the release is committed without it, as an older
updater does, the set has a trial alone: arm_set, begin_set, and then commit_set or fail_set.
"""

from copy import deepcopy
from enum import Enum, auto
from functools import cmp_to_key

from abupdate import progress
from abupdate.boot.deployment import Deployment, DeploymentState
from abupdate.device.lifecycle import boot_sets, hooks, journal, reset
from abupdate.device.record import history
from abupdate.device.record.device import Device
from abupdate.device.record.history import Event
from abupdate.device.record.state import Failure, Recall, Recalled, SetTrial, State, Trial
from abupdate.device.record.this_boot import Condition, housekeeping
from abupdate.errors import Error, explain
from abupdate.release.version import compare

MOST_REJECTIONS = 100


class Phase(Enum):
    NONE = auto()
    ARMED = auto()  # the next boot starts it
    RUNNING = auto()
    HEALTHY = auto()  # it runs, and has passed its checks
    FAILED = auto()  # with a reason
    INTERRUPTED = auto()  # a try is spent, and nothing says how it ended
    COMMITTED = auto()  # past the commit point, with the rest still to do


class Start(Enum):
    """What follows from the boot set on which this boot runs."""

    GO_ON = auto()
    SET_ON_TRIAL = auto()
    SET_FAILED = auto()
    PROBE = auto()  # the device has to reboot, at no cost to the trial


def phase(device: Device) -> Phase:
    trial, deployment = device.state.trial, device.pending
    if not trial or not deployment:
        return Phase.NONE
    if deployment.committed:
        return Phase.COMMITTED
    is_running = deployment == device.running
    if not is_running and deployment == device.armed:
        return Phase.ARMED
    if trial.failure:
        return Phase.FAILED
    if not is_running:
        return Phase.INTERRUPTED
    return Phase.HEALTHY if trial.healthy else Phase.RUNNING


def undecided(device: Device) -> Trial | None:
    """The trial that is running and has no verdict against it."""
    is_open = phase(device) in (Phase.RUNNING, Phase.HEALTHY) and not awaits_another(device)
    return device.state.trial if is_open else None


def awaits_another(device: Device) -> bool:
    """Whether this boot's trial is void, since it ran on a boot set that could not be committed."""
    return bool(device.boot and device.boot.has(Condition.TRIAL_AGAIN))


def trial_of(device: Device, deployment: Deployment) -> Trial | None:
    trial = device.state.trial
    return trial if trial and trial.install == deployment.number else None


def _pending(device: Device) -> tuple[Trial, Deployment]:
    trial, deployment = device.state.trial, device.pending
    assert trial and deployment
    return trial, deployment


def _drop_rejection(state: State, release_id: str) -> None:
    state.rejected = [failure for failure in state.rejected if failure.id != release_id]


def _reject(state: State, failure: Failure) -> None:
    _drop_rejection(state, failure.id)
    while len(state.rejected) >= MOST_REJECTIONS:
        # The lowest version is the last that any source would offer again.
        state.rejected.remove(min(state.rejected, key=lambda old: cmp_to_key(compare)(old.version)))
    state.rejected.append(Failure(failure.version, failure.id, failure.reason))
    state.fallback = failure


def _fall_back(device: Device, deployment: Deployment, failure: Failure) -> None:
    _reject(device.state, failure)
    if trial_of(device, deployment):
        device.state.trial = device.state.boot_sets.trial = None
    history.record(device.state, Event.REJECTED, deployment, failure.reason)
    hooks.queue(device, "after-fallback", deployment.version)
    device.save_state()


def recover(device: Device) -> None:
    """Finishes what a power cut, a reset or a killed command has left."""
    if device.loader.entries.repair():
        progress.warn("the boot partition needed a repair")
        with housekeeping("restoring the boot files", device.boot):
            device.restore_boot_files(device.default)
    reject_if_final(device)
    finish_commit(device)


def is_unfinished(device: Device) -> bool:
    """Whether `recover` has a trial to end."""
    trial = device.state.trial
    has_failed = bool(trial and trial.failure and trial.failure.final and device.pending != device.running)
    is_recall_over = bool(device.state.recall and not is_recall(device))
    return has_failed or is_recall_over or phase(device) is Phase.COMMITTED


def arm(device: Device, deployment: Deployment, *, needs_server: bool) -> None:
    """Counts a try, then sets the one-shot: a power cut in between may cost a try, but never gives one."""
    state = device.state
    earlier = trial_of(device, deployment)
    if earlier and phase(device) is Phase.ARMED:
        return
    with housekeeping("preparing the factory reset", device.boot):
        reset.prepare_for(device, deployment)
    _drop_rejection(state, deployment.id)
    tries = (earlier.tries if earlier else state.tries_used.pop(deployment.id, 0)) + 1
    set_trial = _prepare_set(device, deployment, tries)
    needs_data = device.data.persistent or device.data.locked
    state.trial = Trial(deployment.number, deployment.id, tries, needs_data, needs_server)
    history.record(state, Event.ARMED, deployment, f"try {tries} of {device.config.tries}")
    device.save_state()
    _set_one_shot(device, deployment, set_trial)


def _prepare_set(device: Device, deployment: Deployment, tries: int) -> SetTrial | None:
    if device.state.boot_sets.trial:
        device.loader.set_one_shot(None)  # or a power cut could lead into a slot that is half filled
    return boot_sets.prepare(device, deployment, tries=tries)


def _set_one_shot(device: Device, deployment: Deployment | None, set_trial: SetTrial | None) -> None:
    device.loader.set_one_shot(deployment, slot=set_trial.slot if set_trial else None)


def _make_default(device: Device, deployment: Deployment, set_trial: SetTrial | None) -> str | None:
    """With a set, that takes two writes. Should the power fail between them, the new pair boots once more.

    If the second fails, the first is undone, and the reason returned.
    """
    if set_trial:
        set_trial.proven = True
        device.save_state()
    _set_one_shot(device, deployment if set_trial else None, set_trial)
    device.loader.set_default(deployment)
    return _finish_set(device)


def _finish_set(device: Device) -> str | None:
    """A release does not stay the default without the set that was to come with it. Returns any failure."""
    default = device.default
    if not (set_trial := boot_sets.trial_of(device, default)) or not set_trial.proven:
        return None
    failure = boot_sets.activate(device, set_trial)
    if failure and not set_trial.alone and device.committed[1:]:
        if trial_of(device, default):
            _arm_without_set(device, device.loader.entries.uncommit(default))
            return failure
        _drop_rejection(device.state, device.committed[1].id)
        device.loader.set_default(device.committed[1])
    device.loader.set_one_shot(None)
    device.save_state()
    return failure


def _arm_without_set(device: Device, deployment: Deployment) -> None:
    """It has passed its trial on a set that cannot become the active one. That costs it no try."""
    trial, _ = _pending(device)
    device.loader.set_one_shot(None)
    trial.healthy, trial.failure = False, None
    history.record(device.state, Event.ARMED, deployment, "once more, on the active boot set")
    device.save_state()
    device.loader.set_one_shot(deployment)
    if device.boot and deployment == device.running:
        device.boot.enter(Condition.TRIAL_AGAIN)
        device.boot.stay_up()


def disarm(device: Device, reason: str) -> None:
    """Calls off a trial that is not running, without a verdict. A try that never began is given back."""
    if device.staged:
        trial, deployment = _pending(device)
        device.state.tries_used = {trial.id: trial.tries - bool(device.armed)}
        device.loader.set_one_shot(None)
        device.state.trial = device.state.boot_sets.trial = None
        history.record(device.state, Event.UNSTAGED, deployment, reason)
        device.save_state()
        close_recall(device)


def is_recall(device: Device) -> bool:
    """Whether the trial is that of an earlier release, to which a recall leads."""
    recall, trial = device.state.recall, device.state.trial
    return bool(recall and trial and trial.install == recall.target)


def open_recall(device: Device, recall: Recall, target: Deployment) -> None:
    """The recalled release is rejected in advance, since the updater that commits may know of no recall."""
    state, default, fallback = device.state, device.default, device.state.fallback
    _reject(state, Failure(default.version, default.id, "it is recalled"))
    state.recall, state.fallback = recall, fallback
    data = "that release's" if recall.with_data else "today's"
    history.record(state, Event.RECALLED, default, f"to release {target.version}, with {data} data")
    device.save_state()
    target = device.loader.entries.uncommit(target)
    _prepare_recall(device)
    arm(device, target, needs_server=True)


def _prepare_recall(device: Device) -> None:
    if (recall := device.state.recall) and recall.with_data:
        from abupdate.device.userdata.recall import prepare

        device.data.require()
        prepare(
            device.data.records, source=recall.source, target=recall.target, version=device.default.version
        )


def close_recall(device: Device) -> None:
    """Unless it was only called off, the same recall has no further trial."""
    state = device.state
    if not (recall := state.recall) or is_recall(device) or device.running != device.default:
        return
    from abupdate.device.userdata import recall as data

    target, store = device.deployment(recall.target), device.data.records
    entry = state.recalled_of(recall.id) or Recalled(recall.id)
    if device.data.persistent:
        data.withdraw(store, recall.target)
    if device.default.number != recall.source:
        entry.serial = recall.serial
    else:
        # The initrd tells a failed trial from a committed one by the entry, so that has to wait for it.
        open_trials = (*store.open_trials(), *device.data.etc_trials())
        if not device.data.persistent or recall.target in open_trials or data.is_unfinished(store):
            return
        if target and target.uncommitted:
            device.loader.entries.recommit(target)
        _drop_rejection(state, recall.id)
        if target and (failure := state.rejection(target.id)):
            entry.serial = recall.serial
            entry.problem = f"the return to release {target.version} has failed: {failure.reason}"
            _drop_rejection(state, target.id)  # a recall with other data may fare better
    state.note_recalled(entry)
    state.recall = None
    device.save_state()


def spend_one_shot(device: Device) -> None:
    """If the boot loader could not clear it, a reset would start the running trial again, for ever."""
    if device.armed:
        device.loader.entries.repair()
        device.loader.set_one_shot(None)


def begin(device: Device, manner: str | None = None) -> None:
    """An uncommitted deployment has booted. It is on trial even if the state partition has forgotten it."""
    running = device.running
    if not device.state.rejection(running.id) and not trial_of(device, running):
        device.state.trial = Trial(running.number, running.id, 1)
    if trial := undecided(device):
        trial.boot = journal.boot_id()
        history.record(device.state, Event.TRIAL, running, manner)
        device.save_state()


def begin_live(device: Device) -> None:
    """Does what the boot loader and the initrd would. From its first step on, any failure is a reset."""
    assert device.boot
    _, deployment = _pending(device)
    device.boot.reset_on_failure()
    device.loader.set_one_shot(None)
    device.boot.switch_to(deployment.number)
    begin(device, "live")


def call_off_live(device: Device, reason: str) -> None:
    """Before anything of the new release has run. Its try then begins with the next boot."""
    assert device.boot
    trial, deployment = _pending(device)
    device.data.adopt_etc(deployment.number)
    device.boot.switch_to(device.default.number)
    device.boot.enter(Condition.NOT_LIVE, f"release {deployment.version} needs a reboot: {reason}")
    trial.boot = ""
    history.record(device.state, Event.ARMED, deployment, f"for a reboot: {reason}")
    device.save_state()
    device.loader.set_one_shot(deployment)
    device.boot.stay_up()


def mark_healthy(device: Device) -> None:
    if phase(device) is Phase.RUNNING:
        trial, deployment = _pending(device)
        trial.healthy = True
        history.record(device.state, Event.HEALTHY, deployment)
        device.save_state()


def fail(device: Device, reason: str, log: list[str], *, final: bool) -> None:
    """Notes why the running trial is about to be reset. The first reason given stands."""
    if trial := undecided(device):
        trial.failure = Failure(device.running.version, trial.id, reason, log, final)
        device.state.failed_boot = trial.boot
        history.record(device.state, Event.FAILED, device.running, reason)
        device.save_state()


def fail_in_initrd(device: Device, deployment: Deployment, reason: str, log: list[str]) -> None:
    """The boot before this one could not mount a deployment. That rejects one that was committed."""
    if deployment.state is DeploymentState.DEMOTED:
        # An open trial was staged from that release, but is whole without it.
        _fall_back(device, deployment, Failure(deployment.version, deployment.id, reason, log))
    elif trial := trial_of(device, deployment):
        trial.failure = Failure(deployment.version, deployment.id, reason, log, final=False)
        history.record(device.state, Event.FAILED, deployment, reason)
        device.save_state()


def reopen(device: Device, deployment: Deployment, reason: str) -> None:
    """Gives a deployment that the initrd has demoted, for what may have been power cuts, a trial."""
    deployment = device.loader.entries.uncommit(deployment)
    device.state.fallback = Failure(deployment.version, deployment.id, reason, final=False)
    history.record(device.state, Event.FAILED, deployment, reason)
    hooks.queue(device, "after-fallback", deployment.version)
    arm(device, deployment, needs_server=False)


def reject_if_final(device: Device) -> None:
    """Once the device has left a trial whose failure was the release's own."""
    trial, deployment = device.state.trial, device.pending
    if trial and trial.failure and trial.failure.final and deployment != device.running:
        if deployment:
            _fall_back(device, deployment, trial.failure)
        else:
            _reject(device.state, trial.failure)


def reject_uncounted(device: Device) -> None:
    """Where no partition keeps the state, only a release's entry shows its try. So it gets no other."""
    for deployment in device.deployments:
        if not deployment.committed and deployment not in (device.armed, device.running):
            reason = "its trial was not committed, and no partition can count further tries"
            _reject(device.state, Failure(deployment.version, deployment.id, reason))


def retry_or_reject(device: Device) -> None:
    """After a try that ended without a final verdict."""
    trial, deployment = _pending(device)
    if not (failure := trial.failure):
        reason = "the device was reset before the commit, by a panic, a hang or a power cut"
        failure = Failure(deployment.version, deployment.id, reason, final=False)
        history.record(device.state, Event.FAILED, deployment, reason)
    device.state.failed_boot = trial.boot or device.state.failed_boot
    if not failure.log and trial.boot:
        failure.log = journal.of_boot(device.data.mount, trial.boot)
    failure.reason += f" (try {trial.tries} of {device.config.tries})"
    is_last = trial.tries >= device.config.tries
    if not is_last and is_recall(device):
        try:
            _prepare_recall(device)
        except (Error, OSError) as error:
            failure.reason, is_last = f"{failure.reason}, and then {explain(error)}", True
    if is_last:
        _fall_back(device, deployment, failure)
    else:
        hooks.queue(device, "after-fallback", deployment.version)
        device.state.fallback = failure
        arm(device, deployment, needs_server=trial.needs_server)


def commit(device: Device) -> None:
    _, deployment = _pending(device)
    if is_recall(device) and not device.boot:
        from abupdate.device.userdata import recall as data

        # It is committed without a trial, so it gets its data as after a rollback.
        if data.is_waiting((store := device.data.records).trials / str(deployment.number)):
            store.set_request(deployment.number)
            data.withdraw(store, deployment.number)
    set_trial = boot_sets.running_trial(device)
    if set_trial and not boot_sets.aim_tryboot(device, deployment, set_trial, set_trial.slot):
        _arm_without_set(device, deployment)
    elif not _make_default(device, deployment, set_trial):
        finish_commit(device)


def finish_commit(device: Device) -> None:
    """All that follows the commit point. It also forgets a trial whose deployment is gone."""
    _finish_set(device)
    if device.running.committed:
        with housekeeping("adopting the changes to /etc", device.boot):
            device.data.adopt_etc(device.running.number)
        if device.boot and not boot_sets.running_trial(device):
            device.boot.stay_up()
    state, pending, default, records = device.state, device.pending, device.default, device.data.records
    with housekeeping("keeping the data from before the trial", device.boot):
        # The trial's own record serves as well, should the state partition have forgotten it.
        if default.committed and (pending == default or (records.trials / str(default.number)).exists()):
            records.commit(device.committed[1].number if device.committed[1:] else 0, default.number)
    if state.trial and (not pending or pending.id != state.trial.id):
        state.trial = None
    elif pending and pending.committed:
        from abupdate.device.record import trust

        trust.adopt(device)
        state.trial = state.fallback = None
        history.record(state, Event.COMMITTED, pending)
        hooks.queue(device, "after-commit", pending.version)
    device.save_state()
    with housekeeping("ending the recall", device.boot):
        close_recall(device)


def roll_back(device: Device, target: Deployment) -> None:
    """Rejects what is staged or on trial, and the default too unless that is the target. All, or nothing."""
    before, armed = deepcopy(device.state), device.armed
    leaving = device.default if target != device.default else None
    try:
        _roll_back(device, target, leaving)
    except (Error, OSError):
        with housekeeping("undoing the rollback", device.boot):
            device.loader.entries.repair()
            if leaving == device.default:
                _restore(device, before, armed)
        raise
    with housekeeping("ending the recall", device.boot):
        close_recall(device)


def _restore(device: Device, before: State, armed: Deployment | None) -> None:
    """The rollback may have written to the idle slot, so a set that was waiting there is prepared anew."""
    device.loader.set_one_shot(None)
    vars(device.state).update(vars(before))
    sets = device.state.boot_sets
    if sets.trial and armed:
        boot_sets.prepare(device, armed, tries=sets.trial.tries)
    elif not boot_sets.running_trial(device):
        sets.trial = None
    device.save_state()
    if armed:
        _set_one_shot(device, armed, sets.trial)


def _roll_back(device: Device, target: Deployment, leaving: Deployment | None) -> None:
    state, reason = device.state, "it was rolled back on request"
    with housekeeping("preparing the factory reset", device.boot):
        reset.prepare_for(device, target)
    device.loader.set_one_shot(None)
    set_trial = state.boot_sets.trial = boot_sets.prepare_return(device, target) if leaving else None
    # Rejections come first, so that no power cut leaves a release open to being installed again unasked.
    for deployment in filter(None, (device.pending, leaving)):
        _reject(state, Failure(deployment.version, deployment.id, reason))
        history.record(state, Event.ROLLED_BACK, deployment, f"on request, to release {target.version}")
    state.trial = None
    if leaving:
        _drop_rejection(state, target.id)
    device.save_state()
    if leaving and (failure := _make_default(device, target, set_trial)):
        raise boot_sets.cannot_return(target, failure)


def check_set(device: Device) -> Start:
    """Looks at whether the set that was armed for this boot is the one that started.

    If it is not, either the set is broken or the firmware has ignored the request. Where tryboot has never
    been seen to work, one more boot tells them apart, by asking for a tryboot of the active set.
    """
    running, sets, slots = device.running, device.state.boot_sets, device.loader.slots
    trial, release_trial = boot_sets.trial_of(device, running), undecided(device)
    if not trial:
        return Start.GO_ON
    if trial.alone and device.boot and device.loader.tryboot_armed():
        device.boot.enter(
            Condition.STUCK_ONE_SHOT,
            "the boot loader ignored the request to try a boot set; it is still armed",
        )
        return Start.GO_ON
    is_this_try = trial.alone or (release_trial and release_trial.tries == trial.tries)
    start = Start.GO_ON
    if not slots.are_used() or not is_this_try:
        sets.trial = None
    elif boot_sets.running_trial(device):
        sets.tryboot_works = trial.started = True
        start = Start.SET_ON_TRIAL
    elif trial.alone:
        _conclude_set(device, trial, "its trial ended without a verdict")
    elif sets.tryboot_works or slots.was_tryboot():
        sets.tryboot_works, start = True, Start.SET_FAILED
    elif trial.probing:
        boot_sets.decline(device, running, trial.id, boot_sets.IGNORED)
    elif boot_sets.aim_tryboot(device, running, trial, slots.active().name):
        trial.probing = True
        device.save_state()
        device.loader.entries.repair()
        device.loader.set_one_shot(running, slot=slots.active().name)
        start = Start.PROBE
    device.save_state()
    return start


def _conclude_set(device: Device, trial: SetTrial, reason: str) -> None:
    """A set that did not start may have needed a power cycle, so it gets no further try."""
    if trial.requested and not trial.started:
        boot_sets.decline(device, device.running, trial.id, f"it did not start, or {boot_sets.IGNORED}")
    elif trial.tries >= device.config.tries:
        boot_sets.decline(device, device.running, trial.id, reason)


def arm_set(device: Device, *, needs_server: bool) -> None:
    """For the set of the running release, which is committed."""
    earlier = boot_sets.trial_of(device, device.running)
    if boot_sets.waits_for_reboot(device) or boot_sets.running_trial(device):
        return
    if trial := _prepare_set(device, device.running, earlier.tries + 1 if earlier else 1):
        trial.alone, trial.needs_server = True, earlier.needs_server if earlier else needs_server
        history.record(
            device.state, Event.BOOT_SET, device.running, f"{trial.id} has its trial at the next boot"
        )
    device.save_state()
    _set_one_shot(device, None, trial)
    if trial:
        trial.requested = True  # only now, or a power cut would pass for a set that did not start
        device.save_state()


def commit_set(device: Device, trial: SetTrial) -> None:
    trial.proven = True
    device.save_state()
    finish_commit(device)


def fail_set(device: Device, reason: str, *, final: bool) -> None:
    trial = boot_sets.running_trial(device)
    if trial and trial.alone and (final or trial.tries >= device.config.tries):
        boot_sets.decline(device, device.running, trial.id, reason)
        device.save_state()


def needs_server(device: Device) -> bool:
    """Whether this boot is a trial that has to reach the server."""
    trial = undecided(device) or boot_sets.running_trial(device)
    return bool(trial and trial.needs_server)


def clear_rejection(device: Device, release_id: str) -> None:
    """A server asks for a release anew, so earlier failures say nothing about this attempt."""
    _drop_rejection(device.state, release_id)
    device.state.fallback = None
