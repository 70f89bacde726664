"""Content that is on this machine already, and so need not be fetched."""

import os
from collections.abc import Iterable
from pathlib import Path

from abupdate import log
from abupdate.tree.listing import CHUNK_SIZE, Chunk, Entry, digest


class ChunkIndex:
    def __init__(self) -> None:
        self._trees: dict[bytes, dict[bytes, Entry]] = {}  # in each, a file that has the chunk

    def add(self, tree: Path | bytes, entries: Iterable[Entry]) -> None:
        files = self._trees.setdefault(bytes(tree), {})
        for entry in entries:
            for at in range(0, len(entry.hashes), 32):
                files.setdefault(entry.hashes[at : at + 32], entry)

    def chunk(self, sha256: bytes) -> bytes | None:
        """None if there is none, or if what the disk holds has changed or rotted."""
        for root, files in self._trees.items():
            if entry := files.get(sha256):
                [chunk] = entry.chunks(entry.hashes.find(sha256) // 32, 1)
                if (data := read_chunk(os.path.join(root, entry.path), (sha256, *chunk[1:]))) is not None:
                    return data
        return None

    def twin_of(self, entry: Entry) -> bytes | None:
        for root, files in self._trees.items():
            if (other := files.get(entry.hashes[:32])) and other.sha256 == entry.sha256:
                return os.path.join(root, other.path)
        return None

    def relative_of(self, entry: Entry) -> bytes | None:
        """A file that shares a chunk with `entry` in the same place."""
        for root, files in self._trees.items():
            for sha256, offset, _ in entry.chunks():
                if (other := files.get(sha256)) and other.hashes.startswith(
                    sha256, offset // CHUNK_SIZE * 32
                ):
                    return os.path.join(root, other.path)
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
