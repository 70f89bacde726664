"""Exact copies of folders, which share all their data with the original."""

import fcntl
import os
import uuid
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from abupdate.device.storage import btrfs
from abupdate.process import run
from abupdate.tree import scan
from abupdate.tree.writer import set_attributes

_GET_FLAGS, _SET_FLAGS = 0x80086601, 0x40086602
_STAND_IN_INODE = 2


def is_folder(path: Path) -> bool:
    return not path.is_symlink() and path.is_dir()


def remove(path: Path) -> None:
    btrfs.remove(path) if is_folder(path) else path.unlink(missing_ok=True)


def copy(source: Path, target: Path) -> None:
    """A folder's copy is a subvolume. Unlike cp, this keeps nested subvolumes and chattr's flags."""
    target.parent.mkdir(parents=True, exist_ok=True)
    if not is_folder(source):
        run("cp", "-aT", "--reflink=auto", "--", source, target)
        return
    holder = next(filter(btrfs.is_subvolume, (source, *source.parents)))
    btrfs.snapshot(holder, target)
    if holder != source:
        _keep_only(target, source.relative_to(holder))
    for nested in _subvolumes_in(source):
        with suppress(FileNotFoundError):
            (target / nested.relative_to(source)).rmdir()
        copy(nested, target / nested.relative_to(source))
    _copy_attributes(source, target)


def _keep_only(snapshot: Path, folder: Path) -> None:
    kept = (snapshot / folder).rename(snapshot / uuid.uuid4().hex)
    run("find", snapshot, "-mindepth", "1", "!", "-path", f"*/{kept.name}*", "-delete")
    for child in list(kept.iterdir()):
        # What a snapshot has in place of a nested subvolume cannot be renamed.
        if child.lstat().st_ino == _STAND_IN_INODE:
            child.rmdir()
        else:
            child.rename(snapshot / child.name)
    kept.rmdir()


def _copy_attributes(source: Path, target: Path) -> None:
    set_attributes(bytes(target), scan.describe(bytes(source), b"", source.lstat()))
    old, new = (os.open(path, os.O_RDONLY) for path in (source, target))
    try:
        fcntl.ioctl(new, _SET_FLAGS, fcntl.ioctl(old, _GET_FLAGS, bytes(8)))
    finally:
        os.close(old)
        os.close(new)


def _subvolumes_in(folder: Path) -> Iterator[Path]:
    pending = [folder]
    while pending:
        with os.scandir(pending.pop()) as children:
            folders = [Path(child) for child in children if child.is_dir(follow_symlinks=False)]
        for child in folders:
            if btrfs.is_subvolume(child):
                yield child
            else:
                pending.append(child)
