"""The keys that a device trusts: each commit adds its release's, and only the newest release retires any."""

from functools import cmp_to_key

from abupdate import log
from abupdate.boot.deployment import Deployment
from abupdate.device.record.device import Device
from abupdate.errors import Code, Error
from abupdate.release import record
from abupdate.release.version import compare
from abupdate.signing import keys


def current(device: Device) -> set[bytes]:
    if adopted := _after_commit(device) or set(device.state.keys):
        return set(map(bytes.fromhex, adopted))
    return keys.trusted_by(device.tree(device.running))


def _newest_before(device: Device) -> str:
    """The highest version committed before this trial. An older updater commits without noting it."""
    others = (other.version for other in device.committed if other != device.pending)
    return max(filter(None, (device.state.newest_version, *others)), key=cmp_to_key(compare), default="")


def _may_retire(device: Device, deployment: Deployment) -> bool:
    """A downgrade or a repair has never heard of the later keys, and a development build of the real ones."""
    if record.is_development(device.tree(deployment)):
        return False
    return not (before := _newest_before(device)) or compare(deployment.version, before) > 0


def _after_commit(device: Device) -> set[str]:
    """Empty unless a trial is past its commit point, and brings a key that was never retired."""
    deployment = device.pending
    return _left_by(device, deployment) if deployment and deployment.committed else set()


def _left_by(device: Device, deployment: Deployment) -> set[str]:
    with log.ignoring("reading the release's keys"):
        brought = {key.hex() for key in keys.trusted_by(device.tree(deployment))}
        brought -= set(device.state.retired_keys)
        return brought if _may_retire(device, deployment) else brought | set(device.state.keys)
    return set()


def for_next_update(device: Device) -> set[bytes]:
    """In a trial, the keys that its commit would leave."""
    left = _left_by(device, device.running) if device.pending == device.running else set()
    return set(map(bytes.fromhex, left)) or current(device)


def note(device: Device) -> None:
    """Comes before a trial, so that its commit can tell which keys it drops."""
    device.state.keys = sorted(key.hex() for key in current(device))
    device.state.newest_version = _newest_before(device)


def adopt(device: Device) -> None:
    """Comes after the commit point. It never leaves the device without a key."""
    if new := _after_commit(device):
        if retired := set(device.state.keys) - new:
            device.state.retired_keys += sorted(retired)
            device.state.channels = {}  # a stolen key may have signed a serial that none can follow
        device.state.keys = sorted(new)
    if (deployment := device.pending) and _may_retire(device, deployment):
        device.state.newest_version = deployment.version


def explained(device: Device, refusal: keys.Untrusted) -> Error:
    retired = [keys.fingerprint(key) for key in refusal.signers if key.hex() in device.state.retired_keys]
    return (
        Error(f"{refusal}; this device has retired {retired[0]}", hint=refusal.hint, code=Code.UNTRUSTED)
        if retired
        else refusal
    )
