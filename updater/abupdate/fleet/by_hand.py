"""Updates that do not come from the device's server: a bundle that someone names, or `abupdate run`."""

from collections.abc import Callable, Sequence
from functools import partial

from abupdate import log
from abupdate.device.install.apply import Options, apply_bundle
from abupdate.device.record import events
from abupdate.device.record.device import Device
from abupdate.device.record.outcome import Outcome, Result
from abupdate.fleet import routes
from abupdate.fleet.sources import authenticated
from abupdate.release.source import Source


def apply(device: Device, source: str | Source, **options: bool) -> Outcome:
    def work() -> Outcome:
        with authenticated(device, source) as bundle:
            return apply_bundle(device, bundle, Options(**options), partial(_reaches_server, device))

    return _noted(device, _announced(device, work))


def apply_first(device: Device, release_id: str, sources: Sequence[str]) -> Outcome:
    """From the first of a release's files that serves."""
    files = [routes.Route(source) for source in sources]
    work = partial(routes.take, device, release_id, files, Options(), partial(_reaches_server, device))
    return _noted(device, _announced(device, work))


def _announced(device: Device, work: Callable[[], Outcome]) -> Outcome:
    return events.announced(device.boot if device.locked else None, work, lambda outcome: outcome)


def _noted(device: Device, outcome: Outcome) -> Outcome:
    """So that the channel leaves the release staged, though it would not have offered it yet."""
    if outcome.result is Result.REBOOT_NEEDED and device.staged and device.config.channel:
        device.state.staged_by_hand = device.staged.number
        with log.ignoring("noting who has staged the release"):
            device.save_state()
    return outcome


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
