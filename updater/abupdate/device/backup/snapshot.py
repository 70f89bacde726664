"""What a backup holds, as of one moment. A snapshot leaves out nested subvolumes, so each gets its own."""

import json
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple

from abupdate import durable
from abupdate.device.backup import record
from abupdate.device.record.device import Device
from abupdate.device.userdata import declared
from abupdate.disk import btrfs, walking

FURTHER = "usr/lib/abupdate/backup-data"  # in a release: folders that do not fall back
ABOUT, ETC = "abupdate.json", "etc-changes"  # in a backup, beside var, home and root
ETC_PARTS = ("upper", "below")
FORMAT = 1


class Snapshot(NamedTuple):
    folder: Path
    paths: list[Path]  # in that folder

    def count_files(self) -> int:
        """As restic does."""

        def fail(error: OSError) -> None:
            raise error

        tops = [self.folder / path for path in self.paths]
        walks = (os.walk(top, onerror=fail) for top in tops if walking.is_folder(top))
        inside = (f"{folder}/{name}" for walk in walks for folder, _, names in walk for name in names)
        return sum(stat.S_ISREG(os.lstat(path).st_mode) for paths in (tops, inside) for path in paths)


def folders_of(tree: Path) -> list[Path]:
    return [*declared.read(tree), *declared.read(tree, FURTHER)]


def _subvolumes(mount: Path, folder: Path) -> Iterator[Path]:
    """Those on the way to it, and in it."""
    way = [path for path in (folder, *folder.parents[:-1]) if btrfs.is_subvolume(mount / path)]
    yield from way
    if walking.is_folder(mount / folder) and walking.has_nested(mount / way[0]):
        for parent, names, _ in os.walk(mount / folder):
            inner = (Path(parent, name) for name in names)
            yield from (
                path.relative_to(mount) for path in inner if path.exists() and btrfs.is_subvolume(path)
            )


def _add(subvolume: Path, place: Path) -> None:
    """In place of the empty folder that the snapshot around it has."""
    parent = place.parent.stat()
    with walking.unprotected(place):
        if os.path.lexists(place):
            place.rmdir()
        walking.snapshot(subvolume, place)
        os.utime(place.parent, ns=(parent.st_atime_ns, parent.st_mtime_ns))


def drop(device: Device) -> None:
    device.data.reserve.lend(lambda: walking.remove(record.folder(device) / "snapshot"))


def take(device: Device, frozen: Callable[[], AbstractContextManager[None]]) -> Snapshot:
    mount, top = device.data.mount, record.folder(device) / "snapshot"
    wanted = declared.places(mount, folders_of(device.tree(device.running)))
    folders = [folder for folder in wanted if os.path.lexists(mount / folder)]
    subvolumes = sorted({path for folder in folders for path in _subvolumes(mount, folder)})
    drop(device)
    top.mkdir(0o700, parents=True)
    about = {"format": FORMAT, "version": device.running.version, "folders": list(map(str, folders))}
    links = [str(folder) for folder in folders if not walking.is_folder(mount / folder)]
    (top / ABOUT).write_text(json.dumps({**about, "links": links}))
    durable.sync_filesystem(mount)  # so that little is left to write while all stands still
    with frozen():
        walking.snapshot(device.data.etc_changes(device.running.number), top / ETC)
        for path in subvolumes:
            _add(mount / path, top / path)
    etc = [path for name in ETC_PARTS if (top / (path := Path(ETC, name))).exists()]
    return Snapshot(top, [Path(ABOUT), *etc, *folders])
