"""What the updater does in every boot. A failure in here makes systemd reset a trial."""

import os
import socket
import time

from abupdate import process, progress
from abupdate.device import attach
from abupdate.device.lifecycle import boot_count, boot_sets, cleanup, health, journal, startup, trial
from abupdate.device.lifecycle.change import changing
from abupdate.device.lifecycle.commit import commit, offer_set_a_trial
from abupdate.device.lifecycle.health import Unhealthy
from abupdate.device.lifecycle.trial import Start
from abupdate.device.record.config import Config
from abupdate.device.record.device import Device
from abupdate.device.record.this_boot import Condition, ThisBoot, housekeeping
from abupdate.errors import Code, Error, explain

PROBE = Unhealthy("its boot set did not start; rebooting to test the firmware", [], final=False)
# Seconds. A boot that has lasted this long counts as finished, even if its checks take longer.
STEADY = 180


def _notify(message: str) -> None:
    if address := os.environ.get("NOTIFY_SOCKET"):
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
            sender.sendto(message.encode(), "\0" + address[1:] if address[0] == "@" else address)


def _alive() -> None:
    _notify("WATCHDOG=1")


def _tick(boot: ThisBoot) -> None:
    _alive()
    if boot.resets_on_failure:
        with housekeeping("saving the journal"):
            journal.save()  # a panic or a hang leaves no time for it


def supervise(boot: ThisBoot) -> None:
    config, verdict = start(boot)
    if verdict is PROBE:
        progress.say(verdict.reason)
        # Nothing has started yet, and a slower way would let abupdate-fallback.service blame the release.
        process.run("systemctl", "reboot", "--force")
        time.sleep(60)
    if boot.resets_on_failure and verdict:
        _fail(boot, verdict)
    _notify("READY=1")

    verdict = _await_checks(boot, config.health_deadline)
    if conclude(boot, verdict):
        _await_commit(boot, config.commit_deadline)
    elif verdict and health.is_emergency() and boot_count.reboot_leads_on(boot):
        progress.say("Rebooting out of emergency mode; if that keeps coming, the previous release takes over")
        process.run("systemctl", "--no-block", "reboot")


def _await_checks(boot: ThisBoot, deadline: int) -> Unhealthy | None:
    steady = time.monotonic() + STEADY

    def tick() -> None:
        nonlocal steady
        _tick(boot)
        if time.monotonic() > steady:
            steady = float("inf")
            _finish_boot(boot, healthy=False)

    return health.wait(deadline, boot.check_note, tick=tick)


def _finish_boot(boot: ThisBoot, *, healthy: bool) -> None:
    with housekeeping("striking off the count of unfinished boots"):
        # A shutdown or emergency mode has cut the checks short.
        if healthy or not health.interrupted():
            boot_count.strike_off(boot)


def start(boot: ThisBoot) -> tuple[Config, Unhealthy | None]:
    """A release whose updater cannot work must not be committed, as it could never be replaced."""
    try:
        with attach.running(boot, write=True, wait=True) as device:
            if (outcome := startup.start_up(device)) is Start.PROBE:
                return device.config, PROBE
            if outcome is Start.SET_FAILED:
                return device.config, Unhealthy(boot_sets.DID_NOT_START, [])
            return device.config, _unfit_for_trial(device, boot)
    except (Error, OSError) as error:
        boot.warn("updater", reason := f"the updater cannot work: {explain(error)}")
        progress.warn(reason)
        return Config(), Unhealthy(reason, [])


def _unfit_for_trial(device: Device, boot: ThisBoot) -> Unhealthy | None:
    if current := trial.undecided(device):
        if current.needs_data and not device.data.persistent:
            return Unhealthy("it cannot use the data partition", [boot.warnings()["data"]])
        startup.check_updatable(device.tree(device.running))
    return None


def conclude(boot: ThisBoot, verdict: Unhealthy | None) -> bool:
    """Acts on the result of the health checks. Returns whether a trial now waits for `abupdate commit`."""
    _finish_boot(boot, healthy=not verdict)
    if verdict:
        _fail(boot, verdict)
    else:
        boot.mark_healthy()
    _alive()
    with attach.running(boot, write=True, wait=True) as device:
        if device.running.committed:
            if not verdict and (set_trial := boot_sets.running_trial(device)):
                with changing(device):
                    trial.commit_set(device, set_trial)
            _tidy_up(device, healthy=not verdict)
        elif not verdict and not device.pending:
            boot.stay_up()  # it was rolled back from, and the timer sees to the reboot
        if verdict or not trial.undecided(device):
            return False
        trial.mark_healthy(device)
        if device.config.auto_commit:
            _commit(device, boot)
        return not device.config.auto_commit


def _tidy_up(device: Device, *, healthy: bool) -> None:
    with housekeeping("the clean-up"), changing(device):
        with housekeeping("giving the demoted release a trial"):
            boot_count.retry_demoted(device)
        cleanup.clean_or_warn(device)
        if healthy:
            offer_set_a_trial(device, needs_server=bool(device.config.server))


def _commit(device: Device, boot: ThisBoot) -> None:
    """Past the commit point a reset would only start the same release. The next command does the rest."""
    try:
        progress.say(commit(device).message)
    except Exception:
        if not device.running.committed:
            raise
        boot.stay_up()
        with housekeeping("the work after the commit"):
            raise


def _await_commit(boot: ThisBoot, deadline: int) -> None:
    end = time.monotonic() + deadline
    while boot.resets_on_failure:
        if time.monotonic() > end:
            _fail(boot, Unhealthy(f"nothing committed it within {deadline} s", []))
            return
        _tick(boot)
        time.sleep(health.TICK)


def _fail(boot: ThisBoot, verdict: Unhealthy) -> None:
    """Raises if the device is to be reset. A committed release stays up, however ill."""
    progress.warn(verdict.reason)
    boot.enter(Condition.UNHEALTHY, f"this boot is unhealthy: {verdict.reason}")
    # A shutdown or emergency mode cancels the checks. That says nothing against the release.
    cancelled = health.interrupted()
    with attach.running(boot, write=True, wait=True) as device:
        if not cancelled:
            trial.fail(device, verdict.reason, verdict.log, final=verdict.final)
            trial.fail_set(device, verdict.reason, final=verdict.final)
        if boot.resets_on_failure:
            raise Error(f"the trial of release {device.running.version} failed", code=Code.UNHEALTHY)


def explain_reset(boot: ThisBoot) -> None:
    """Runs just before a failed trial is reset, and records a reason if there is none yet."""
    reason = "it dropped to emergency mode" if health.had_emergency() else "the updater failed or hung in it"
    log = journal.of_this_boot([])
    with attach.running(boot, write=True, wait=True) as device:
        trial.fail(device, reason, log, final=False)
        trial.fail_set(device, reason, final=False)


def await_verdict(boot: ThisBoot) -> None:
    """Waits while a trial's checks run. Their deadline ends that, one way or the other."""
    if boot.resets_on_failure and boot.health == "pending":
        progress.say("Waiting for the health checks")
    while boot.resets_on_failure and boot.health == "pending":
        time.sleep(0.5)
