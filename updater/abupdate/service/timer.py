"""Updating with nobody there: a run of abupdate-auto.service, and a stick that is inserted."""

import random
from pathlib import Path

from abupdate import process, progress
from abupdate.device.lifecycle import boot_sets
from abupdate.device.record import in_use
from abupdate.device.record.config import Config
from abupdate.device.record.this_boot import housekeeping
from abupdate.errors import Code, Error, Outage, explain
from abupdate.service import operations, policy, reboot
from abupdate.service.access import Access, Attached
from abupdate.service.policy import Request
from abupdate.sources.source import Source

# Seconds. After a power cut in a whole town, the devices should not all ask at once.
_AFTER_BOOT = 600
_AFTER_BOOT_FOR_HAWKBIT = 60
_AFTER_OUTAGE = 900
_WHILE_BUSY = 180
_STICK_PATIENCE = 86400


def _config(access: Access) -> Config | None:
    """None if the device cannot be read just now, which must not pass for one that has no server."""
    with housekeeping("reading the settings"), access.reading() as device:
        return device.config
    return None


def start(access: Access) -> None:
    """Schedules the first run of this boot."""
    config = _config(access)
    if not config or config.server:
        spread = _AFTER_BOOT_FOR_HAWKBIT if config and config.hawkbit else _AFTER_BOOT
        delay = random.uniform(0, min(spread, (config or Config()).check_interval))
        access.systemd.schedule(delay, first=True)


def run(access: Access) -> None:
    """However it ends, the next run is scheduled."""
    boot, config = access.boot, _config(access)
    # The supervisor starts the timer after its verdict.
    is_early = boot.resets_on_failure or (boot.health == "pending" and access.is_supervised())
    if is_early:
        return
    if config and not config.server:
        with access.reading() as device:
            device.start_report()  # ReportTo= may have been set since the boot
        return
    source, soon, later, is_live = None, policy.NEVER, 0, False
    try:
        from abupdate.service import server

        with access.updating("update") as device:
            try:
                soon, is_live = _update(device, source := server.connect(device))
            except Outage:
                raise
            except (Error, OSError):
                _look_for_requests(device)  # a device that cannot update is the one that gets them
                raise
            if soon:
                _look_for_requests(device)
    except Outage as outage:
        soon, later = _jittered(_AFTER_OUTAGE), min(outage.retry_after, 86400)
        raise
    except Error as error:
        if error.code is not Code.BUSY:
            raise
        progress.say(f"Trying again in a few minutes: {error}")
        soon = _jittered(_WHILE_BUSY)
    finally:
        interval = (source and source.interval) or (config or Config()).check_interval
        interval = min(interval, policy.WHILE_EXPECTING) if boot.expects_requests else interval
        access.systemd.schedule(max(later, min(soon or policy.WHILE_HELD, _jittered(interval))), first=False)
    if not soon:
        reboot.now(access, unasked=True, is_live=is_live)


def _update(device: Attached, server: Source) -> tuple[float, bool]:
    """Returns in how many seconds to start a release, and whether live. A newer one comes before a repair."""
    from abupdate.service import scrub

    repairs, access = device.config.automatic == "install", device.access
    try:
        step = operations.ask(device, server, Request(goal=None))
    except Outage:
        raise
    except (Error, OSError) as error:
        if explain(error).code is Code.REBOOT_FIRST:  # as after a rollback that no reboot has followed
            progress.say(str(error))
            return reboot.delay(access, device), False
        if explain(error).code is Code.NO_SPACE and _holds_room(device):
            progress.warn(str(error))
            return reboot.delay(access, device, what="The room that live updates have taken"), False
        with housekeeping("repairing the release"):  # the damage may be what stands in the update's way
            if repairs and scrub.repair_from_channel(device, server):
                progress.warn(str(explain(error)))
                return reboot.delay(access, device), False
        raise
    progress.say(operations.announce(device, step.outcome).message)
    if (
        step.ready
        or boot_sets.waits_for_reboot(device)
        or (repairs and scrub.repair_from_channel(device, server))
    ):
        is_live = reboot.goes_live(device)
        return reboot.delay(
            access, device, in_window=step.window_open, urgent=step.urgent, is_live=is_live
        ), is_live
    return policy.NEVER, False


def _look_for_requests(device: Attached) -> None:
    """Only after the update has gone as far as it can."""
    with housekeeping("looking for requests"):
        if device.takes_requests:
            from abupdate.device.setup import identity
            from abupdate.signing import keys
            from abupdate.sources import requests

            key = identity.host_key(device.state_folder, create=device.state_is_persistent)
            requests.fetch(device, keys.public_of(key))
            if (device.access.boot.folder / requests.FETCHED).exists():
                device.access.systemd.start("abupdate-requests.service")


def _holds_room(device: Attached) -> bool:
    """Whether a release stays on the card only because its files are in use."""
    return any(not device.deployment(used.number) for used in in_use.deployments(device.boot))


def _jittered(seconds: int) -> float:
    return seconds * random.uniform(0.8, 1.2)


def take_stick(access: Access, partition: Path) -> None:
    """Nothing is taken twice, so the stick can stay in. Whoever has brought it is there for the reboot."""
    from abupdate.service.update import update
    from abupdate.sources import usb

    boot = access.boot
    is_own = any(link.resolve() == partition.resolve() for link in boot.partitions.iterdir())
    if is_own or not (_config(access) or Config()).usb:
        return
    access.await_verdict(and_commit=True)
    process.lower_priority()
    with access.updating("install", wait=True) as device, usb.mounted(partition) as top:
        step = update(device, usb.Stick(device, top), Request(), manual=True)
        progress.say(operations.announce(device, step.outcome).message)
    waited = 0.0
    while step.ready and waited < _STICK_PATIENCE:
        with access.reading() as device:
            if not device.armed or device.armed.id != step.ready.id:
                return
            is_live = reboot.goes_live(device)
            if (delay := reboot.delay(access, device, in_window=True, is_live=is_live)) == policy.NEVER:
                return
        if not delay and reboot.now(access, unasked=True, is_live=is_live):
            return
        access.systemd.sleep(pause := min(delay, 30) or 1)
        waited += pause
