"""Making a folder identical to a manifest, while writing as little as possible."""

import errno
import os
import shutil
import stat
from array import array
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from abupdate import progress
from abupdate.tree import filling, listing, revision, scan
from abupdate.tree.chunk_index import ChunkIndex, open_regular
from abupdate.tree.listing import Chunk, Entry
from abupdate.tree.number_map import NumberMap


def write_tree(
    tree: Path,
    entries: Sequence[Entry],
    *,
    old: Sequence[Entry],
    chunk_index: ChunkIndex,
    fetch: Callable[[bytes], bytes],
    special: Mapping[bytes, Callable[[bytes], None]] | None = None,
    unsure: Collection[bytes] | None = None,
) -> None:
    """Turns `tree`, which nobody else may write to, into what the validated `entries` describe.

    `old` describes what `tree` holds. It is believed only about the content of files
    whose size and time it has right; everything else is looked up.
    `special` has, for some folders, a function that makes them anew, given their path.
    With `unsure`, `old` is believed in full outside those folders and the special ones.
    """
    changed = filling.changed_files(old, entries)
    total = sum(chunk[2] for files in changed for chunk in filling.chunks_to_write(*files))
    with progress.step("Writing", total) as advance:
        steps, is_stray = _steps(old, entries, None if unsure is None else {*unsure, *(special or ())})
        writer = _Writer(bytes(tree), is_stray, chunk_index, fetch, advance)
        note, folders = chunk_index.growing(tree, entries), array("I")
        for number, was, entry in steps:
            if special and entry.path in special:
                with suppress(FileNotFoundError):
                    _remove(os.path.join(bytes(tree), entry.path))
                special[entry.path](entry.path)
            if not writer.place(entry, was):
                note(number, entry)  # for its twins
            if entry.type == "dir":
                folders.append(number)
        # Folders come last: making a child changes their time, and their mode may forbid it.
        for entry in map(entries.__getitem__, reversed(folders)):
            set_attributes(os.path.join(bytes(tree), entry.path), entry)


def _steps(
    old: Sequence[Entry], new: Sequence[Entry], unsure: Collection[bytes] | None
) -> tuple[Iterable[tuple[int, Entry | None, Entry]], Callable[[bytes], bool]]:
    """The entries to place, as in `revision.Work`, and a test for the paths that have to go."""
    if unsure is not None and (work := revision.work(old, new, unsure=unsure)):
        placed, within = {entry.path for _, _, entry in work.steps}, tuple(path + b"/" for path in unsure)
        return work.steps, lambda path: path in work.gone or (path.startswith(within) and path not in placed)
    wanted = NumberMap()
    for entry in new:
        wanted.add(entry.path)
    return ((n, *pair) for n, pair in enumerate(listing.beside(old, new))), lambda path: path not in wanted


class _Writer:
    def __init__(
        self,
        root: bytes,
        is_stray: Callable[[bytes], bool],
        chunk_index: ChunkIndex,
        fetch: Callable[[bytes], bytes],
        advance: progress.Advance,
    ) -> None:
        self._root, self._stock, self._fetch, self._advance = root, chunk_index, fetch, advance
        self._is_stray, self._kept_inodes = is_stray, NumberMap()

    def place(self, entry: Entry, was: Entry | None) -> bool:
        """Returns whether what was there could stay."""
        full = self._root + b"/" + entry.path
        kept = None
        try:
            status = os.lstat(full)
        except FileNotFoundError:
            self._create(full, entry)
        else:
            if was and (was.type, was.size, was.mtime) != ("file", status.st_size, status.st_mtime_ns):
                was = None
            if self._can_keep(full, entry, was, status):
                kept = status
            elif not self._edit(full, entry, was, status):
                _remove(full)
                self._create(full, entry)
        if entry.type == "dir":
            prefix = b"" if entry.path == listing.ROOT else entry.path + b"/"
            with os.scandir(full) as children:
                for child in children:
                    if self._is_stray(prefix + child.name):
                        _remove(child.path)
        elif entry.type != "hardlink":
            set_attributes(full, entry, kept)
        return bool(kept)

    def _can_keep(self, full: bytes, entry: Entry, was: Entry | None, status: os.stat_result) -> bool:
        if entry.type == "hardlink":
            return os.path.samestat(status, os.lstat(os.path.join(self._root, entry.target)))
        if stat.S_IFMT(status.st_mode) != listing.FORMATS[entry.type]:
            return False
        if entry.type == "dir":
            # A snapshot has a stand-in for each nested subvolume, in which nothing can be made.
            return entry.path == listing.ROOT or status.st_ino != 2
        # Two entries must not end up as one inode, whatever shared it before.
        if status.st_nlink > 1 and not self._kept_inodes.add(b"%d %d" % (status.st_dev, status.st_ino)):
            return False
        if entry.type == "symlink":
            return os.readlink(full) == entry.target
        if entry.type == "file":
            return was is not None and was.sha256 == entry.sha256
        return status.st_rdev == os.makedev(*entry.device)

    def _create(self, full: bytes, entry: Entry) -> None:
        if entry.type == "dir":
            os.mkdir(full, 0o700)
        elif entry.type == "hardlink":
            os.link(os.path.join(self._root, entry.target), full, follow_symlinks=False)
        elif entry.type == "symlink":
            os.symlink(entry.target, full)
        elif entry.type == "file":
            self._write(full, entry)
        else:
            os.mknod(full, listing.FORMATS[entry.type] | 0o600, os.makedev(*entry.device))

    def _get(self, chunk: Chunk) -> bytes:
        data = self._stock.chunk(chunk[0]) or self._fetch(chunk[0])
        self._advance(len(data))
        return data

    def _edit(self, full: bytes, entry: Entry, was: Entry | None, status: os.stat_result) -> bool:
        """Changes a file in place, unless it shares its inode or can be cloned. Returns whether it did."""
        is_plain = entry.type == "file" and stat.S_ISREG(status.st_mode) and status.st_nlink == 1
        if is_plain and not self._stock.twin_of(entry):
            chunks = filling.chunks_to_write(was, entry)
            with _unless_unreadable(), _opened(open_regular(full, os.O_RDWR)) as fd:
                filling.fill(fd, entry.size, chunks, self._get, like=fd)
                return True
        return False

    def _write(self, full: bytes, entry: Entry) -> None:
        """Starts from a clone of a related file if it can, and otherwise from one large hole."""
        with _opened(os.open(full, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)) as fd:
            if relative := self._stock.twin_of(entry) or self._stock.relative_of(entry):
                with _unless_unreadable(), _opened(open_regular(relative)) as source:
                    if filling.clone(source, fd):
                        return filling.fill(fd, entry.size, entry.chunks(), self._get, like=source)
                os.ftruncate(fd, 0)
            return filling.fill(fd, entry.size, entry.chunks(), self._get, like=None)


@contextmanager
def _opened(fd: int) -> Iterator[int]:
    try:
        yield fd
    finally:
        os.close(fd)


@contextmanager
def _unless_unreadable() -> Iterator[None]:
    """An old file that has rotted or gone is no reason to fail: the new one is then written whole."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.EIO, errno.EACCES, errno.ENOENT, errno.ELOOP, errno.ENOTDIR):
            raise


def _remove(full: bytes) -> None:
    if stat.S_ISDIR(os.lstat(full).st_mode):
        shutil.rmtree(os.fsdecode(full))
    else:
        os.unlink(full)


def set_attributes(full: bytes, entry: Entry, status: os.stat_result | None = None) -> None:
    status = status or os.lstat(full)
    if (status.st_uid, status.st_gid) != (entry.uid, entry.gid):
        os.chown(full, entry.uid, entry.gid, follow_symlinks=False)
        status = os.lstat(full)  # that has cleared capabilities and set-ID bits
    mode = stat.S_IMODE(status.st_mode)
    if (xattrs := scan.read_xattrs(full)) != entry.xattrs:
        present, wanted = dict(xattrs), dict(entry.xattrs)
        # Where SELinux runs, a label cannot be removed.
        for name in present.keys() - wanted.keys() - {b"security.selinux"}:
            os.removexattr(full, name, follow_symlinks=False)
        # An ACL may take away the write permission that user attributes need, so those go first.
        for name, value in reversed(entry.xattrs):
            if present.get(name) != value:
                os.setxattr(full, name, value, follow_symlinks=False)
        mode = -1
    if mode != entry.mode and entry.type != "symlink":
        os.chmod(full, entry.mode)
    if status.st_mtime_ns != entry.mtime:
        os.utime(full, ns=(entry.mtime, entry.mtime), follow_symlinks=False)
