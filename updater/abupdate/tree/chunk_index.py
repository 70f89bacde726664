"""Content that is on this machine already, and so need not be fetched."""

import os
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from pathlib import Path

from abupdate import log
from abupdate.tree.entries import Entries
from abupdate.tree.listing import CHUNK_SIZE, Chunk, Entry, digest
from abupdate.tree.number_map import NumberMap

_MOST_SEARCHES = 64  # an index costs more than so many

_Find = Callable[[bytes], int | None]  # for a chunk, the number of a file that has it


def _note(files: NumberMap, number: int, entry: Entry) -> None:
    for at in range(0, len(entry.hashes), 32):
        files.add(entry.hashes[at : at + 32], number)


def _finder(entries: Sequence[Entry]) -> _Find:
    """It searches for the first chunks, and makes an index only if it is asked for many."""
    searched: dict[bytes, int | None] = {}

    @cache
    def index() -> NumberMap:
        files = NumberMap()
        for number, entry in enumerate(entries):
            _note(files, number, entry)
        return files

    def find(sha256: bytes) -> int | None:
        if sha256 not in searched:
            if len(searched) >= _MOST_SEARCHES:
                return index().get(sha256)
            if isinstance(entries, Entries) and not entries.has_packed:
                searched[sha256] = entries.search(sha256)
            else:
                searched[sha256] = index().get(sha256)
        return searched[sha256]

    return find


class ChunkIndex:
    def __init__(self) -> None:
        self._trees: dict[bytes, tuple[Sequence[Entry], _Find]] = {}

    def add(self, tree: Path | bytes, entries: Sequence[Entry]) -> None:
        self._trees[bytes(tree)] = entries, _finder(entries)

    def growing(self, tree: Path | bytes, entries: Sequence[Entry]) -> Callable[[int, Entry], None]:
        """For a tree that is being written. Returns a function to call with each entry that it then has."""
        self._trees[bytes(tree)] = entries, (files := NumberMap()).get
        return partial(_note, files)

    def _holders(self, sha256: bytes) -> Iterator[tuple[bytes, Entry]]:
        for root, (entries, find) in self._trees.items():
            if (number := find(sha256)) is not None:
                yield os.path.join(root, entries[number].path), entries[number]

    def chunk(self, sha256: bytes) -> bytes | None:
        """None if there is none, or if what the disk holds has changed or rotted."""
        for path, entry in self._holders(sha256):
            [chunk] = entry.chunks(entry.hashes.find(sha256) // 32, 1)
            if (data := read_chunk(path, (sha256, *chunk[1:]))) is not None:
                return data
        return None

    def twin_of(self, entry: Entry) -> bytes | None:
        holders = self._holders(entry.hashes[:32]) if entry.hashes else ()
        return next((path for path, other in holders if other.sha256 == entry.sha256), None)

    def relative_of(self, entry: Entry) -> bytes | None:
        """A file that shares a chunk with `entry` in the same place."""
        for sha256, offset, _ in entry.chunks():
            for path, other in self._holders(sha256):
                if other.hashes.startswith(sha256, offset // CHUNK_SIZE * 32):
                    return path
        return None


def read_chunk(path: bytes, chunk: Chunk) -> bytes | None:
    """None unless the file has it."""
    sha256, offset, size = chunk
    try:
        fd = open_regular(path)
        try:
            data = os.pread(fd, size, offset)
        finally:
            os.close(fd)
    except OSError as error:
        log.ignored("reading a chunk that the device should have", error)
        return None
    return data if digest(data) == sha256 else None


def open_regular(path: bytes, flags: int = os.O_RDONLY) -> int:
    # Should something else have taken the file's place, this neither follows it nor waits for it.
    return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK)
