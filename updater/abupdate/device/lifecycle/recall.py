"""Going back from a release that its maker has recalled: to which one, or why not."""

from collections.abc import Collection

from abupdate.boot.deployment import Deployment
from abupdate.device.lifecycle import rollback, trial
from abupdate.device.record import trust
from abupdate.device.record.device import Device
from abupdate.device.record.state import Recall, Recalled
from abupdate.device.record.this_boot import housekeeping
from abupdate.device.userdata import declared, restore
from abupdate.errors import Code, Error


def target(device: Device, serial: int, *, with_data: bool, recalled: Collection[str]) -> Deployment:
    """Only a release that is committed on this device will do. Raises with the reason if none does."""
    default, state = device.default, device.state
    if (earlier := state.recalled_of(default.id)) and serial <= earlier.serial:
        again = "the device has gone back from it once, and it was installed again"
        raise Error(earlier.problem or again, code=Code.REJECTED)
    if not device.remembers:
        raise Error("no partition could count the tries", code=Code.STATE_UNAVAILABLE)
    if state.recall or (with_data and not device.data.persistent):
        raise Error("the data partition cannot be used", code=Code.DATA_UNAVAILABLE)
    others = [other for other in device.committed[1:] if other.id != default.id]
    if not (fit := [other for other in others if other.id not in recalled and not state.rejection(other.id)]):
        but = " that is neither recalled nor rejected" if others else ""
        raise Error(f"the device has no earlier release{but}", code=Code.NOT_FOUND)
    if with_data and not device.data.records.kept(fit[0].number) and declared.read(device.tree(default)):
        raise Error(f"no data is kept from release {fit[0].version}", code=Code.NOT_FOUND)
    return fit[0]


def begin(device: Device, previous: Deployment, serial: int, *, with_data: bool) -> None:
    default, store = device.default, device.data.records
    rollback.check_bootable(device, previous)
    # As for a rollback. One is enough, however often the trial is called off.
    is_copied = any(entry.id == default.id and entry.is_copied for entry in device.state.recalled)
    if not with_data and not is_copied and device.data.persistent and not store.open_trials():
        with housekeeping("keeping a copy of today's data", device.boot):
            restore.copy_early(store, device.tree(default), default.version)
            is_copied = True
    earlier = device.state.recalled_of(default.id)
    device.state.note_recalled(Recalled(default.id, earlier.serial if earlier else 0, is_copied=is_copied))
    trust.note(device)
    recall = Recall(default.id, serial, with_data, source=default.number, target=previous.number)
    trial.open_recall(device, recall, previous)


def note_obstacle(device: Device, problem: str) -> None:
    entry = device.state.recalled_of(device.default.id) or Recalled(device.default.id)
    entry.problem = problem
    device.state.note_recalled(entry)
