"""Fetching a backup, and handing it to the initrd.

It goes there as the record of a trial that no deployment has. So the next boot puts its folders in place
before any service runs, sets aside what was there, and goes on after a power cut, as for any fallback.
"""

import json
import os
from pathlib import Path

from abupdate import durable
from abupdate.device.backup import record, snapshot
from abupdate.device.backup.record import Record, Request
from abupdate.device.backup.repository import Backup, Repository
from abupdate.device.record import records
from abupdate.device.record.device import Device
from abupdate.device.record.records import BEFORE, About
from abupdate.device.userdata import declared
from abupdate.disk import btrfs, walking
from abupdate.disk.layout import BACKUP_MARK
from abupdate.errors import Code, Error
from abupdate.process import run
from abupdate.release.version import compare


def _draft(device: Device) -> Path:
    return record.folder(device) / "restoring"


def drop(device: Device) -> None:
    walking.remove(_draft(device))


def choose(backups: list[Backup], name: str) -> Backup | None:
    if not name:
        return next((backup for backup in reversed(backups) if backup.is_whole), None)
    found = [backup for backup in backups if backup.id.startswith(name)]
    if len(found) != 1:
        hint = "'abupdate backup --list' shows them."
        raise Error(f"{len(found) or 'no'} backups have the ID {name[:64]!r}", hint=hint, code=Code.NOT_FOUND)
    return found[0]


def _folders(repository: Repository, backup: Backup) -> tuple[list[Path], set[Path]]:
    """With those of them that are links or files."""
    about = json.loads(repository.restic("dump", "--no-lock", backup.id, f"/{snapshot.ABOUT}"))
    folders = [Path(name) for name in about["folders"]] if about["format"] == snapshot.FORMAT else None
    if folders is None or not all(declared.is_allowed(path) and ".." not in path.parts for path in folders):
        raise Error(
            "this abupdate cannot read that backup", hint="Update first.", code=Code.UNSUPPORTED_FORMAT
        )
    return folders, set(map(Path, about["links"]))


def fetch(device: Device, repository: Repository, backup: Backup) -> None:
    """restic keeps what an earlier attempt has fetched."""
    draft = _draft(device)
    if not (draft / backup.id).exists():
        drop(device)
        (draft / BEFORE).mkdir(0o700, parents=True)
        folders, links = _folders(repository, backup)
        records.write_about(draft, About(device.running.version, folders))
        for folder in set(folders) - links:  # as a subvolume, it gets to its place by one rename
            (draft / BEFORE / folder).parent.mkdir(parents=True, exist_ok=True)
            btrfs.create(draft / BEFORE / folder)
        durable.sync_filesystem(draft)
        (draft / backup.id).touch()
    if not (draft / "fetched").exists():
        repository.restic(
            "restore", "--no-lock", "--quiet", "--sparse", backup.id, "--target", draft / BEFORE
        )
        durable.sync_filesystem(draft)
        (draft / "fetched").touch()


def is_handed_over(device: Device, request: Request) -> bool:
    return bool(request.record) and not _draft(device).exists()


def _make_parents(device: Device, draft: Path) -> None:
    """With their owners and modes, which the initrd would not give them."""
    for folder in records.read_about(draft).folders:
        for parent in reversed(folder.parents[:-1]):
            if not os.path.lexists(live := device.data.mount / parent):
                status = (draft / BEFORE / parent).stat()
                live.mkdir(0o700)
                os.chown(live, status.st_uid, status.st_gid)
                live.chmod(status.st_mode & 0o7777)


def hand_over(device: Device, backup: Backup) -> None:
    """The request stands until the end. So after a power cut the application waits, and this runs again."""
    draft, data = _draft(device), device.data
    too_old = [d.number for d in device.deployments if compare(d.version, backup.version) < 0]
    record.bar(device, backup.version, too_old)
    record.save(device, Record(backup.series))
    (device.state_folder / BACKUP_MARK).touch(0o600)
    _make_parents(device, draft)
    number = max([device.next_number(), *(trial + 1 for trial in data.etc_trials())])
    device.state.last_deployment = number
    device.save_state()

    def fill(changes: Path) -> None:
        for name in snapshot.ETC_PARTS:
            walking.remove(changes / name)
            if (saved := draft / BEFORE / snapshot.ETC / name).exists():
                run("cp", "-aT", "--reflink=auto", "--", saved, changes / name)
        for stale in ("origins.json", "unchanged.json", "hidden.json"):  # they describe the changes that go
            (changes / stale).unlink(missing_ok=True)
        durable.sync_filesystem(changes)

    data.fork_etc(number, fill)
    data.label_etc(number, device.running.version)
    durable.sync_filesystem(draft)
    record.set_request(device, Request(backup.id, number))
    data.records.trials.mkdir(0o700, exist_ok=True)
    draft.rename(data.records.trials / str(number))
    durable.sync_filesystem(data.mount)
    record.set_request(device, None)
