"""Updates that do not come from the device's server: a bundle that someone names, or `abupdate run`."""

from collections.abc import Sequence
from functools import partial

from abupdate.device.install.apply import Options, apply_bundle
from abupdate.device.model import Device
from abupdate.device.outcome import Outcome
from abupdate.fleet.sources import authenticated


def apply(device: Device, source: str, **options: bool) -> Outcome:
    with authenticated(device, source) as bundle:
        return apply_bundle(device, bundle, Options(**options), partial(_reaches_server, device))


def repair(device: Device, source: str) -> Outcome:
    from abupdate.device.install.repair import repair

    with authenticated(device, source) as bundle:
        return repair(device, bundle, partial(_reaches_server, device))


def run_command(device: Device, command: Sequence[str], *, stdout: int | None = None) -> Outcome:
    from abupdate.device.install.run import run_command

    return run_command(device, command, partial(_reaches_server, device), stdout=stdout)


def _reaches_server(device: Device) -> bool:
    """A trial has to reach the server only if the old release does, so a stick works without a network."""
    if not device.boot or not device.config.server:
        return False
    from abupdate.fleet import server

    return not server.trouble(device)
