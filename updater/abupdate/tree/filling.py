"""Giving a file its content, sharing what it can with an older file."""

import fcntl
import os
from collections.abc import Callable, Iterable, Iterator, Sequence

from abupdate.tree import revision
from abupdate.tree.chunk_index import ChunkIndex
from abupdate.tree.listing import Chunk, Entry

_FICLONE = 0x40049409
# The largest compressed extent of Btrfs. Rewriting a part of one would keep all of it on disk.
_EXTENT = 128 * 1024
# Above this size, what a file keeps in place is left unread, like a file that has not changed.
_LARGE = 8 * 1024**2


def changed_files(old: Sequence[Entry], new: Sequence[Entry]) -> Iterator[tuple[Entry | None, Entry]]:
    """The files of `new` whose content `old` does not have at the same path, each after what it has there."""
    for was, entry in revision.beside(old, new):
        if entry.type == "file" and (not was or was.sha256 != entry.sha256):
            yield was if was and was.type == "file" else None, entry


def chunks_to_write(was: Entry | None, entry: Entry) -> Iterable[Chunk]:
    kept = set(was.chunks()) if was and entry.size > _LARGE else ()
    return (chunk for chunk in entry.chunks() if chunk not in kept)


def lacking(old: Sequence[Entry], new: Sequence[Entry], chunk_index: ChunkIndex) -> Iterator[bytes]:
    """The chunks that turning `old` into `new` takes, and that this machine does not have."""
    needed = (chunk[0] for files in changed_files(old, new) for chunk in chunks_to_write(*files))
    return (sha256 for sha256 in needed if chunk_index.chunk(sha256) is None)


def clone(source: int, fd: int) -> bool:
    try:
        fcntl.ioctl(fd, _FICLONE, source)
    except OSError:
        return False  # sharing extents is a saving, not a need: many filesystems cannot
    return True


def fill(
    fd: int, size: int, chunks: Iterable[Chunk], get: Callable[[Chunk], bytes], *, like: int | None
) -> None:
    """Writes where the chunks differ from `like`, which has what `fd` has. Without one, `fd` is empty."""
    if (length := os.fstat(fd).st_size) > size:
        os.ftruncate(fd, length := size)
    for chunk in chunks:
        data = get(chunk)
        for start in range(0, len(data), _EXTENT):
            part, offset = data[start : start + _EXTENT], chunk[1] + start
            present = b"" if like is None else os.pread(like, len(part), offset)
            if part != present.ljust(len(part), b"\0"):
                if offset > length:  # for each write beyond the end, Btrfs would wait for those before
                    os.ftruncate(fd, length := size)
                while part:
                    written = os.pwrite(fd, part, offset)
                    part, offset = part[written:], offset + written
                length = max(length, offset)
    if length < size:
        os.ftruncate(fd, size)
