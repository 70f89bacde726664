"""What the updater does in every boot. A failure in here makes systemd reset a trial."""

import time
from collections.abc import Sequence
from pathlib import Path

from abupdate import progress
from abupdate.device.backup import record as backups
from abupdate.device.lifecycle import (
    boot_count,
    boot_sets,
    cleanup,
    dropins,
    health,
    hooks,
    journal,
    startup,
    trial,
)
from abupdate.device.lifecycle.commit import commit, offer_set_a_trial
from abupdate.device.lifecycle.health import Unhealthy
from abupdate.device.lifecycle.trial import Start
from abupdate.device.record import config
from abupdate.device.record.config import Config
from abupdate.device.record.this_boot import Condition, housekeeping
from abupdate.disk.layout import BACKUP_PROFILE, REQUESTS_UNIT
from abupdate.errors import Code, Error, explain
from abupdate.service import locks, metrics, report
from abupdate.service.access import Access, Attached

PROBE = Unhealthy("its boot set did not start; rebooting to test the firmware", [], final=False)
_HELD_BACK = Unhealthy("the application waits for a backup, or for a release that can read it", [])
# Seconds. A boot that has lasted this long counts as finished, even if its checks take longer.
STEADY = 180
# These cancel the checks, which says nothing against the release.
_EMERGENCY, _RESCUE, _SHUTDOWN = "emergency.target", "rescue.target", "shutdown.target"
_HOOK_PAUSES = (15, 60, 300)  # seconds before each further attempt


def run(access: Access) -> None:
    with locks.for_supervisor(access.boot).taken(wait=True):
        try:
            reason = _supervise(access)
        finally:
            if not access.boot.resets_on_failure:
                after_verdict(access)
    if reason:
        progress.say(f"Rebooting {reason}")
        access.boot.note_reboot()
        report.announce_trial(access)
        access.systemd.reboot()


def _supervise(access: Access) -> str | None:
    """Returns why to reboot, if there is a reason."""
    boot, systemd = access.boot, access.systemd
    settings, verdict = start(access)
    if verdict is PROBE:
        progress.say(verdict.reason)
        systemd.reset()  # nothing has started yet, and abupdate-fallback.service would blame the release
    if boot.resets_on_failure and verdict:
        fail(access, verdict)
    systemd.notify("READY=1")
    # Not rescue mode, which someone has asked for.
    if judge(access, settings) and systemd.is_heading_for(_EMERGENCY):
        with access.reading() as device:
            if boot_count.reboot_leads_on(device):
                return "out of emergency mode; if that keeps coming, the previous release takes over"
    return _reason_from_trial(access)


def judge(access: Access, settings: Config, first: Sequence[str] = ()) -> Unhealthy | None:
    """From the health checks to the commit, for a boot and a live trial alike. A failed trial raises."""
    verdict = _await_checks(access, settings.health_deadline, first) or rehearse(access)
    if conclude(access, verdict):
        with housekeeping("reading the device"), access.reading() as device:
            device.start_report()  # the wait may be long
        _await_commit(access, settings.commit_deadline)
    if not verdict and access.boot.has(Condition.HELD_BACK):
        _mark_unhealthy(access, _HELD_BACK)
    return verdict


def _reason_from_trial(access: Access) -> str | None:
    """These reboots wait for no window. Each follows one change of a trial, so neither can loop."""
    boot = access.boot
    if boot.has(Condition.TRIAL_AGAIN):
        return "to try this release on the active boot set, since its own cannot be committed"
    if boot.has(Condition.PROVISIONAL_DATA):
        with access.reading() as device:
            if device.running.committed:
                return "after a trial whose declared folders were in memory, or read-only"
    if boot.has(Condition.RETRY_DUE) and not access.systemd.is_heading_for(_RESCUE, _SHUTDOWN):
        from abupdate.service import reboot

        with access.reading() as device:
            if device.armed and not reboot.delay(access, device, in_window=True):
                return f"to try release {device.armed.version} again, whose data this one may not understand"
    return None


def after_verdict(access: Access) -> None:
    """Starts what had to wait until this boot was sure to stay up. No part depends on another."""
    with housekeeping("starting the timer"):
        from abupdate.service import timer

        timer.start(access)
    with housekeeping("reading the device"), access.reading() as device:
        if backups.request(device):
            access.systemd.start("abupdate-restore.service")
        device.start_hooks()
        device.start_report()
        metrics.write(device)


def _tick(access: Access) -> None:
    access.systemd.notify("WATCHDOG=1")
    if access.boot.resets_on_failure:
        with housekeeping("saving the journal"):
            journal.save()  # a panic or a hang leaves no time for it


def start(access: Access) -> tuple[Config, Unhealthy | None]:
    try:
        with access.writing("start", quietly=True) as device, device.locked():
            if (outcome := startup.start_up(device)) is Start.PROBE:
                return device.config, PROBE
            if outcome is Start.SET_FAILED:
                return device.config, Unhealthy(boot_sets.DID_NOT_START, [])
            if (current := trial.undecided(device)) and current.needs_data and not device.data.persistent:
                said = list(access.boot.warnings().values())
                return device.config, Unhealthy("it cannot use the data partition", said)
            return device.config, None
    except (Error, OSError) as error:
        access.boot.warn("updater", reason := f"the updater cannot work: {explain(error)}")
        progress.warn(reason)
        return Config(), Unhealthy(reason, [])


def _is_trial_before_restore(access: Access) -> bool:
    with housekeeping("reading the device"), access.reading() as device:
        is_trial = access.boot.resets_on_failure or trial.undecided(device)
        return bool(is_trial and backups.request(device) and not backups.least_version(device))
    return False


def _await_checks(access: Access, deadline: int, first: Sequence[str]) -> Unhealthy | None:
    """The target would start an application that is held back, so such a trial proves only the updater."""
    goal = health.TARGET
    if access.boot.has(Condition.HELD_BACK):
        if not _is_trial_before_restore(access):
            return _HELD_BACK
        goal = health.CHECKS_UNIT
    steady = time.monotonic() + STEADY

    def tick() -> None:
        nonlocal steady
        _tick(access)
        if time.monotonic() > steady:
            steady = float("inf")
            _finish_boot(access, healthy=False)

    return access.systemd.await_checks(deadline, access.boot.check_note, tick, first, goal)


def run_checks(access: Access) -> None:
    """abupdate-checks.service: the maker's executables, and then the rehearsal's talk with the server.

    That keeps trying, until the supervisor's deadline ends the trial.
    """
    boot = access.boot
    if not boot.has(Condition.HELD_BACK):
        health.run_executables(dropins.folders(boot.root, "health.d"), boot.check_note)
    if not boot.resets_on_failure:
        return
    with access.reading() as device:
        if not trial.needs_server(device) or not device.config.network_check:
            return
        if not device.config.server:
            boot.check_note.write_text("for a channel")
            hint = "If that is meant, give the release NetworkCheck=no."
            raise Error("this release has no channel, and the old one had", hint=hint, code=Code.NO_SERVER)
        from abupdate.service.server import connection_error  # only now, since most boots need no network

        boot.check_note.write_text(health.NETWORK)
        said = None
        while boot.resets_on_failure and (cause := connection_error(device)):
            if cause != said:
                progress.say(said := cause)
            access.systemd.sleep(health.TICK)
        boot.check_note.unlink()


def rehearse(access: Access) -> Unhealthy | None:
    """A release that could not take the next update must not be committed, as it could never be replaced."""
    if not (access.boot.resets_on_failure or access.boot.has(Condition.STUCK_ONE_SHOT)):
        return None
    with access.reading() as device:
        if not trial.undecided(device):
            return None
        try:
            from abupdate.device.lifecycle import rehearsal
            from abupdate.service import (  # noqa: F401 - proves that their libraries load
                scrub,
                server,
                update,
            )

            rehearsal.rehearse(device, lambda: _tick(access))
        except (Error, ImportError) as error:
            hints = [error.hint] if isinstance(error, Error) and error.hint else []
            return Unhealthy(f"it could not take the next update: {error}", hints)
    return None


def check_built_tree() -> None:
    """The build runs this inside the tree, with the tree's own Python."""
    from abupdate.device.backup import snapshot
    from abupdate.device.lifecycle import rehearsal
    from abupdate.device.setup import permissions

    try:
        from abupdate.service import scrub, server, update  # noqa: F401 - proves that their libraries load

        for _, fault in rehearsal.faults(Path("/")):
            raise fault
        snapshot.folders_of(Path("/"))
        settings = config.load((name, Path("/", name)) for name in (config.RELEASE_FILE, config.LOCAL_FILE))
    except (Error, ImportError) as error:
        hint = error.hint if isinstance(error, Error) else ""
        message = f"the release could not take the next update: {error}"
        raise Error(message, hint=hint, code=Code.NOT_UPDATABLE) from None
    if bool(settings.backup_to) != Path("/", BACKUP_PROFILE).exists():
        hint = "Put Profiles=backup into mkosi.conf, and BackupTo= into abupdate.conf."
        raise Error("backups need both their profile and BackupTo=", hint=hint, code=Code.BAD_PROJECT)
    allowed = permissions.read(Path("/"))
    if bool(allowed) != Path("/", REQUESTS_UNIT).exists():
        hint = f"Put Profiles=requests into mkosi.conf, and who may ask what into /{permissions.FILE}."
        raise Error("requests need both their profile and a list of keys", hint=hint, code=Code.BAD_PROJECT)
    for secret in filter(None, (permission.secret for permission in allowed)):
        secret.ids(Path("/etc/passwd"))


def _finish_boot(access: Access, *, healthy: bool) -> None:
    with housekeeping("resetting the count of unfinished boots"):
        if healthy or not access.systemd.is_heading_for(_EMERGENCY, _RESCUE, _SHUTDOWN):
            with access.reading() as device:
                boot_count.reset(device)


def conclude(access: Access, verdict: Unhealthy | None) -> bool:
    """Acts on the result of the health checks. Returns whether a trial now waits for `abupdate commit`."""
    boot = access.boot
    _finish_boot(access, healthy=not verdict)
    if verdict:
        fail(access, verdict)
    else:
        boot.mark_healthy()
    access.systemd.notify("WATCHDOG=1")
    with access.writing("verdict", quietly=True) as device, device.locked():
        if device.running.committed:
            if not verdict and (set_trial := boot_sets.running_trial(device)):
                with device.changing():
                    trial.commit_set(device, set_trial)
            _tidy_up(device, healthy=not verdict)
        elif not verdict and not device.pending:
            boot.stay_up()  # it was rolled back from, and the timer sees to the reboot
        if verdict or not trial.undecided(device):
            return False
        trial.mark_healthy(device)
        if commits := device.config.auto_commit or boot.has(Condition.HELD_BACK):  # no application would
            _commit(device)
        return not commits


def _tidy_up(device: Attached, *, healthy: bool) -> None:
    with housekeeping("the clean-up"), device.changing():
        with housekeeping("giving the demoted release a trial"):
            boot_count.retry_demoted(device)
        cleanup.clean_or_warn(device)
        if healthy:
            offer_set_a_trial(device, needs_server=bool(device.config.server))


def _commit(device: Attached) -> None:
    """Past the commit point a reset would only start the same release. The next command does the rest."""
    try:
        with device.changing():
            progress.say(commit(device).message)
    except Exception as error:
        if trial.awaits_another(device):
            progress.warn(str(error))
            return
        if not device.running.committed:
            raise
        device.access.boot.stay_up()
        with housekeeping("the work after the commit"):
            raise


def _await_commit(access: Access, deadline: int) -> None:
    end = time.monotonic() + deadline
    while access.boot.resets_on_failure:
        if time.monotonic() > end:
            fail(access, Unhealthy(f"nothing committed it within {deadline} s", []))
            return
        _tick(access)
        access.systemd.sleep(health.TICK)


def _mark_unhealthy(access: Access, verdict: Unhealthy) -> None:
    progress.warn(verdict.reason)
    access.boot.enter(Condition.UNHEALTHY, f"this boot is unhealthy: {verdict.reason}")


def fail(access: Access, verdict: Unhealthy) -> None:
    """Raises if the device is to be reset. A committed release stays up, however ill."""
    boot = access.boot
    _mark_unhealthy(access, verdict)
    if not access.systemd.is_heading_for(_EMERGENCY, _RESCUE, _SHUTDOWN):
        _record_failure(access, verdict)
    if boot.resets_on_failure:
        raise Error(f"the trial of release {boot.version} failed", code=Code.UNHEALTHY)


def _record_failure(access: Access, verdict: Unhealthy) -> None:
    with access.writing("verdict", quietly=True) as device, device.locked():
        trial.fail(device, verdict.reason, verdict.log, final=verdict.final)
        trial.fail_set(device, verdict.reason, final=verdict.final)


def explain_reset(access: Access) -> None:
    """Runs just before a failed trial is reset, and records a reason if there is none yet."""
    had_emergency = access.systemd.is_heading_for(_EMERGENCY, _RESCUE)
    reason = "it dropped to emergency mode" if had_emergency else "the updater failed or hung in it"
    _record_failure(access, Unhealthy(reason, journal.of_this_boot([]), final=False))


def tell_hooks(access: Access) -> None:
    """abupdate-hooks.service. It holds no lock meanwhile, so a hook may run any command."""
    while True:
        with access.reading() as device:
            if not device.state.events:
                return
            event, version = first = device.state.events[0]
            failed = hooks.run_after(device, event, version)
            for pause in _HOOK_PAUSES:
                if failed:
                    access.systemd.sleep(pause)
                    failed = hooks.run_after(device, event, version, only=failed)
        with access.writing("hooks", quietly=True) as device, device.locked():
            if first in device.state.events:
                device.state.events.remove(first)
            device.save_state()
