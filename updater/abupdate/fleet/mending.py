"""Mending the running release from the channel, once the scrub has found it damaged."""

from functools import partial

from abupdate import progress
from abupdate.device.install import apply, repair
from abupdate.device.record import events
from abupdate.device.record.device import Device
from abupdate.device.record.outcome import Outcome, Result
from abupdate.device.storage import scrub
from abupdate.fleet.sources import authenticated
from abupdate.fleet.step import Step, server_answered
from abupdate.net import web
from abupdate.sources import channel, network


def mend(device: Device) -> Step | None:
    """None if there is nothing to mend, or nothing to mend it from."""
    assert device.boot
    running, staged = device.running, device.staged
    if running.number not in scrub.damaged(device) or (staged and staged.id != running.id):
        return None
    if staged and staged == device.armed:
        return Step(apply.waiting(staged, f"Release {running.version}, mended,"), ready=True)
    rejection = device.state.rejection(running.id)
    if rejection or not (outcome := _from_channel(device)):
        _leave(device, "its mended copy was rejected" if rejection else "no channel has its bundle")
        return None
    device.boot.warn("damage", None)
    if outcome.result is not Result.REBOOT_NEEDED:
        scrub.note_mended(device, running.number)
    return Step(outcome, ready=outcome.result is Result.REBOOT_NEEDED)


def _from_channel(device: Device) -> Outcome | None:
    if device.config.hawkbit:
        return None
    for release in channel.fetch(device, network.http_settings(device)).releases:
        if release.id == device.running.id:
            source = web.beside(channel._url(device), release.file)
            with authenticated(device, source, size=release.size) as bundle:
                work = partial(repair.repair, device, bundle, server_answered)
                return events.announced(device.boot, work, lambda outcome: outcome)
    return None


def _leave(device: Device, why: str) -> None:
    assert device.boot
    text = f"release {device.running.version} is damaged, and {why}; the next update replaces it"
    progress.warn(text)
    device.boot.warn("damage", text)
