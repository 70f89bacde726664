"""Choosing the deflate streams to unpack in two versions of a zip or gzip file."""

import re
import struct
import zlib
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

import zstandard

from abupdate.delta import archives, deflate
from abupdate.delta.archives import Opening
from abupdate.delta.deflate import LARGE_TABLES, RECIPE
from abupdate.delta.patch import Read
from abupdate.tree.parts import reader_of

# A device holds the old streams in memory, at about their stored size.
MAX_STORED, MAX_PLAIN, MAX_FILE = 64 * 1024**2, 1024**3, 512 * 1024**2

_ZIP, _GZIP = b"PK\3\4", b"\x1f\x8b\x08"
_LEVELS = (6, 9, 1, 5, 7, 8, 4, 3, 2)
_SMALLEST = 48


class Pair(NamedTuple):
    openings: list[Opening]  # of the old archive
    old: bytes
    new: bytes


class _Stream(NamedTuple):
    start: int
    stored: bytes
    size: int


def is_archive(start: bytes) -> bool:
    """By its first chunk. A zip file may follow a script that runs it."""
    return start.startswith((_ZIP, _GZIP)) or (start.startswith(b"#!") and b"\n" + _ZIP in start)


def _reader(data: bytes) -> Read:
    return lambda at, size: data[at : at + size]


def _after_head(data: bytes, at: int) -> int:
    if data.startswith(_ZIP, at):
        method, name, extra = struct.unpack_from("<8xH16xHH", data, at)
        if method != zlib.DEFLATED:
            raise ValueError("it is not deflated")
        return int(at + 30 + name + extra)
    flags, at = data[at + 3], at + 10
    if flags & 4:
        at += 2 + int.from_bytes(data[at : at + 2], "little")
    for text in (8, 16):
        at = data.index(0, at) + 1 if flags & text else at
    return at + (flags & 2)


def _streams(data: bytes) -> Iterator[_Stream]:
    """Also those of the archives that lie uncompressed in this one."""
    at, marks = 0, re.compile(re.escape(_ZIP) + b"|" + re.escape(_GZIP))
    while mark := marks.search(data, at):
        at = mark.end()
        with suppress(ValueError, IndexError, struct.error, zlib.error):
            stored, size = archives.measure(
                archives.window(_reader(data), start := _after_head(data, mark.start()))
            )
            at = start + stored
            if stored >= _SMALLEST:
                yield _Stream(start, data[start:at], size)


def _plain(stream: _Stream) -> deflate.Take:
    return reader_of(archives.plain(_reader(stream.stored))).read


def _is_exact(stream: _Stream, method: int, steps: bytes = b"") -> bool:
    at = 0
    for part in deflate.deflate(_plain(stream), stream.size, method, steps):
        if not stream.stored.startswith(part, at):
            return False
        at += len(part)
    return at == len(stream.stored)


def _method(stream: _Stream, last: int) -> tuple[int, int] | None:
    """With the size of its recipe. The streams of an archive are mostly made alike."""
    by_zlib = (last & ~RECIPE, *_LEVELS, *(level | LARGE_TABLES for level in _LEVELS))
    if method := next((method for method in dict.fromkeys(by_zlib) if _is_exact(stream, method)), None):
        return method, 0

    def recipe(method: int) -> Iterator[bytes]:
        return deflate.recipe(_reader(stream.stored), _plain(stream), method)

    with suppress(ValueError, IndexError):
        method = RECIPE | min(_LEVELS, key=lambda level: sum(map(len, islice(recipe(level), 1))))
        if len(steps := b"".join(recipe(method))) <= archives.MAX_RECIPE and _is_exact(stream, method, steps):
            return method, len(steps)
    return None


def _openings(streams: list[tuple[_Stream, int]]) -> list[Opening]:
    ends = [0, *(stream.start + len(stream.stored) for stream, _ in streams)]
    return [Opening(stream.start - end, method) for (stream, method), end in zip(streams, ends, strict=False)]


def _unpacked(data: bytes, openings: list[Opening]) -> bytes:
    parts = archives.unpack(_reader(data), len(data), openings)
    return b"".join(data[part.start : part.stop] if isinstance(part, range) else part for part in parts)


def _methods(streams: list[_Stream]) -> tuple[list[tuple[_Stream, int]], int]:
    """Those that can be made again, and the size of their recipes."""
    chosen, recipes, method = [], 0, _LEVELS[0]
    for stream in streams:
        if found := _method(stream, method):
            method, recipes = found[0], recipes + found[1]
            chosen.append((stream, method))
    return chosen, recipes


def _estimate(old: bytes, new: bytes) -> int:
    known = zstandard.ZstdCompressionDict(old, dict_type=zstandard.DICT_TYPE_RAWCONTENT)
    options = zstandard.ZstdCompressionParameters.from_level(12, window_log=27, hash_log=25)
    return len(zstandard.ZstdCompressor(dict_data=known, compression_params=options).compress(new))


def unpack(old: bytes, new: bytes) -> Pair | None:
    """None if that would gain nothing. Streams that both have stay as they are."""
    before, after = list(_streams(old)), list(_streams(new))
    same = {stream.stored for stream in before} & {stream.stored for stream in after}
    before, after = ([s for s in streams if s.stored not in same] for streams in (before, after))
    for streams in (before, after):
        if sum(len(s.stored) for s in streams) > MAX_STORED or sum(s.size for s in streams) > MAX_PLAIN:
            return None
    chosen, recipes = _methods(after if before else [])
    if not chosen:
        return None
    stored = sum(len(stream.stored) for stream, _ in chosen)
    # Long recipes are patched too. For that, the device has to work out the old ones.
    is_long = recipes > max(4096, stored // 8)
    olds = _methods(before)[0] if is_long else [(stream, chosen[0][1] & ~RECIPE) for stream in before]
    pair = Pair(openings := _openings(olds), _unpacked(old, openings), _unpacked(new, _openings(chosen)))
    return None if is_long and _estimate(pair.old, pair.new) >= _estimate(old, new) else pair
