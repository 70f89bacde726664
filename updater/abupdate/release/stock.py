"""Content that is on this machine already, and so need not be fetched."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from abupdate.release.listing import Entry, digest


class Stock:
    def __init__(self) -> None:
        self._chunks: dict[bytes, tuple[bytes, Entry, int, int]] = {}

    def add(self, tree: Path, entries: Iterable[Entry]) -> None:
        root = bytes(tree)
        for entry in entries:
            for sha256, offset, size in entry.chunks():
                self._chunks.setdefault(sha256, (root, entry, offset, size))

    def chunk(self, sha256: bytes) -> bytes | None:
        """None if there is none, or if what the disk holds has changed or rotted."""
        if sha256 not in self._chunks:
            return None
        root, entry, offset, size = self._chunks[sha256]
        try:
            fd = open_regular(os.path.join(root, entry.path))
            try:
                data = os.pread(fd, size, offset)
            finally:
                os.close(fd)
        except OSError:
            return None
        return data if digest(data) == sha256 else None

    def lacking(self, files: Iterable[Entry]) -> Iterator[bytes]:
        return (sha256 for entry in files for sha256, _, _ in entry.chunks() if self.chunk(sha256) is None)

    def relative_of(self, entry: Entry) -> bytes | None:
        """A file that shares a chunk with `entry`, in the same place."""
        for sha256, offset, _ in entry.chunks():
            if (found := self._chunks.get(sha256)) and found[2] == offset:
                return os.path.join(found[0], found[1].path)
        return None


def open_regular(path: bytes) -> int:
    # Should something else have taken the file's place, this neither follows it nor waits for it.
    return os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
