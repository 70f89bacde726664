"""Archives, unpacked for patching: some of their deflate streams are replaced by their plain content.

An unpacked archive is a run of records. Each has a head, a recipe if its method needs one, and content.
"""

import struct
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import NamedTuple

import zstandard

from abupdate.delta import deflate
from abupdate.delta.patch import Read
from abupdate.tree.listing import CHUNK_SIZE
from abupdate.tree.parts import reader_of

AS_IT_IS = 0  # the method of the bytes between streams
MAX_RECIPE = 16 * 1024**2

_HEAD = struct.Struct("<BII")  # the method, the size of the recipe, and that of the content
_ALIGNED = 64 * 1024  # content from this size on starts at a multiple of 8, since patches work on words


class Opening(NamedTuple):
    """A stream to unpack."""

    gap: int  # from the end of the one before
    method: int


def _padding(at: int, size: int) -> int:
    return -at % 8 if size >= _ALIGNED else 0


def window(read: Read, start: int, size: int = 1 << 62) -> Read:
    return lambda at, wanted: read(start + at, max(0, min(wanted, size - at)))


def plain(read: Read) -> Iterator[bytes]:
    return (part for part, _ in deflate.inflate(read))


def measure(read: Read) -> tuple[int, int]:
    """The sizes of a stream: stored, and plain."""
    stored = size = 0
    for part, used in deflate.inflate(read):
        stored, size = used, size + len(part)
    return stored, size


def unpack(read: Read, size: int, openings: Iterable[Opening]) -> Iterator[bytes | range]:
    """In parts. A range stands for those bytes of the archive."""
    at = made = 0

    def record(method: int, steps: bytes, length: int) -> bytes:
        nonlocal made
        start = _HEAD.pack(method, len(steps), length) + steps
        start += bytes(_padding(made + len(start), length))
        made += len(start) + length
        return start

    for gap, method in openings:
        yield record(AS_IT_IS, b"", gap)
        yield range(at, at + gap)
        stored, length = measure(window(read, at + gap))
        stream, steps = window(read, at + gap, stored), b""
        if method & deflate.RECIPE:
            steps = b"".join(deflate.recipe(stream, reader_of(plain(stream)).read, method))
        yield record(method, steps, length)
        yield from plain(stream)
        at += gap + stored
    yield record(AS_IT_IS, b"", size - at)
    yield range(at, size)


def pack(parts: Iterator[bytes]) -> Iterator[bytes]:
    """The archive in parts, from those of the unpacked one."""
    source, at = reader_of(parts), 0
    while head := source.read(_HEAD.size):
        method, length, size = _HEAD.unpack(head)
        if length > MAX_RECIPE:
            raise ValueError("a recipe is too large")
        steps = source.read(length)
        at += _HEAD.size + length
        at += len(source.read(_padding(at, size))) + size
        if method == AS_IT_IS:
            yield from (source.read(min(CHUNK_SIZE, size - done)) for done in range(0, size, CHUNK_SIZE))
        else:
            yield from deflate.deflate(source.read, size, method, steps)


class Unpacked:
    """Can be read anywhere. What was inflated stays in memory, compressed, so that the card is not worn."""

    def __init__(self, read: Read, size: int, openings: Iterable[Opening]) -> None:
        self._read, self._starts = read, [0]
        self._parts: list[bytes | range] = []
        compress = zstandard.ZstdCompressor(level=1).compress
        for part in filter(len, unpack(read, size, openings)):
            self._starts.append(self._starts[-1] + len(part))
            # The copy is of the right size, where zstandard keeps room for the worst case.
            self._parts.append(part if isinstance(part, range) else bytes(memoryview(compress(part))))
        self._inflated = lru_cache(maxsize=32)(zstandard.ZstdDecompressor().decompress)

    def read(self, offset: int, size: int) -> bytes:
        parts, end = [], min(offset + size, self._starts[-1])
        while 0 <= offset < end:
            number = bisect_right(self._starts, offset) - 1
            part, start = self._parts[number], offset - self._starts[number]
            length = min(end, self._starts[number + 1]) - offset
            if isinstance(part, range):
                parts.append(self._read(part.start + start, length))
            else:
                parts.append(self._inflated(part)[start : start + length])
            offset += length
        return b"".join(parts)
