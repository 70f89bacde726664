"""The one way to a reboot that starts a release."""

import random

from abupdate import parsing, progress
from abupdate.device.record.device import Device
from abupdate.device.record.this_boot import Condition
from abupdate.errors import printable
from abupdate.service import policy, report
from abupdate.service.access import Access


def delay(access: Access, device: Device, *, in_window: bool = False, urgent: bool = False) -> float:
    """For a reboot that nobody has asked for: 0 if it is due, or in how many seconds to ask again.

    With `in_window`, the device's own RebootWindow= does not apply.
    """
    boot, systemd = access.boot, access.systemd
    moment = policy.Moment(
        systemd.local_time(),
        parsing.ALWAYS if in_window else device.config.reboot_window,
        boot.reboot_hold,
        systemd.inhibitors(),
        boot.has(Condition.STUCK_ONE_SHOT),
    )
    if not (wait := policy.wait_for_reboot(moment, urgent=urgent)):
        return 0
    version, is_for_set = (device.staged or device.default).version, device.default == device.running
    is_for_set = is_for_set and not device.staged and not device.restores_data
    what = "The boot set" if is_for_set else f"Release {version}"
    if (message := f"{what} waits for the reboot: {printable(wait.reason)}.") != boot.waiting:
        progress.say(message)
    boot.note_check("reboot-needed", message, version)
    boot.note_waiting(message)
    return wait.seconds + random.uniform(0, wait.spread)


def now(access: Access, *, unasked: bool = False) -> bool:
    """Reporting the trial takes a moment, in which a reboot that is `unasked` can still be held back.

    Returns whether it has begun.
    """
    boot, has_begun = access.boot, False

    def is_held() -> bool:
        return bool(boot.reboot_hold or access.systemd.inhibitors())

    may_be_held = unasked and not is_held()  # otherwise the policy has overruled that
    try:
        report.announce_trial(access)
        if not (may_be_held and boot.heads_for_trial and is_held()):
            progress.say("Rebooting")
            access.systemd.reboot()
            has_begun = True
    finally:
        if not has_begun and boot.heads_for_trial:
            report.retract_trial(access)
    return has_begun
