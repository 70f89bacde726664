"""Making a folder identical to a manifest, while writing as little as possible."""

import errno
import fcntl
import os
import shutil
import stat
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from abupdate import progress
from abupdate.release import listing, scan
from abupdate.release.listing import Entry
from abupdate.release.stock import Stock, open_regular

_FICLONE = 0x40049409
# The largest compressed extent of Btrfs. Rewriting a part of one would keep all of it on disk.
_EXTENT = 128 * 1024


def changed_files(old: Iterable[Entry], new: Iterable[Entry]) -> list[Entry]:
    """The files of `new` whose content `old` does not have at the same path."""
    known = {entry.path: entry.sha256 for entry in old if entry.type == "file"}
    return [entry for entry in new if entry.type == "file" and known.get(entry.path) != entry.sha256]


def write_tree(
    tree: Path,
    entries: list[Entry],
    *,
    old: list[Entry],
    stock: Stock,
    fetch: Callable[[bytes], bytes],
    special: Mapping[bytes, Callable[[bytes], None]] | None = None,
) -> None:
    """Turns `tree`, which nobody else may write to, into what the validated `entries` describe.

    `old` describes what `tree` holds. It is believed only about the content of files
    whose size and time it has right; everything else is looked up.
    `special` has, for some folders, a function that makes them anew, given their path.
    """
    with progress.step("Writing", sum(entry.size for entry in changed_files(old, entries))) as advance:
        writer = _Writer(bytes(tree), entries, old, stock, fetch, advance)
        for entry in entries:
            if special and entry.path in special:
                with suppress(FileNotFoundError):
                    _remove(os.path.join(bytes(tree), entry.path))
                special[entry.path](entry.path)
            writer.place(entry)
        # Folders come last: making a child changes their time, and their mode may forbid it.
        for entry in reversed(entries):
            if entry.type == "dir":
                set_attributes(os.path.join(bytes(tree), entry.path), entry)


class _Writer:
    def __init__(
        self,
        root: bytes,
        entries: list[Entry],
        old: list[Entry],
        stock: Stock,
        fetch: Callable[[bytes], bytes],
        advance: progress.Advance,
    ) -> None:
        self._root, self._stock, self._fetch, self._advance = root, stock, fetch, advance
        self._old = {entry.path: entry for entry in old}
        self._wanted = {entry.path for entry in entries}
        self._kept_inodes: set[tuple[int, int]] = set()

    def place(self, entry: Entry) -> None:
        full = os.path.join(self._root, entry.path)
        try:
            status = os.lstat(full)
        except FileNotFoundError:
            self._create(full, entry)
        else:
            if not self._can_keep(full, entry, status):
                _remove(full)
                self._create(full, entry)
        if entry.type == "dir":
            prefix = b"" if entry.path == listing.ROOT else entry.path + b"/"
            for name in os.listdir(full):
                if prefix + name not in self._wanted:
                    _remove(os.path.join(full, name))
        elif entry.type != "hardlink":
            set_attributes(full, entry)

    def _can_keep(self, full: bytes, entry: Entry, status: os.stat_result) -> bool:
        if entry.type == "hardlink":
            return os.path.samestat(status, os.lstat(os.path.join(self._root, entry.target)))
        if stat.S_IFMT(status.st_mode) != listing.FORMATS[entry.type]:
            return False
        if entry.type == "dir":
            # A snapshot has a stand-in for each nested subvolume, in which nothing can be made.
            return entry.path == listing.ROOT or status.st_ino != 2
        if status.st_nlink > 1:
            # Two entries must not end up as one inode, whatever shared it before.
            if (status.st_dev, status.st_ino) in self._kept_inodes:
                return False
            self._kept_inodes.add((status.st_dev, status.st_ino))
        if entry.type == "symlink":
            return os.readlink(full) == entry.target
        if entry.type == "file":
            old = self._old.get(entry.path)
            found = (entry.sha256, status.st_size, status.st_mtime_ns)
            return old is not None and (old.sha256, old.size, old.mtime) == found
        return status.st_rdev == os.makedev(*entry.device)

    def _create(self, full: bytes, entry: Entry) -> None:
        if entry.type == "dir":
            os.mkdir(full, 0o700)
        elif entry.type == "hardlink":
            os.link(os.path.join(self._root, entry.target), full, follow_symlinks=False)
        elif entry.type == "symlink":
            os.symlink(entry.target, full)
        elif entry.type == "file":
            with open(os.open(full, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600), "r+b", buffering=0) as file:
                self._fill(file.fileno(), entry)
        else:
            os.mknod(full, listing.FORMATS[entry.type] | 0o600, os.makedev(*entry.device))

    def _fill(self, fd: int, entry: Entry) -> None:
        """Starts from a clone of a related file, or from one large hole, and writes where that differs."""
        if relative := self._stock.relative_of(entry):
            _clone(relative, fd)
        os.ftruncate(fd, entry.size)
        for sha256, offset, size in entry.chunks():
            data = self._stock.chunk(sha256) or self._fetch(sha256)
            for start in range(0, size, _EXTENT):
                part = data[start : start + _EXTENT]
                present = _read(fd, len(part), offset + start) if relative else bytes(len(part))
                if present != part:
                    _write(fd, part, offset + start)
            self._advance(size)


def _clone(path: bytes, fd: int) -> None:
    # Sharing extents is a saving, not a need: many filesystems cannot.
    with suppress(OSError):
        source = open_regular(path)
        try:
            fcntl.ioctl(fd, _FICLONE, source)
        finally:
            os.close(source)


def _read(fd: int, size: int, offset: int) -> bytes | None:
    try:
        return os.pread(fd, size, offset)
    except OSError as error:
        if error.errno != errno.EIO:
            raise
        return None  # a rotten extent of the clone, which the caller overwrites


def _write(fd: int, data: bytes, offset: int) -> None:
    while data:
        written = os.pwrite(fd, data, offset)
        data, offset = data[written:], offset + written


def _remove(full: bytes) -> None:
    if stat.S_ISDIR(os.lstat(full).st_mode):
        shutil.rmtree(os.fsdecode(full))
    else:
        os.unlink(full)


def set_attributes(full: bytes, entry: Entry) -> None:
    found = scan.describe(full, entry.path, os.lstat(full))
    if (found.uid, found.gid) != (entry.uid, entry.gid):
        os.chown(full, entry.uid, entry.gid, follow_symlinks=False)
        # That has cleared capabilities and set-ID bits.
        found = scan.describe(full, entry.path, os.lstat(full))
    if found.xattrs != entry.xattrs:
        present, wanted = dict(found.xattrs), dict(entry.xattrs)
        # Where SELinux runs, a label cannot be removed.
        for name in present.keys() - wanted.keys() - {b"security.selinux"}:
            os.removexattr(full, name, follow_symlinks=False)
        # An ACL may take away the write permission that user attributes need, so those go first.
        for name, value in reversed(entry.xattrs):
            if present.get(name) != value:
                os.setxattr(full, name, value, follow_symlinks=False)
        found = replace(found, mode=-1)
    if found.mode != entry.mode and entry.type != "symlink":
        os.chmod(full, entry.mode)
    if found.mtime != entry.mtime:
        os.utime(full, ns=(entry.mtime, entry.mtime), follow_symlinks=False)
