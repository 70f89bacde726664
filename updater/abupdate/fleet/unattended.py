"""Updating with nobody there: when to ask the server, and when to reboot."""

import json
import random
import time
from typing import TYPE_CHECKING

from abupdate import parsing, process, progress
from abupdate.device import attach
from abupdate.device.lifecycle import boot_sets
from abupdate.device.record import state
from abupdate.device.record.config import Config
from abupdate.device.record.device import Device
from abupdate.device.record.outcome import Outcome, Result
from abupdate.device.record.this_boot import Condition, ThisBoot, housekeeping
from abupdate.errors import Code, Error, Outage, explain, printable
from abupdate.fleet import window
from abupdate.fleet.step import Request, Step
from abupdate.service import metrics

if TYPE_CHECKING:
    from abupdate.fleet.server import Server

# Seconds. After a power cut in a whole town, the devices should not all ask at once.
_AFTER_BOOT = 600
_AFTER_BOOT_FOR_HAWKBIT = 60
_AFTER_OUTAGE = 900
_WHILE_INHIBITED = 300
_INTO_WINDOW = 1800

# It has to run in emergency mode too, where sysinit.target is not reached.
_TIMER = (
    "AccuracySec=1s",
    "DefaultDependencies=no",
    "Conflicts=shutdown.target",
    "Before=shutdown.target",
    "IgnoreOnIsolate=yes",
)


def _schedule(seconds: float, since: str) -> None:
    """A timer for each run, since the server and the window say when the next is due."""
    process.run("systemctl", "stop", "abupdate-auto.timer", check=False)
    timer = ["--unit=abupdate-auto.service", f"--on-{since}={max(1, round(seconds))}"]
    if since == "active":
        timer.append(f"--on-unit-inactive={_AFTER_OUTAGE}")  # should that run be killed
    process.run("systemd-run", "--no-block", *timer, *(f"--timer-property={line}" for line in _TIMER))


def after_verdict(boot: ThisBoot) -> None:
    """Starts what had to wait until this boot was sure to stay up. No part depends on another."""
    with housekeeping("starting the timer"):
        config = _config(boot)
        if not config or config.server:
            spread = _AFTER_BOOT_FOR_HAWKBIT if config and config.hawkbit else _AFTER_BOOT
            _schedule(random.uniform(0, min(spread, (config or Config()).check_interval)), "active")
    with housekeeping("starting the hooks"):
        if state.load(boot).events:
            process.run("systemctl", "start", "--no-block", "abupdate-hooks.service")
    with housekeeping("writing the metrics"):
        metrics.renew(boot)


def _config(boot: ThisBoot) -> Config | None:
    """None if the device cannot be read just now, which must not pass for one that has no server."""
    with housekeeping("reading the settings"), attach.running(boot, write=False) as device:
        return device.config
    return None


def step(boot: ThisBoot) -> bool:
    """What one run of the timer does, but for the timer and the reboot. Returns whether a reboot is wanted.

    It raises if the update fails. The next run then tries again.
    """
    if boot.resets_on_failure:
        return False
    from abupdate.fleet.server import Server

    with attach.running(boot, write=True) as device:
        return bool(device.config.server) and _update(device, Server(device)).ready


def run(boot: ThisBoot) -> None:
    config = _config(boot)
    # The supervisor needs the device until its verdict, and then starts the timer.
    if (config and not config.server) or boot.resets_on_failure or _is_supervised(boot):
        return
    server, soon, later = None, float("inf"), 0
    try:
        from abupdate.fleet.server import Server

        with attach.running(boot, write=True) as device:
            server = Server(device)
            if (taken := _update(device, server)).ready:
                soon = _reboot_or_wait(device, taken)
    except Outage as outage:
        soon, later = _jittered(_AFTER_OUTAGE), min(outage.retry_after, 86400)
        raise
    finally:
        interval = server.interval if server else (config or Config()).check_interval
        # From the end of this run, since a timer that elapses during it would start nothing.
        _schedule(max(later, min(soon, _jittered(interval))), "unit-inactive")


def _is_supervised(boot: ThisBoot) -> bool:
    """A supervisor that has died leaves the verdict open for the rest of the boot."""
    if boot.health != "pending":
        return False
    answer = process.run("systemctl", "is-active", "abupdate-supervisor.service", check=False)
    return answer.stdout.strip() in (b"active", b"activating")


def _update(device: Device, server: "Server") -> Step:
    try:
        taken = _follow_or_mend(device, server)
    except Error as error:
        if error.code is not Code.REBOOT_FIRST:
            raise
        # As after a rollback that nobody has followed with a reboot.
        taken = Step(Outcome(Result.REBOOT_NEEDED, device.default.version, str(error)), ready=True)
    progress.say(taken.outcome.message)
    return taken._replace(ready=taken.ready or boot_sets.waits_for_reboot(device))


def _follow_or_mend(device: Device, server: "Server") -> Step:
    """A newer release comes first, since it replaces the damaged one."""
    from abupdate.fleet import mending

    if (automatic := device.config.automatic) != "install":
        return server.follow(Request(look=automatic == "check", download_only=True, tends=True))
    try:
        taken = server.follow(Request())
    except Outage:
        raise
    except (Error, OSError) as error:
        # The damage may be what stands in its way.
        with housekeeping("mending the release"):
            if (mended := mending.mend(device)) and mended.ready:
                progress.warn(str(explain(error)))
                return mended
        raise
    if taken.ready or boot_sets.waits_for_reboot(device):
        return taken
    return mending.mend(device) or taken


def _jittered(seconds: int) -> float:
    return seconds * random.uniform(0.8, 1.2)


def _reboot_or_wait(device: Device, step: Step) -> float:
    """Returns in how many seconds it is worth trying again."""
    opening = window.opens(
        parsing.ALWAYS if step.window_open else device.config.reboot_window, time.localtime()
    )
    if not opening:
        return _hold(device, "there is no RebootWindow=", float("inf"))
    wait, length = opening
    if wait:
        return _hold(device, "its window is closed", wait + random.uniform(1, min(length / 2, _INTO_WINDOW)))
    return reboot(device)


def reboot(device: Device) -> float:
    assert device.boot
    # Without these, nothing would count the tries.
    if device.boot.has(Condition.NO_STATE) or device.boot.has(Condition.STUCK_ONE_SHOT):
        return _hold(device, "the trial could repeat for ever", float("inf"))
    if left := device.boot.reboot_hold:
        return _hold(device, "an application holds it back", min(left, _WHILE_INHIBITED))
    if holders := inhibitors():
        return _hold(device, f"it is inhibited by {printable(', '.join(holders))}", _WHILE_INHIBITED)
    progress.say("Rebooting")
    process.run("systemctl", "reboot")
    return _WHILE_INHIBITED


def _hold(device: Device, why: str, seconds: float) -> float:
    assert device.boot
    is_for_set = not device.staged and boot_sets.waits_for_reboot(device)
    version = (device.staged or device.default).version
    what = "The boot set" if is_for_set else f"Release {version}"
    progress.say(message := f"{what} waits for the reboot: {why}.")
    device.boot.note_check("reboot-needed", message, version)
    return seconds


def inhibitors() -> list[str]:
    """Not through systemctl, which also holds back for anyone who is logged in, such as a kiosk's user."""
    logind = ["org.freedesktop.login1", "/org/freedesktop/login1", "org.freedesktop.login1.Manager"]
    answer = process.run("busctl", "--json=short", "call", *logind, "ListInhibitors", check=False)
    if answer.returncode:
        # Without logind, nobody can hold a lock.
        has_logind = not process.run("systemctl", "is-active", "systemd-logind", check=False).returncode
        return ["whoever logind does not name"] if has_logind else []
    locks = json.loads(answer.stdout)["data"][0]
    return [who for what, who, _, mode, *_ in locks if "shutdown" in what.split(":") and mode != "delay"]
