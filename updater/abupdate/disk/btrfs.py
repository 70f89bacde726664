"""Btrfs operations."""

import fcntl
import os
import shutil
import stat
import struct
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from abupdate import log
from abupdate.errors import Code, Error
from abupdate.process import run

_SUBVOLUME_INODE = 256
_RECLAIM_TIMEOUT = 120
_GET_SUBVOL_INFO, _SUBVOL_INFO = 0x81F8943C, struct.Struct("344xQ152x")  # of all its fields, ctransid


class ReadOnly(Error):
    """After a failed write, Btrfs refuses any other until it is mounted anew."""

    code = Code.IO_ERROR


def is_subvolume(path: Path) -> bool:
    status = path.lstat()
    return stat.S_ISDIR(status.st_mode) and status.st_ino == _SUBVOLUME_INODE


def last_change(subvolume: Path) -> int:
    """The transaction that last changed one of its inodes. No program of Btrfs shows it."""
    fd = os.open(subvolume, os.O_RDONLY | os.O_DIRECTORY)
    try:
        return int(_SUBVOL_INFO.unpack(fcntl.ioctl(fd, _GET_SUBVOL_INFO, bytes(_SUBVOL_INFO.size)))[0])
    finally:
        os.close(fd)


def create(subvolume: Path) -> None:
    run("btrfs", "subvolume", "create", subvolume)


def snapshot(source: Path, target: Path) -> None:
    run("btrfs", "subvolume", "snapshot", source, target)


def set_read_only(subvolume: Path, value: bool) -> None:
    run("btrfs", "property", "set", "-t", "subvol", subvolume, "ro", str(value).lower())


def sync(mount: Path) -> None:
    run("btrfs", "filesystem", "sync", mount)


def remove(folder: Path) -> None:
    """Removes a folder or subvolume, with all the subvolumes in it."""
    _delete_subvolumes(folder)
    if folder.exists():
        shutil.rmtree(folder)


def _delete_subvolumes(folder: Path) -> None:
    subvolume = is_subvolume(folder)
    if subvolume:
        if not run("btrfs", "subvolume", "delete", folder, check=False).returncode:
            return
        # Another subvolume is nested in it, and a read-only parent would not let that go.
        set_read_only(folder, False)
    with os.scandir(folder) as children:
        folders = [Path(child) for child in children if child.is_dir(follow_symlinks=False)]
    for child in folders:
        _delete_subvolumes(child)
    if subvolume:
        run("btrfs", "subvolume", "delete", folder)


def scrub(mount: Path, *, repair: bool = False) -> subprocess.CompletedProcess[bytes]:
    """Reads every block, at idle priority. Only SIGINT has btrfs stop the kernel's scrub as it ends."""
    # btrfs would leave a status file in /var/lib for each filesystem that it has ever scrubbed.
    script = 'mount -t tmpfs tmpfs /var/lib && exec btrfs scrub start -B -R -c 3 "$@"'
    options = [] if repair else ["-r"]
    return run("unshare", "--mount", "sh", "-c", script, "sh", *options, mount, check=False, gently=True)


def has_unreclaimed(mount: Path) -> bool:
    return bool(run("btrfs", "subvolume", "list", "-d", mount).stdout.strip())


def reclaim(mount: Path) -> None:
    """Waits until the space of deleted subvolumes is free again."""
    sync(mount)
    # A deleted subvolume stays while some process has a file in it open. Then the space comes back later.
    with log.ignoring("waiting for deleted subvolumes", Error):
        run("btrfs", "subvolume", "sync", mount, timeout=_RECLAIM_TIMEOUT)
    sync(mount)


@contextmanager
def writable(mount: Path) -> Iterator[None]:
    """A system partition is mounted read-only except in here, so a power cut finds it at rest."""
    try:
        run("mount", "--no-mtab", "-o", "remount,rw", mount)
    except Error as error:
        raise ReadOnly(f"the system partition cannot be made writable: {error}") from None
    try:
        yield
    finally:
        # If something keeps it busy, it stays writable until the next boot, which does no harm.
        run("mount", "--no-mtab", "-o", "remount,ro", mount, check=False)
