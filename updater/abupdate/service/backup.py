"""Making a backup, and restoring one. Neither holds a lock while restic runs."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from abupdate import progress
from abupdate.device.backup import record, repository, restore, snapshot
from abupdate.device.backup.record import Request
from abupdate.device.backup.repository import Backup, Missing, Repository
from abupdate.device.record.outcome import Outcome, Result
from abupdate.device.record.this_boot import Condition, housekeeping
from abupdate.disk import initrd, layout
from abupdate.errors import Code, Error, explain
from abupdate.release.version import compare
from abupdate.service import locks, metrics, operations
from abupdate.service.access import Access, Attached

_EARLY = 1800  # seconds. The timer looks once an hour.
_ASKED = "backup-asked"


@contextmanager
def _alone(access: Access) -> Iterator[Attached]:
    lock = locks.for_backups(access.boot)
    if lock.is_held():
        hint = "Wait for it, or stop its unit: abupdate-backup.service or abupdate-restore.service."
        raise Error("a backup or a restore is under way", hint=hint, code=Code.BUSY)
    with lock.taken(wait=False), access.writing("backup", quietly=True) as device:
        yield device


@contextmanager
def _noting_failure(device: Attached) -> Iterator[None]:
    def note(error: str) -> None:
        with housekeeping("noting how the backup has ended"):
            last = record.load(device)
            last.since, last.error = last.since or int(time.time()), error
            record.save(device, last)

    try:
        note(record.load(device).error)
        yield
        note("")
    except (Error, OSError) as error:
        note(str(explain(error)))
        raise
    finally:
        metrics.write(device)
        device.start_report()


def _is_unsettled(device: Attached) -> str:
    """Why the data is not that of a committed release, as it runs."""
    boot = device.access.boot
    if boot.resets_on_failure or boot.health == "pending":
        return "a trial or the health checks are under way"
    if boot.has(Condition.HELD_BACK) or record.request(device):
        return "the data has yet to be restored"
    is_provisional = boot.has(Condition.PROVISIONAL_DATA) or (boot.folder / initrd.READ_ONLY_FOLDERS).exists()
    if is_provisional or device.data.records.open_trials() or not device.running.committed:
        return "the data changes at the next boot"
    return ""


def _series(device: Attached, earlier: list[Backup]) -> str:
    """restic prunes each series by itself, so after a factory reset the blank data pushes nothing out."""
    if series := record.load(device).series:
        return series
    if earlier and not (device.state_folder / layout.BACKUP_MARK).exists():
        raise Error(
            "the repository has the backups of another card, which this one's must not follow",
            hint="Run 'abupdate restore', or 'abupdate restore --cancel' to do without them.",
            code=Code.ALREADY_EXISTS,
        )
    (device.state_folder / layout.BACKUP_MARK).touch(0o600)
    last = record.load(device)
    last.series = f"{device.id}-{os.urandom(4).hex()}"
    record.save(device, last)
    return last.series


def _send(device: Attached, place: Repository) -> None:
    boot, systemd = device.access.boot, device.access.systemd
    try:
        earlier = place.backups()
    except Missing:
        earlier = []
        place.restic("init")
    series, moment = _series(device, earlier), int(time.time())
    with device.locked():
        if why := _is_unsettled(device):
            raise Error(f"no backup is taken now, since {why}", code=Code.BUSY)
        version = device.running.version
        taken = snapshot.take(
            device, lambda: systemd.frozen(systemd.applications(), boot.frozen_note("backup"))
        )
    number = max((backup.number for backup in earlier), default=0) + 1
    tags = f"number={number},release={version},files={taken.count_files()}"
    options = ["--quiet", "--no-scan", "--host", series, "--group-by=host", "--tag", tags]
    place.restic("backup", *options, "--", *taken.paths, folder=taken.folder)
    last = record.load(device)
    last.time = moment
    record.save(device, last)


def run(access: Access) -> None:
    """abupdate-backup.service, each hour. It stands still during an update, which needs the link."""
    boot = access.boot
    is_asked = (boot.folder / _ASKED).exists()
    (boot.folder / _ASKED).unlink(missing_ok=True)
    with _alone(access) as device:
        snapshot.drop(device)  # what a power cut has left
        age = abs(time.time() - (record.load(device).time or 0))
        is_due = is_asked or age >= device.config.backup_interval - _EARLY
        if not is_due or not device.config.backup_to or _is_unsettled(device):
            return
        with _noting_failure(device), repository.opened(device, locks.for_updates(boot).is_held) as place:
            try:
                _send(device, place)
            finally:
                snapshot.drop(device)
        progress.say("The backup is made.")


def now(access: Access) -> Outcome:
    """In its unit, which bounds its memory, and thaws the application whatever happens."""
    with _alone(access) as device:
        if not device.config.backup_to:
            raise repository.nowhere()
        if why := _is_unsettled(device):
            raise Error(f"no backup is taken now, since {why}", hint="Try again later.", code=Code.BUSY)
    (access.boot.folder / _ASKED).touch(0o600)
    began = int(time.time())
    access.systemd.run_unit("abupdate-backup.service")
    with access.reading() as device:
        if (last := record.load(device)).error or (last.time or 0) < began:
            hint = "See 'journalctl -u abupdate-backup'."
            raise Error(last.error or "the backup has not finished", hint=hint, code=Code.PROGRAM_FAILED)
        return Outcome(Result.DONE, device.running.version, "The backup is made.")


def _backups(place: Repository) -> list[Backup]:
    try:
        return place.backups()
    except Missing:
        return []


def listed(access: Access) -> list[dict[str, Any]]:
    with access.reading() as device, repository.opened(device) as place:
        return [
            {"id": b.id, "time": b.time, "version": b.version, "whole": b.is_whole} for b in _backups(place)
        ]


def _reach(access: Access, version: str) -> bool:
    """Stages what the server offers, whatever Automatic= says. Returns whether that is new enough."""
    from abupdate.service.policy import Request as Update

    operations.follow(access, Update())
    with access.reading() as device:
        if not device.armed:
            running = device.running.version
            raise Error(
                f"the backup is from release {version}, and nothing newer than {running} is on offer",
                hint="Publish that release, or a later one.",
                code=Code.DOWNGRADE,
            )
        return compare(device.armed.version, version) >= 0


def _restore(device: Attached, name: str) -> Outcome:
    access, version = device.access, device.running.version
    if (asked := record.request(device)) and restore.is_handed_over(device, asked):
        record.set_request(device, None)
        return Outcome(
            Result.REBOOT_NEEDED, version, "The backup is restored. Reboot to start the application."
        )
    if access.boot.resets_on_failure or device.data.records.open_trials() or device.data.etc_trials():
        raise Error(
            "the data changes at the next boot", hint="Wait for any trial, or reboot.", code=Code.REBOOT_FIRST
        )
    with repository.opened(device) as place:
        if not (backup := restore.choose(_backups(place), name or (asked.snapshot if asked else ""))):
            if not asked:
                raise Error("this device has no backup", code=Code.NOT_FOUND)
            record.set_request(device, None)
            return Outcome(
                Result.REBOOT_NEEDED, version, "There is no backup, so the application starts without."
            )
        progress.say(f"Fetching the backup of {backup.time[:16]}, from release {backup.version}")
        restore.fetch(device, place, backup)
    if compare(version, backup.version) < 0 and not _reach(access, backup.version):
        record.set_request(device, Request(backup.id))
        return Outcome(Result.REBOOT_NEEDED, version, "A release on the way to the backup's comes first.")
    with device.changing():
        if access.boot.resets_on_failure or device.data.etc_trials():
            raise Error("a trial has begun meanwhile", hint="Try again after it.", code=Code.TRIAL_RUNNING)
        record.set_request(device, Request(backup.id))
        restore.hand_over(device, backup)
    return Outcome(Result.REBOOT_NEEDED, version, "The backup takes the data's place at the next boot.")


def restore_now(access: Access, name: str = "") -> Outcome:
    with _alone(access) as device, _noting_failure(device):
        # The timer would start an update's trial before the data is there.
        held = access.boot.reboot_hold
        access.boot.hold_reboot(operations.LONGEST_HOLD)
        try:
            return _restore(device, name)
        finally:
            access.boot.hold_reboot(held)


def run_restore(access: Access) -> None:
    """abupdate-restore.service. systemd starts it again until it succeeds."""
    with access.reading() as device:
        if not record.request(device):
            return
    progress.say(restore_now(access).message)
    operations.reboot(access)


def cancel_restore(access: Access) -> Outcome:
    """The card's own backups then follow those that are there, in a series of their own."""
    access.systemd.stop(["abupdate-restore.service"] * (access.boot.root / layout.BACKUP_PROFILE).exists())
    with _alone(access) as device:
        restore.drop(device)
        record.set_request(device, None)
        (device.state_folder / layout.BACKUP_MARK).touch(0o600)
        result = Result.REBOOT_NEEDED if access.boot.has(Condition.HELD_BACK) else Result.DONE
        return Outcome(result, device.running.version, "The device does without its earlier backups.")
