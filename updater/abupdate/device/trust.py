"""The keys that a device trusts: those of the last release that it committed, whatever runs now."""

from abupdate import log
from abupdate.device.model import Device
from abupdate.errors import Code, Error
from abupdate.signing import keys


def current(device: Device) -> set[bytes]:
    if adopted := _newly_committed(device) or set(device.state.keys):
        return set(map(bytes.fromhex, adopted))
    return keys.trusted_by(device.tree(device.running))


def _newly_committed(device: Device) -> set[str]:
    """Empty unless a trial is past its commit point, and brings a key that was never retired."""
    if (deployment := device.pending) and deployment.committed:
        with log.ignoring("reading the committed release's keys"):
            return {key.hex() for key in keys.trusted_by(device.tree(deployment))} - set(
                device.state.retired_keys
            )
    return set()


def note(device: Device) -> None:
    """Comes before a trial, so that its commit can tell which keys it drops."""
    device.state.keys = sorted(key.hex() for key in current(device))


def adopt(device: Device) -> None:
    """Comes after the commit point. It never leaves the device without a key."""
    if new := _newly_committed(device):
        if retired := set(device.state.keys) - new:
            device.state.retired_keys += sorted(retired)
            device.state.channels = {}  # a stolen key may have signed a serial that none can follow
        device.state.keys = sorted(new)


def explained(device: Device, refusal: keys.Untrusted) -> Error:
    retired = [keys.fingerprint(key) for key in refusal.signers if key.hex() in device.state.retired_keys]
    return (
        Error(f"{refusal}; this device has retired {retired[0]}", hint=refusal.hint, code=Code.UNTRUSTED)
        if retired
        else refusal
    )
