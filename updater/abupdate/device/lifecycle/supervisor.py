"""What the updater does in every boot. A failure in here makes systemd reset a trial."""

import os
import socket
import time

from abupdate import progress
from abupdate.device import attach, journal
from abupdate.device.config import Config
from abupdate.device.lifecycle import health, trial, upkeep
from abupdate.device.lifecycle.health import Unhealthy
from abupdate.device.thisboot import RUNTIME, ThisBoot
from abupdate.errors import Code, Error, explain


def _notify(message: str) -> None:
    if address := os.environ.get("NOTIFY_SOCKET"):
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
            sender.sendto(message.encode(), "\0" + address[1:] if address[0] == "@" else address)


def _alive() -> None:
    _notify("WATCHDOG=1")


def _tick(boot: ThisBoot) -> None:
    _alive()
    if boot.resets_on_failure:
        journal.save()  # a panic or a hang leaves no time for it


def supervise() -> None:
    boot = ThisBoot(RUNTIME)
    on_trial = boot.resets_on_failure
    config, verdict = _settle(boot)
    if on_trial and verdict:
        _fail(boot, verdict)
    _notify("READY=1")

    if verdict := health.wait(config.health_deadline, boot.check_note, tick=lambda: _tick(boot)):
        _fail(boot, verdict)
    else:
        boot.mark_healthy()
    _alive()
    with attach.running(write=True, wait=True) as device:
        if device.running.committed:
            upkeep.prepare(device)
            upkeep.clean_or_warn(device)
        if verdict or not trial.open_trial(device):
            return
        trial.mark_healthy(device)
        if config.auto_commit:
            progress.say(trial.commit(device).message)
            return
    _await_commit(boot, config.commit_deadline)


def _settle(boot: ThisBoot) -> tuple[Config, Unhealthy | None]:
    """A release whose updater cannot work must not be committed, as it could never be replaced."""
    try:
        with attach.running(write=True, wait=True) as device:
            trial.settle(device)
            current = trial.open_trial(device)
            if current and current.needs_data and not device.data.persistent:
                return device.config, Unhealthy("it cannot use the data partition", [boot.warnings()["data"]])
            if current:
                upkeep.check_updatable(device.tree(device.running))
            return device.config, None
    except (Error, OSError) as error:
        boot.warn("updater", reason := f"the updater cannot work: {explain(error)}")
        progress.warn(reason)
        return Config(), Unhealthy(reason, [])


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
    boot.warn("health", f"this boot is unhealthy: {verdict.reason}")
    # A shutdown or emergency mode cancels the checks. That says nothing against the release.
    cancelled = health.interrupted()
    with attach.running(write=True, wait=True) as device:
        if not cancelled:
            trial.fail(device, verdict.reason, verdict.log, final=verdict.final)
        if boot.resets_on_failure:
            raise Error(f"the trial of release {device.running.version} failed", code=Code.UNHEALTHY)


def explain_reset() -> None:
    """Runs just before a failed trial is reset, and records a reason if there is none yet."""
    reason = "it dropped to emergency mode" if health.had_emergency() else "the updater failed or hung in it"
    log = journal.of_this_boot([])
    with attach.running(write=True, wait=True) as device:
        trial.fail(device, reason, log, final=False)


def await_verdict(boot: ThisBoot) -> None:
    """Waits while a trial's checks run. Their deadline ends that, one way or the other."""
    if boot.resets_on_failure and boot.health == "pending":
        progress.say("Waiting for the health checks")
    while boot.resets_on_failure and boot.health == "pending":
        time.sleep(0.5)
