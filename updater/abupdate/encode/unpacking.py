"""Choosing the deflate streams to unpack in two versions of a zip or gzip file.

A small archive may expand to a gigabyte, so both forms lie in files, and are only ever read in parts.
"""

import hashlib
import os
import re
import struct
import zlib
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import BinaryIO, NamedTuple

import zstandard

from abupdate.delta import archives, deflate
from abupdate.delta.archives import Opening
from abupdate.delta.deflate import LARGE_TABLES, RECIPE
from abupdate.delta.patch import Read
from abupdate.tree.parts import reader_of

# A device holds the old streams in memory, at about their stored size.
MAX_STORED, MAX_PLAIN, MAX_FILE = 64 * 1024**2, 1024**3, 512 * 1024**2
MAX_STREAMS = 200_000  # each takes some hundred bytes of memory here

_ZIP, _GZIP = b"PK\3\4", b"\x1f\x8b\x08"
_MARKS = re.compile(re.escape(_ZIP) + b"|" + re.escape(_GZIP))
_ZIP_END = re.compile(rb"PK\x05\x06(?=.{16}(..))", re.DOTALL)  # with the size of the comment that follows
_LEVELS = (6, 9, 1, 5, 7, 8, 4, 3, 2)
_SMALLEST = 48
_PART, _LONGEST_NAME, _STRETCH = 1024**2, 4096, 8 * 1024**2


class _Stream(NamedTuple):
    archive: Read
    start: int
    stored: int
    size: int
    sha256: bytes  # of the stored bytes

    @property
    def read(self) -> Read:
        return archives.window(self.archive, self.start, self.stored)


def is_archive(start: bytes, end: bytes = b"") -> bool:
    """By its first chunk and its last 65 KiB. A zip file may follow a script or a program that runs it."""
    if start.startswith((_ZIP, _GZIP)) or (start.startswith(b"#!") and _ZIP in start):
        return True
    # The offsets in a zip's last record may count the launcher or not, so only the record's size is checked.
    records = _ZIP_END.finditer(end)
    return any(found.end(1) + int.from_bytes(found[1], "little") == len(end) for found in records)


def _reader(file: BinaryIO) -> Read:
    return lambda at, size: os.pread(file.fileno(), size, at)


def _size(file: BinaryIO) -> int:
    return os.fstat(file.fileno()).st_size


def _parts(read: Read, start: int, end: int) -> Iterator[bytes]:
    return (read(at, min(_PART, end - at)) for at in range(start, end, _PART))


def _after_head(read: Read, at: int) -> int:
    if (head := read(at, 30)).startswith(_ZIP):
        method, name, extra = struct.unpack("<8xH16xHH", head)
        if method != zlib.DEFLATED:
            raise ValueError("it is not deflated")
        return int(at + 30 + name + extra)
    flags, at = head[3], at + 10
    if flags & 4:
        at += 2 + int.from_bytes(read(at, 2), "little")
    for text in (8, 16):
        at += read(at, _LONGEST_NAME).index(0) + 1 if flags & text else 0
    return at + (flags & 2)


def _marks(read: Read) -> Iterator[int]:
    """The places that may start a member."""
    at = 0
    while data := read(at, _PART + len(_ZIP) - 1):
        yield from (at + mark.start() for mark in _MARKS.finditer(data) if mark.start() < _PART)
        at += _PART


def _streams(read: Read) -> Iterator[_Stream]:
    """Also those of the archives that lie uncompressed in this one."""
    end = 0
    for mark in _marks(read):
        if mark < end:
            continue
        with suppress(ValueError, IndexError, struct.error, zlib.error):
            stored, size = archives.measure(archives.window(read, start := _after_head(read, mark)))
            end = start + stored
            if stored >= _SMALLEST:
                hasher = hashlib.sha256()
                for part in _parts(read, start, end):
                    hasher.update(part)
                yield _Stream(read, start, stored, size, hasher.digest())


def _plain(stream: _Stream) -> deflate.Take:
    return reader_of(archives.plain(stream.read)).read


def _is_exact(stream: _Stream, method: int, steps: bytes = b"") -> bool:
    at = 0
    for part in deflate.deflate(_plain(stream), stream.size, method, steps):
        if stream.read(at, len(part)) != part:
            return False
        at += len(part)
    return at == stream.stored


def _method(stream: _Stream, last: int) -> tuple[int, int] | None:
    """With the size of its recipe. The streams of an archive are mostly made alike."""
    by_zlib = (last & ~RECIPE, *_LEVELS, *(level | LARGE_TABLES for level in _LEVELS))
    if method := next((method for method in dict.fromkeys(by_zlib) if _is_exact(stream, method)), None):
        return method, 0

    def recipe(method: int) -> Iterator[bytes]:
        return deflate.recipe(stream.read, _plain(stream), method)

    with suppress(ValueError, IndexError):
        method = RECIPE | min(_LEVELS, key=lambda level: sum(map(len, islice(recipe(level), 1))))
        steps = reader_of(recipe(method)).read(archives.MAX_RECIPE + 1)
        if len(steps) <= archives.MAX_RECIPE and _is_exact(stream, method, steps):
            return method, len(steps)
    return None


def _openings(streams: list[tuple[_Stream, int]]) -> list[Opening]:
    ends = [0, *(stream.start + stream.stored for stream, _ in streams)]
    return [Opening(stream.start - end, method) for (stream, method), end in zip(streams, ends, strict=False)]


def _write_unpacked(archive: BinaryIO, openings: list[Opening], path: Path) -> None:
    read = _reader(archive)
    with path.open("wb") as file:
        for part in archives.unpack(read, _size(archive), openings):
            file.writelines(_parts(read, part.start, part.stop) if isinstance(part, range) else [part])


def _methods(streams: list[_Stream]) -> tuple[list[tuple[_Stream, int]], int]:
    """Those that can be made again, and the size of their recipes."""
    chosen, recipes, method = [], 0, _LEVELS[0]
    for stream in streams:
        if found := _method(stream, method):
            method, recipes = found[0], recipes + found[1]
            chosen.append((stream, method))
    return chosen, recipes


def _estimate(old: BinaryIO, new: BinaryIO) -> int:
    """Of a patch's size. As in patching, each stretch sees the old file around its own place."""
    options = zstandard.ZstdCompressionParameters.from_level(12, window_log=25, hash_log=23)
    total = 0
    for at in range(0, _size(new), _STRETCH):
        around = _reader(old)(max(0, at * _size(old) // _size(new) - _STRETCH), 3 * _STRETCH)
        known = zstandard.ZstdCompressionDict(around, dict_type=zstandard.DICT_TYPE_RAWCONTENT)
        compressor = zstandard.ZstdCompressor(dict_data=known, compression_params=options)
        total += len(compressor.compress(_reader(new)(at, _STRETCH)))
    return total


def unpack(old: BinaryIO, new: BinaryIO, old_path: Path, new_path: Path) -> list[Opening] | None:
    """Writes the unpacked forms to these paths, and returns the old archive's openings.

    None, and no files, if that would gain nothing. Streams that both have stay as they are.
    """
    before, after = (list(islice(_streams(_reader(file)), MAX_STREAMS + 1)) for file in (old, new))
    if max(len(before), len(after)) > MAX_STREAMS:
        return None
    same = {stream.sha256 for stream in before} & {stream.sha256 for stream in after}
    before, after = ([s for s in streams if s.sha256 not in same] for streams in (before, after))
    for streams in (before, after):
        if sum(s.stored for s in streams) > MAX_STORED or sum(s.size for s in streams) > MAX_PLAIN:
            return None
    chosen, recipes = _methods(after if before else [])
    if not chosen:
        return None
    stored = sum(stream.stored for stream, _ in chosen)
    # Long recipes are patched too. For that, the device has to work out the old ones.
    is_long = recipes > max(4096, stored // 8)
    olds = _methods(before)[0] if is_long else [(stream, chosen[0][1] & ~RECIPE) for stream in before]
    _write_unpacked(old, openings := _openings(olds), old_path)
    _write_unpacked(new, _openings(chosen), new_path)
    with old_path.open("rb") as plain_old, new_path.open("rb") as plain_new:
        if not is_long or _estimate(plain_old, plain_new) < _estimate(old, new):
            return openings
    old_path.unlink()
    new_path.unlink()
    return None
