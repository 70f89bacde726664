"""The steps of unattended updating, which systemd runs."""

import time
from argparse import Namespace
from contextlib import suppress

from abupdate import process, progress
from abupdate.device import attach, hooks
from abupdate.device.outcome import Result
from abupdate.device.thisboot import RUNTIME, ThisBoot
from abupdate.errors import Error, explain
from abupdate.fleet import metrics, unattended


def after_verdict(this: ThisBoot) -> None:
    try:
        with attach.running(write=False, runtime=this.folder) as device:
            metrics.write(device)
            if device.state.events:
                process.run("systemctl", "start", "--no-block", "abupdate-hooks.service")
            unattended.start(device.config)
    except (Error, OSError) as error:
        progress.warn(str(explain(error)))


def renew_metrics(this: ThisBoot) -> None:
    with suppress(Error, OSError), attach.running(write=False, runtime=this.folder) as device:
        metrics.write(device)


def auto(_: Namespace) -> None:
    this = ThisBoot(RUNTIME)
    try:
        unattended.run(this)
    finally:
        renew_metrics(this)


def run_hooks(_: Namespace) -> None:
    """Without the lock, so that a hook may run any verb."""
    with attach.running(write=False) as device:
        for event, version in (told := device.state.events):
            hooks.tell(device, event, version)
    with attach.running(write=True, wait=True) as device:
        device.state.events = device.state.events[len(told) :]
        device.save_state()


def from_usb(args: Namespace) -> None:
    from abupdate.cli.device import probing
    from abupdate.fleet import usb

    this = ThisBoot(RUNTIME)
    with attach.running(write=False) as device:
        if not device.config.usb or usb.is_own(this, args.partition):
            return
    # A stick that was in at boot waits for the verdict.
    while this.health == "pending" or this.resets_on_failure:
        time.sleep(2)
    with attach.running(write=True, wait=True) as device:
        with usb.mounted(args.partition) as top:
            outcome = usb.update_from(probing(device), top)
        progress.say(outcome.message)
        metrics.write(device)
        ready = device.staged if outcome.result is Result.REBOOT_NEEDED else None
    while ready:
        with attach.running(write=True, wait=True) as device:
            if device.armed != ready or (wait := unattended.reboot(device)) == float("inf"):
                return
        time.sleep(min(wait, 30))
