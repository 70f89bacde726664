"""Exact copies of folders, which share all their data with the original. A folder's copy is a subvolume.

A subvolume takes one snapshot. A plain folder is cloned file by file. If it is too large for that, or
the partition too full, the subvolume around it is snapshotted and cut down. That takes less space, but
still some for each name at the folder's top.
"""

import errno
import fcntl
import os
import stat
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from abupdate import log
from abupdate.disk import btrfs, walking
from abupdate.disk.walking import get_flags, opened, set_flags
from abupdate.errors import Error
from abupdate.process import run
from abupdate.tree import scan
from abupdate.tree.writer import set_attributes

_NO_COPY_ON_WRITE = 0x00800000
_CLONE = 0x40049409
_MOST_CLONES = 50_000


def copy(source: Path, target: Path) -> None:
    with walking.unprotected(target):
        target.parent.mkdir(parents=True, exist_ok=True)
        if not walking.is_folder(source):
            run("cp", "-aT", "--reflink=auto", "--", source, target)
        elif btrfs.is_subvolume(source):
            _Copier(source, target).run()
        else:
            _copy_plain(source, target)


def _copy_plain(source: Path, target: Path) -> None:
    btrfs.create(target)
    try:
        with removed_on_failure(target):
            _Copier(source, target).run()
    except OSError as error:
        log.ignored(f"cloning {source}", error)
        with removed_on_failure(target):
            empty_into_parent(lift(target, _snapshot_around(source, target)))
            with opened(target) as fd:
                set_flags(fd, 0)  # until the copier is done
            _Copier(source, target, has_files=True).run()


def copy_within(source: Path, snapshot: Path) -> Path:
    """For when `copy` finds no room. Returns the copy, which is a plain folder somewhere in `snapshot`."""
    _Copier(source, copied := _snapshot_around(source, snapshot), has_files=True).run()
    return copied


@contextmanager
def removed_on_failure(target: Path) -> Iterator[None]:
    try:
        yield
    except (Error, OSError):
        walking.remove(target)
        btrfs.reclaim(target.parent)
        raise


def _snapshot_around(source: Path, snapshot: Path) -> Path:
    """Of the subvolume that holds `source`, without all else. Returns where `source` is in it."""
    holder = next(filter(btrfs.is_subvolume, source.parents))
    walking.snapshot(holder, place := snapshot)
    for name in source.relative_to(holder).parts:
        with opened(place) as fd:
            set_flags(fd, 0)
        for other in set(os.listdir(place)) - {name}:
            walking.remove(place / other)
        place /= name
    return place


def lift(snapshot: Path, folder: Path) -> Path:
    """Moves the one folder that is left in a snapshot to its top, under a name that none of its files has."""
    way = snapshot / folder.relative_to(snapshot).parts[0]
    walking.rename(folder, lifted := snapshot / uuid.uuid4().hex)
    walking.remove(way)
    return lifted


def empty_into_parent(folder: Path) -> None:
    """The parent takes the folder's place, with its owner and mode. It can be repeated after a power cut."""
    for name in os.listdir(folder):
        if not walking.is_stand_in(folder / name):
            walking.rename(folder / name, folder.parent / name)
    with opened(folder.parent) as fd:
        set_flags(fd, 0)
    _copy_folder_attributes(folder, folder.parent)
    walking.remove(folder)


class _Copier:
    def __init__(self, source: Path, target: Path, *, has_files: bool = False) -> None:
        """With `has_files`, the target lacks only the nested subvolumes."""
        self._source, self._target = source, target
        self._snapshots = int(has_files)  # around the place that is being walked
        self._clones = 0
        self._links = target / uuid.uuid4().hex  # a short path to each file that has several names
        self._flags: dict[str, int] = {}  # of those files

    def run(self) -> None:
        walking.traverse([self._source, self._target], self._enter, self._leave)

    def _enter(self, old: Path, new: Path) -> bool:
        if btrfs.is_subvolume(old):
            with walking.unprotected(new):
                if os.path.lexists(new):
                    new.rmdir()
                walking.snapshot(old, new)
            self._snapshots += 1
            if walking.has_nested(old):
                return True
            self._leave(old, new)
            return False
        if self._snapshots or old == self._source:
            return walking.is_folder(old) and not walking.is_stand_in(old)
        self._clones += 1
        if self._clones > _MOST_CLONES:
            raise OSError(errno.E2BIG, "it has too many files")
        if not walking.is_folder(old):
            self._clone(old, new)
            return False
        new.mkdir()
        return not walking.is_stand_in(old)

    def _leave(self, old: Path, new: Path) -> None:
        if btrfs.is_subvolume(old):
            self._snapshots -= 1
            walking.copy_read_only(old, new)
        elif old == self._source or not self._snapshots:
            if old == self._source:
                self._drop_links()
            _copy_folder_attributes(old, new)

    def _clone(self, old: Path, new: Path) -> None:
        status = old.lstat()
        if (name := str(status.st_ino)) in self._flags:
            os.link(self._links / name, new, follow_symlinks=False)
            return
        flags = 0
        if stat.S_ISREG(status.st_mode):
            with opened(old) as source, new.open("xb") as target:
                # Btrfs clones only between files that agree in this, and sets it only while one is empty.
                set_flags(target.fileno(), (flags := get_flags(source)) & _NO_COPY_ON_WRITE)
                fcntl.ioctl(target, _CLONE, source)
        elif stat.S_ISLNK(status.st_mode):
            new.symlink_to(os.readlink(old))
        else:
            os.mknod(new, status.st_mode, status.st_rdev)
        _copy_attributes(old, new)
        if status.st_nlink > 1:
            self._links.mkdir(exist_ok=True)
            os.link(new, self._links / name, follow_symlinks=False)
            self._flags[name] = flags  # an immutable file would take no further name
        elif flags:
            with opened(new) as fd:
                set_flags(fd, flags)

    def _drop_links(self) -> None:
        for name, flags in self._flags.items():
            if flags:
                with opened(self._links / name) as fd:
                    (self._links / name).unlink()
                    set_flags(fd, flags)
        walking.remove(self._links)


def _copy_attributes(source: Path, target: Path) -> None:
    set_attributes(bytes(target), scan.describe(bytes(source), b"", source.lstat()))


def _copy_folder_attributes(source: Path, target: Path) -> None:
    _copy_attributes(source, target)
    with opened(source) as old, opened(target) as new:
        set_flags(new, get_flags(old))
