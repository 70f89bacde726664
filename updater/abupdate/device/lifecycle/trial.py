"""A trial, from arming it to its verdict."""

from contextlib import suppress

from abupdate.boot.entries import BootEntry, EntryState
from abupdate.device import hooks, journal
from abupdate.device.etc import origins
from abupdate.device.lifecycle import upkeep
from abupdate.device.model import Device
from abupdate.device.outcome import Outcome, Result
from abupdate.device.state import Failure, Trial
from abupdate.errors import Code, Error, explain

# In the state partition: the install number and why its initrd gave up, then the kernel's last lines.
_INITRD_NOTE = "initrd-failure"


def arm(device: Device, entry: BootEntry) -> None:
    """Counts a try, then sets the one-shot: a power cut in between may cost a try, but never gives one."""
    state = device.state
    current = state.trial if state.trial and state.trial.install == entry.install else None
    if current and device.armed == entry:
        return
    state.forgive(entry.id)
    state.trial = Trial(
        entry.install,
        entry.id,
        (current.tries if current else state.tries_used.pop(entry.id, 0)) + 1,
        needs_data=device.data.persistent or device.data.locked,
        needs_server=current.needs_server
        if current
        else bool(device.reaches_server and device.reaches_server()),
    )
    device.save_state()
    device.one_shot.set(entry.name)


def unstage(device: Device, *, keep: bool = False) -> None:
    """Calls off the staged release's trial, without a verdict. With `keep`, the release stays on the disk."""
    upkeep.prepare(device)
    if device.staged and (trial := device.state.trial):
        device.state.tries_used = {trial.id: trial.tries - bool(device.armed)}
        device.one_shot.set(None)
        device.state.trial = None
        device.save_state()
    if not keep:
        upkeep.clean(device, keep_uncommitted=False)


def settle(device: Device) -> None:
    """Runs once in each boot, before the services: starts a trial, or draws the lesson from the last."""
    if device.running.standing is EntryState.UNCOMMITTED:
        _begin(device)
    else:
        _look_back(device)
    with suppress(Error, OSError):
        origins.note_release(device)


def _look_back(device: Device) -> None:
    upkeep.prepare(device)
    note = device.state_folder / _INITRD_NOTE
    first, *log = (note.read_text(errors="replace") if note.exists() else "").strip().split("\n")
    install, _, reason = first.partition(" ")
    blamed = device.entry(int(install)) if install.isdecimal() else None
    if blamed and blamed.standing is EntryState.DEMOTED:
        # An open trial was staged from that release, but is whole without it.
        trial = device.state.trial
        device.state.reject(Failure(blamed.version, blamed.id, reason, journal.tail(log)))
        device.state.trial = trial
        hooks.note(device, "after-fallback", blamed.version)
    elif blamed and device.state.trial and device.state.trial.install == blamed.install:
        device.state.trial.failure = Failure(
            blamed.version, blamed.id, reason, journal.tail(log), final=False
        )
    device.save_state()
    note.unlink(missing_ok=True)
    _conclude(device)


def _begin(device: Device) -> None:
    assert device.boot
    entry = device.running
    if device.armed:
        # The boot loader could not clear it, so a reset would start this trial again, for ever.
        try:
            device.esp.check()
            device.one_shot.set(None)
        except (Error, OSError) as error:
            device.boot.stay_up()
            text = f"the one-shot entry cannot be cleared, so this trial cannot fall back: {explain(error)}"
            device.boot.warn("one-shot", text)
    trial = device.state.trial
    if not device.state.rejection(entry.id) and (not trial or trial.install != entry.install):
        device.state.trial = Trial(entry.install, entry.id, 1)
    if trial := open_trial(device):
        trial.boot = journal.boot_id()
        device.save_state()


def _conclude(device: Device) -> None:
    """Deals with a trial that ended without a final verdict."""
    assert device.boot
    trial = device.state.trial
    entry = device.pending
    if not trial or not entry:
        return
    if device.armed == entry:
        text = f"the boot loader ignored the one-shot entry for release {entry.version}; it is still armed"
        device.boot.warn("one-shot", text)
        return
    unexplained = "the device was reset before the commit, by a panic, a hang or a power cut"
    failure = trial.failure or Failure(entry.version, entry.id, unexplained, final=False)
    if not failure.log and trial.boot:
        failure.log = journal.of_boot(device.data.mount, trial.boot)
    failure.reason += f" (try {trial.tries} of {device.config.tries})"
    hooks.note(device, "after-fallback", entry.version)
    if trial.tries >= device.config.tries:
        device.state.reject(failure)
        device.save_state()
    else:
        device.state.fallback = failure
        arm(device, entry)


def open_trial(device: Device) -> Trial | None:
    """The trial that is running and has no verdict against it."""
    trial = device.state.trial
    return trial if trial and trial.install == device.running.install and not trial.failure else None


def fail(device: Device, reason: str, log: list[str], *, final: bool) -> None:
    """Notes why the running trial is about to be reset. The first reason given stands."""
    if trial := open_trial(device):
        trial.failure = Failure(device.running.version, trial.id, reason, log, final)
        device.save_state()


def mark_healthy(device: Device) -> None:
    if trial := open_trial(device):
        trial.healthy = True
        device.save_state()


def commit(device: Device, *, force: bool = False) -> Outcome:
    _ = device.config  # a bad file is reported before anything else happens
    upkeep.prepare(device)
    trial, running = device.state.trial, device.running
    entry = device.pending
    if not trial or not entry:
        if not running.committed and (rejection := device.state.rejection(running.id)):
            raise Error(
                f"release {running.version} was rejected: {rejection.reason}",
                hint="Reboot to leave it.",
                code=Code.REJECTED,
            )
        upkeep.clean(device)
        return Outcome(
            Result.NOTHING_TO_DO, running.version, f"Release {running.version} is committed already."
        )
    if device.boot and entry != running:
        raise Error(
            f"release {entry.version} is staged, and has not booted yet",
            hint="Reboot to start its trial.",
            code=Code.REBOOT_FIRST,
        )
    if trial.failure and not force:
        raise Error(
            f"release {entry.version} failed: {trial.failure.reason}",
            hint="Reboot to leave it.",
            code=Code.UNHEALTHY,
        )
    if not (force or trial.healthy or (device.boot and device.boot.health == "passed")):
        raise Error(
            f"release {entry.version} has not passed its health checks",
            hint="Let it boot and pass them, or use --force to commit it unproven.",
            code=Code.UNHEALTHY,
        )
    device.one_shot.set(None)
    device.esp.make_default(entry)
    upkeep.finish_commit(device)
    upkeep.clean_or_warn(device)
    return Outcome(Result.DONE, entry.version, f"Release {entry.version} is committed.")
