"""Updating with nobody there: when to ask the server, and when to reboot."""

import json
import random
import time

from abupdate import parsing, process, progress
from abupdate.device import attach
from abupdate.device.config import Config
from abupdate.device.lifecycle import boot_sets
from abupdate.device.model import Device
from abupdate.device.thisboot import ThisBoot
from abupdate.errors import Error, Outage, explain, printable
from abupdate.fleet import metrics, window
from abupdate.fleet.step import Request, Step

# Seconds. After a power cut in a whole town, the devices should not all ask at once.
_AFTER_BOOT = 600
_AFTER_BOOT_FOR_HAWKBIT = 60
_AFTER_OUTAGE = 900
_WHILE_INHIBITED = 300
_INTO_WINDOW = 1800


def _schedule(seconds: float, since: str) -> None:
    """A timer for each run, since the server and the window say when the next is due."""
    process.run("systemctl", "stop", "abupdate-auto.timer", check=False)
    timer = ["--unit=abupdate-auto.service", f"--on-{since}={max(1, round(seconds))}"]
    process.run("systemd-run", "--no-block", *timer, "--timer-property=AccuracySec=1s")


def after_verdict(boot: ThisBoot) -> None:
    """Starts what had to wait until this boot was sure to stay up."""
    try:
        with attach.running(boot, write=False) as device:
            metrics.write(device)
            if device.state.events:
                process.run("systemctl", "start", "--no-block", "abupdate-hooks.service")
            _start(device.config)
    except (Error, OSError) as error:
        progress.warn(str(explain(error)))


def _start(config: Config) -> None:
    if config.server:
        spread = _AFTER_BOOT_FOR_HAWKBIT if config.hawkbit else _AFTER_BOOT
        _schedule(random.uniform(0, min(spread, config.check_interval)), "active")


def run(boot: ThisBoot) -> None:
    with attach.running(boot, write=False) as device:
        config = device.config
    # The supervisor needs the device until its verdict, and then starts the timer.
    if not config.server or boot.health == "pending" or boot.resets_on_failure:
        return
    from abupdate.fleet.server import Server

    server, soon, later = None, float("inf"), 0
    try:
        with attach.running(boot, write=True) as device:
            server = Server(device)
            step = server.follow(Request())
            progress.say(step.outcome.message)
            if step.ready or boot_sets.waits_for_reboot(device):
                soon = _reboot_or_wait(device, step)
    except Outage as outage:
        soon, later = _jittered(_AFTER_OUTAGE), min(outage.retry_after, 86400)
        raise
    finally:
        interval = server.interval if server else config.check_interval
        # From the end of this run, since a timer that elapses during it would start nothing.
        _schedule(max(later, min(soon, _jittered(interval))), "unit-inactive")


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
    if {"state", "one-shot"} & set(device.boot.warnings()):
        return _hold(device, "the trial could repeat for ever", float("inf"))
    if holders := inhibitors():
        return _hold(device, f"it is inhibited by {printable(', '.join(holders))}", _WHILE_INHIBITED)
    progress.say("Rebooting")
    process.run("systemctl", "reboot")
    return _WHILE_INHIBITED


def _hold(device: Device, why: str, seconds: float) -> float:
    assert device.boot
    what = f"Release {device.staged.version}" if device.staged else "The boot set"
    progress.say(message := f"{what} waits for the reboot: {why}.")
    device.boot.note_check("reboot-needed", message)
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
