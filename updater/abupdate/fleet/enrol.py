"""Choosing the keys that `fleet --accept` and `--retire` mean."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from abupdate.device.record.config import check_device_id
from abupdate.errors import Code, Error
from abupdate.fleet.roll import Keys
from abupdate.fleet.sighting import Sighting
from abupdate.fleet.states import Device, State

_DOUBTS = (State.FORGED, State.TWO_CARDS, State.REPLAYED, State.NEW_CARD, State.SAME_ID, State.JUNK)


@dataclass
class Change:
    accept: Keys = field(default_factory=dict)
    retire: Keys = field(default_factory=dict)


def _has_sound_id(device: Device) -> bool:
    """A report may claim any text, and this one goes into a file."""
    try:
        check_device_id(device.device_id)
    except ValueError:
        return False
    return True


def _named(devices: Sequence[Device], name: str, *, to_accept: bool) -> Device:
    by_key = name.startswith("SHA256:")
    found = [d for d in devices if d.sighting.key and name == (d.fingerprint if by_key else d.device_id)]
    if not found:
        hint = "Name its whole ID, or its key's fingerprint. 'abupdate fleet --all' lists the devices."
        raise Error(f"no device is known as {name}", hint=hint, code=Code.NOT_FOUND)
    found = [d for d in found if d.calm is not State.RETIRED] or found
    if to_accept:
        found = [d for d in found if d.calm is not State.REPLACED] or found
    if len(found) > 1:
        keys = "; ".join(f"{d.fingerprint} ({d.state})" for d in found[:5])
        hint = f"Name the one that you mean by its fingerprint: {keys}"
        raise Error(f"{len(found)} keys have the ID {name}", hint=hint, code=Code.INVALID_ARGUMENT)
    return found[0]


def beyond_doubt(devices: Sequence[Device]) -> list[Device]:
    """Those without a vote that may get one without being named."""
    return [
        d
        for d in devices
        if d.counts and not d.sighting.enrolled_as and _has_sound_id(d) and not any(map(d.has, _DOUBTS))
    ]


def change(devices: Sequence[Device], retired: Keys, accept: Sequence[str], retire: Sequence[str]) -> Change:
    """An ID has one vote, so accepting a device's new card retires its old one."""
    result = Change()
    # A retired key without a report is not shown, but it can be accepted again.
    shown = {device.sighting.key for device in devices}
    gone = (Device(Sighting("", key), retired[key], {}, State.RETIRED, []) for key in retired.keys() - shown)
    devices = [*devices, *gone]
    for device in (_named(devices, name, to_accept=False) for name in retire):
        result.retire[device.sighting.key] = device.device_id if _has_sound_id(device) else "unknown"
    for device in (_named(devices, name, to_accept=True) for name in accept):
        if not _has_sound_id(device):
            hint = "Give the device a DeviceID of letters and digits."
            raise Error(f"{device.fingerprint} has no valid device ID", hint=hint, code=Code.INVALID_ARGUMENT)
        result.accept[device.sighting.key] = device.device_id
        if not device.sighting.enrolled_as:
            old = (d.sighting.key for d in devices if d.sighting.enrolled_as == device.device_id)
            result.retire.update(dict.fromkeys(old, device.device_id))
    if both := result.accept.keys() & result.retire.keys():
        problem = f"a key of {result.accept[both.pop()]} would be both accepted and retired"
        raise Error(problem, hint="Name it only once.", code=Code.INVALID_ARGUMENT)
    return result
