"""The one way to start a release: by a reboot, or by a live trial."""

import random

from abupdate import parsing, progress
from abupdate.device.lifecycle import boot_sets, live
from abupdate.device.record.device import Device
from abupdate.device.record.outcome import Outcome, Result
from abupdate.device.record.this_boot import Condition
from abupdate.errors import Code, Error, printable
from abupdate.service import policy, report
from abupdate.service.access import Access


def goes_live(device: Device) -> bool:
    """Whether the staged release starts without a reboot, if nobody asks for one or the other."""
    return device.config.live_window != () and bool((switch := live.examine(device)) and not switch.obstacle)


def delay(
    access: Access,
    device: Device,
    *,
    in_window: bool = False,
    urgent: bool = False,
    is_live: bool = False,
    what: str = "",
) -> float:
    """For a start that nobody has asked for: 0 if it is due, or in how many seconds to ask again.

    With `in_window`, the device's own windows do not apply.
    """
    boot, systemd, config = access.boot, access.systemd, device.config
    moment = policy.Moment(
        systemd.local_time(),
        parsing.ALWAYS if in_window else (is_live and config.live_window) or config.reboot_window,
        boot.reboot_hold,
        systemd.inhibitors(),
        boot.has(Condition.STUCK_ONE_SHOT),
    )
    if not (wait := policy.wait_for_reboot(moment, urgent=urgent)):
        return 0
    version, is_for_set = (device.staged or device.default).version, device.default == device.running
    is_for_set = is_for_set and not device.staged and not device.restores_data
    what = what or ("The boot set" if is_for_set else f"Release {version}")
    message = f"{what} waits for {'its live trial' if is_live else 'the reboot'}: {printable(wait.reason)}."
    if message != boot.waiting:
        progress.say(message)
    boot.note_check("reboot-needed", message, version)
    boot.note_waiting(message)
    return wait.seconds + random.uniform(0, wait.spread)


def now(access: Access, *, unasked: bool = False, is_live: bool = False) -> bool:
    """Reporting the trial takes a moment, in which a start that is `unasked` can still be held back.

    Returns whether it has begun.
    """
    boot, systemd, has_begun = access.boot, access.systemd, False
    start = _start_live if is_live else _reboot

    def is_held() -> bool:
        return bool(boot.reboot_hold or systemd.inhibitors())

    may_be_held = unasked and not is_held()  # otherwise the policy has overruled that
    try:
        boot.note_reboot(not is_live)
        report.announce_trial(access)
        has_begun = not (may_be_held and boot.heads_for_trial and is_held()) and start(access)
    finally:
        if not has_begun:
            boot.note_reboot(False)
        if not has_begun and boot.heads_for_trial:
            report.retract_trial(access)
    return has_begun


def _reboot(access: Access) -> bool:
    progress.say("Rebooting")
    access.systemd.reboot()
    return True


def _start_live(access: Access) -> bool:
    progress.say("Starting the live trial")
    before = access.boot.number
    access.systemd.run_unit("abupdate-live.service")
    return access.boot.number != before


def activate(access: Access) -> Outcome:
    """Sees a live trial through. If it takes a reboot instead, the result says so, and the caller reboots."""
    boot = access.boot
    access.await_verdict()
    with access.reading() as device:
        staged, switch, auto_commit = device.staged, live.examine(device), device.config.auto_commit
    if staged and switch and not switch.obstacle and now(access, is_live=True):
        access.await_verdict(and_commit=auto_commit)
    with access.reading() as device:
        running, open_trial = device.running, device.state.trial
        if boot.resets_on_failure and running.uncommitted and not device.state.rejection(running.id):
            if boot.health == "passed" and access.is_supervised():
                return Outcome(Result.DONE, running.version, f"Release {running.version} runs, on trial.")
            why = (
                open_trial.failure.reason if open_trial and open_trial.failure else "the updater failed in it"
            )
            hint = f"The device reboots into release {device.default.version}, with its data."
            raise Error(f"release {running.version} failed: {why}", hint=hint, code=Code.UNHEALTHY)
        upcoming, switch = device.armed or device.default, live.examine(device)
        if upcoming != running or device.restores_data or boot_sets.waits_for_reboot(device):
            why = f", since {switch.obstacle}" if switch and switch.obstacle and switch.is_declared else ""
            message = f"Release {upcoming.version} starts by a reboot{why}."
            return Outcome(Result.REBOOT_NEEDED, upcoming.version, message)
        if staged and staged.number == running.number:
            return Outcome(
                Result.DONE, running.version, f"Release {running.version} is committed, with no reboot."
            )
        return Outcome(Result.NOTHING_TO_DO, running.version, "No release is staged.")
