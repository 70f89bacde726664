"""The trial, as a state machine. No other module changes a trial, a rejection, the default or the one-shot.

    NONE         arm              ARMED
    ARMED        begin            RUNNING
    RUNNING      mark_healthy     HEALTHY
    HEALTHY      commit           COMMITTED, and by finish_commit NONE
    RUNNING      fail             FAILED, as does HEALTHY
    RUNNING      (a reset)        INTERRUPTED, as does HEALTHY
    FAILED       retry_or_reject  ARMED while tries remain, else NONE; as does INTERRUPTED
    FAILED       reject_if_final  NONE
    ARMED        disarm           NONE
    any          roll_back        NONE

The phase is not stored. It follows from the state partition and the boot loader, so that no power cut
between a write to one and a write to the other can make it wrong. Each transition orders its writes so
that such a cut leaves another of these phases.
"""

from enum import Enum, auto

from abupdate.boot.deployment import Deployment, DeploymentState
from abupdate.device import hooks, journal
from abupdate.device.lifecycle import history
from abupdate.device.lifecycle.history import Event
from abupdate.device.model import Device
from abupdate.device.state import Failure, State, Trial


class Phase(Enum):
    NONE = auto()
    ARMED = auto()  # the next boot starts it
    RUNNING = auto()
    HEALTHY = auto()  # it runs, and has passed its checks
    FAILED = auto()  # with a reason
    INTERRUPTED = auto()  # a try is spent, and nothing says how it ended
    COMMITTED = auto()  # past the commit point, with the rest still to do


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
    return device.state.trial if phase(device) in (Phase.RUNNING, Phase.HEALTHY) else None


def trial_of(device: Device, deployment: Deployment) -> Trial | None:
    trial = device.state.trial
    return trial if trial and trial.install == deployment.number else None


def _pending(device: Device) -> tuple[Trial, Deployment]:
    trial, deployment = device.state.trial, device.pending
    assert trial and deployment
    return trial, deployment


def _forgive(state: State, release_id: str) -> None:
    state.rejected = [failure for failure in state.rejected if failure.id != release_id]


def _reject(state: State, failure: Failure) -> None:
    _forgive(state, failure.id)
    state.rejected.append(Failure(failure.version, failure.id, failure.reason))
    state.fallback = failure


def _fall_back(device: Device, deployment: Deployment, failure: Failure) -> None:
    _reject(device.state, failure)
    if trial_of(device, deployment):
        device.state.trial = None
    history.record(device.state, Event.REJECTED, deployment, failure.reason)
    hooks.queue(device, "after-fallback", deployment.version)
    device.save_state()


def arm(device: Device, deployment: Deployment, *, needs_server: bool) -> None:
    """Counts a try, then sets the one-shot: a power cut in between may cost a try, but never gives one."""
    state = device.state
    earlier = trial_of(device, deployment)
    if earlier and phase(device) is Phase.ARMED:
        return
    _forgive(state, deployment.id)
    tries = (earlier.tries if earlier else state.tries_used.pop(deployment.id, 0)) + 1
    needs_data = device.data.persistent or device.data.locked
    state.trial = Trial(deployment.number, deployment.id, tries, needs_data, needs_server)
    history.record(state, Event.ARMED, deployment, f"try {tries} of {device.config.tries}")
    device.save_state()
    device.loader.set_one_shot(deployment)


def disarm(device: Device, reason: str) -> None:
    """Calls off a trial that is not running, without a verdict. A try that never began is given back."""
    if device.staged:
        trial, deployment = _pending(device)
        device.state.tries_used = {trial.id: trial.tries - bool(device.armed)}
        device.loader.set_one_shot(None)
        device.state.trial = None
        history.record(device.state, Event.UNSTAGED, deployment, reason)
        device.save_state()


def spend_one_shot(device: Device) -> None:
    """If the boot loader could not clear it, a reset would start the running trial again, for ever."""
    if device.armed:
        device.loader.repair()
        device.loader.set_one_shot(None)


def begin(device: Device) -> None:
    """An uncommitted deployment has booted. It is on trial even if the state partition has forgotten it."""
    running = device.running
    if not device.state.rejection(running.id) and not trial_of(device, running):
        device.state.trial = Trial(running.number, running.id, 1)
    if trial := undecided(device):
        trial.boot = journal.boot_id()
        history.record(device.state, Event.TRIAL, running)
        device.save_state()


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


def reject_if_final(device: Device) -> None:
    """Once the device has left a trial whose failure was the release's own."""
    trial, deployment = device.state.trial, device.pending
    if trial and trial.failure and trial.failure.final and deployment != device.running:
        if deployment:
            _fall_back(device, deployment, trial.failure)
        else:
            _reject(device.state, trial.failure)


def retry_or_reject(device: Device) -> None:
    """After a try that ended without a final verdict."""
    trial, deployment = _pending(device)
    if not (failure := trial.failure):
        reason = "the device was reset before the commit, by a panic, a hang or a power cut"
        failure = Failure(deployment.version, deployment.id, reason, final=False)
        history.record(device.state, Event.FAILED, deployment, reason)
    if not failure.log and trial.boot:
        failure.log = journal.of_boot(device.data.mount, trial.boot)
    failure.reason += f" (try {trial.tries} of {device.config.tries})"
    if trial.tries >= device.config.tries:
        _fall_back(device, deployment, failure)
    else:
        hooks.queue(device, "after-fallback", deployment.version)
        device.state.fallback = failure
        arm(device, deployment, needs_server=trial.needs_server)


def commit(device: Device) -> None:
    _, deployment = _pending(device)
    device.loader.set_one_shot(None)
    device.loader.set_default(deployment)
    finish_commit(device)


def finish_commit(device: Device) -> None:
    """All that follows the commit point. It also forgets a trial whose deployment is gone."""
    if device.running.committed:
        device.data.adopt_etc(device.running.number)
        if device.boot:
            device.boot.stay_up()
    state, pending, default, records = device.state, device.pending, device.default, device.data.records
    # The trial's own record serves as well, should the state partition have forgotten it.
    if default.committed and (pending == default or (records.trials / str(default.number)).exists()):
        records.commit(device.committed[1].number if device.committed[1:] else 0, default.number)
    if state.trial and (not pending or pending.id != state.trial.id):
        state.trial = None
    elif pending and pending.committed:
        from abupdate.device import trust  # only now, since most boots need no cryptography

        trust.adopt(device)
        state.trial = state.fallback = None
        history.record(state, Event.COMMITTED, pending)
        hooks.queue(device, "after-commit", pending.version)
    device.save_state()


def roll_back(device: Device, target: Deployment) -> None:
    """Rejects what is staged or on trial, and the default too unless that is the target."""
    state, reason = device.state, "it was rolled back on request"
    leaving = device.default if target != device.default else None
    device.loader.set_one_shot(None)
    # Rejections come first, so that no power cut leaves a release open to being installed again unasked.
    for deployment in filter(None, (device.pending, leaving)):
        _reject(state, Failure(deployment.version, deployment.id, reason))
        history.record(state, Event.ROLLED_BACK, deployment, f"on request, to release {target.version}")
    state.trial = None
    if leaving:
        _forgive(state, target.id)
    device.save_state()
    if leaving:
        device.loader.set_default(target)


def pardon(device: Device, release_id: str) -> None:
    """A server asks for a release anew, so earlier failures say nothing about this attempt."""
    _forgive(device.state, release_id)
    device.state.fallback = None
