"""What happens once in each boot, before the services: a trial begins, or the last one is concluded."""

from abupdate.device.etc import origins
from abupdate.device.lifecycle import cleanup, journal, trial
from abupdate.device.lifecycle.trial import Phase, Start
from abupdate.device.record.device import Device
from abupdate.device.record.this_boot import Condition, ThisBoot, housekeeping
from abupdate.disk.initrd import FAILURE_NOTE
from abupdate.disk.layout import SECRETS_ON_TRIAL
from abupdate.errors import Error, explain


def start_up(device: Device) -> Start:
    assert device.boot
    with housekeeping("bringing the old secrets back", device.boot):
        if (device.state_folder / SECRETS_ON_TRIAL).exists():
            from abupdate.device.setup import secrets

            secrets.undo(device.state_folder)
    if device.running.uncommitted:
        _begin_trial(device, device.boot)
    else:
        trial.recover(device)
        with housekeeping("reading why the initrd gave up"):
            _read_failure_note(device)
        _conclude_last_trial(device, device.boot)
        if not device.remembers:
            trial.reject_uncounted(device)
        device.save_state()
        with housekeeping("ending the recall", device.boot):
            trial.close_recall(device)
    with housekeeping("keeping the reserves"):
        # A new partition has none, the initrd may have needed one, and the applications have yet to start.
        cleanup.keep_reserves(device)
    with housekeeping("noting what the changes to /etc cover"):
        origins.note_release(device)
    if (start := trial.check_set(device)) is Start.SET_ON_TRIAL and device.running.committed:
        device.boot.reset_on_failure()
    return start


def _begin_trial(device: Device, boot: ThisBoot) -> None:
    try:
        trial.spend_one_shot(device)
    except (Error, OSError) as error:
        boot.stay_up()
        text = f"the one-shot entry cannot be cleared, so this trial cannot fall back: {explain(error)}"
        boot.enter(Condition.STUCK_ONE_SHOT, text)
    trial.begin(device)
    with housekeeping("labelling the trial's /etc"):
        device.data.label_etc(boot.number, device.running.version)


def _read_failure_note(device: Device) -> None:
    if not (note := device.state_folder / FAILURE_NOTE).exists():
        return
    first, *lines = note.read_text(errors="replace").strip().split("\n")
    number, _, reason = first.partition(" ")
    if number.isdecimal() and (blamed := device.deployment(int(number))):
        trial.fail_in_initrd(device, blamed, reason, journal.tail(lines))
    note.unlink()


def _conclude_last_trial(device: Device, boot: ThisBoot) -> None:
    phase, pending = trial.phase(device), device.pending
    if pending and phase is Phase.ARMED:
        text = f"the boot loader ignored the one-shot entry for release {pending.version}; it is still armed"
        boot.enter(Condition.STUCK_ONE_SHOT, text)
    elif phase in (Phase.FAILED, Phase.INTERRUPTED):
        trial.retry_or_reject(device)
