"""How patches are stored: all numbers of one meaning lie together, in a stream compressed by itself."""

import lzma
import struct
from collections.abc import Sequence
from enum import IntEnum
from itertools import chain

import numpy as np

from abupdate.delta.patch import LITERAL, Copies, Numbers, Patch, Region, Table
from abupdate.delta.references import Kind

MAX_DECODED = 12 * 1024**2
MAX_PATCHES = 2048


class Stream(IntEnum):
    COUNTS = 0
    LENGTHS = 1
    SHIFTS = 2
    REGIONS = 3
    SPANS = 4
    KEYS = 5
    AMOUNTS = 6
    GAPS = 7
    # These two hold bytes, and the others numbers.
    CORRECTIONS = 8
    LITERALS = 9


_SIZES = struct.Struct(f"<{len(Stream)}I")
_TUNINGS = {
    Stream.CORRECTIONS: [{"lc": 0, "lp": 2, "pb": 2}],
    Stream.LITERALS: [{"lc": 2, "lp": 2, "pb": 2}, {"lc": 3, "pb": 0}],  # for code, and for text
}


def _to_bytes(numbers: Numbers) -> bytes:
    """LEB128, of the numbers taken as unsigned."""
    values = numbers.view(np.uint64)
    sizes = np.ones(len(values), np.int64)
    for bits in range(7, int(values.max(initial=0)).bit_length(), 7):
        sizes += values >> bits != 0
    ends = np.cumsum(sizes)
    digits = (np.arange(sizes.sum()) - (ends - sizes).repeat(sizes)).astype(np.uint64)
    result = (values.repeat(sizes) >> 7 * digits).astype(np.uint8) | 128
    result[ends - 1] &= 127
    return bytes(result)


def _to_numbers(data: bytes) -> Numbers:
    digits = np.frombuffer(b"\0" + data, np.uint8)
    # From each number's last byte backwards, for as long as any has more.
    places = (digits < 128).nonzero()[0][1:]
    values = digits[places].astype(np.int64)
    longer = (digits[places - 1] >= 128).nonzero()[0]
    for back in range(1, 10):
        values[longer] = values[longer] << 7 | digits[places[longer] - back] & 127
        longer = longer[digits[places[longer] - back - 1] >= 128]
    return values


class Writer:
    def __init__(self) -> None:
        self.streams = [bytearray() for _ in Stream]
        self.codec = 1  # the earliest that has all which was written

    @property
    def size(self) -> int:
        return sum(map(len, self.streams))

    def numbers(self, stream: Stream, numbers: Numbers | Sequence[int]) -> None:
        if len(numbers):
            self.streams[stream] += _to_bytes(np.asarray(numbers, np.int64))

    def steps(self, stream: Stream, numbers: Numbers) -> None:
        """Each number less the one before, with the sign in the lowest bit."""
        steps = np.diff(numbers, prepend=0)
        self.numbers(stream, steps << 1 ^ steps >> 63)

    def tables(self, tables: Sequence[Table]) -> None:
        self.numbers(Stream.COUNTS, [len(tables), *(len(table.keys) for table in tables)])
        for table in tables:
            self.numbers(Stream.KEYS, np.diff(table.keys.view(np.int64), prepend=0))
            self.steps(Stream.AMOUNTS, table.amounts[1:].view(np.int32).astype(np.int64))

    def patch(self, patch: Patch) -> None:
        copies, regions = patch.copies, patch.regions
        self.codec = max([self.codec, *(region.kind.codec for region in regions)])
        literal = copies.shifts == LITERAL
        self.numbers(Stream.COUNTS, [len(literal), len(regions), len(patch.wrong)])
        self.numbers(Stream.LENGTHS, np.diff(copies.bounds) << 1 | literal)
        self.steps(Stream.SHIFTS, copies.shifts[~literal])
        self.streams[Stream.LITERALS] += copies.literals
        self.numbers(
            Stream.REGIONS,
            [*chain(*((r.kind, r.stride, r.table, r.old_origin, r.new_origin) for r in regions))],
        )
        self.numbers(Stream.SPANS, [*chain(*((r.start, r.end - r.start) for r in regions))])
        self.tables(patch.tables)
        self.numbers(Stream.GAPS, np.diff(patch.wrong, prepend=0))
        self.streams[Stream.CORRECTIONS] += patch.corrections.tobytes()

    def extend(self, other: "Writer") -> None:
        self.codec = max(self.codec, other.codec)
        for stream, more in zip(self.streams, other.streams, strict=True):
            stream += more

    def encode(self) -> bytes:
        parts = []
        for stream, data in zip(Stream, self.streams, strict=True):
            options = {"id": lzma.FILTER_LZMA2, "dict_size": min(max(len(data), 4096), MAX_DECODED)}
            options |= {"preset": 6 | lzma.PRESET_EXTREME * (len(data) < 1 << 20)}
            tunings = _TUNINGS.get(stream, [{"lc": 1, "pb": 0}])[: 2 if len(data) < 1 << 21 else 1]
            tries = (lzma.compress(data, lzma.FORMAT_RAW, filters=[options | tuning]) for tuning in tunings)
            parts.append(min(tries, key=len) if data else b"")
        return _SIZES.pack(*map(len, parts)) + b"".join(parts)


class Reader:
    """Raises one of MALFORMED at nonsense."""

    def __init__(self, block: bytes | memoryview) -> None:
        self._streams: list[Numbers] = []
        at, room = _SIZES.size, MAX_DECODED
        for stream, size in zip(Stream, _SIZES.unpack_from(block), strict=True):
            options = {"id": lzma.FILTER_LZMA2, "dict_size": MAX_DECODED}
            decoder = lzma.LZMADecompressor(lzma.FORMAT_RAW, filters=[options])
            data = decoder.decompress(block[at : at + size], room)
            if size and not decoder.eof:
                raise ValueError(f"a stream is cut short, or a block holds more than {MAX_DECODED >> 20} MiB")
            self._streams.append(
                _to_numbers(data) if stream < Stream.CORRECTIONS else np.frombuffer(data, "u1")
            )
            at, room = at + size, room - len(data)
        self.size = at  # as stored

    def take(self, stream: Stream, count: int) -> Numbers:
        left = self._streams[stream]
        if not 0 <= count <= len(left):
            raise ValueError("a stream ends early")
        self._streams[stream] = left[count:]
        return left[:count]

    def has_more(self, stream: Stream) -> bool:
        return bool(len(self._streams[stream]))

    def steps(self, stream: Stream, count: int) -> Numbers:
        steps = self.take(stream, count)
        return (steps >> 1 ^ -(steps & 1)).cumsum()

    def counts(self, count: int) -> list[int]:
        return list(map(int, self.take(Stream.COUNTS, count)))

    def rows(self, stream: Stream, count: int, width: int) -> list[list[int]]:
        return self.take(stream, count * width).reshape(count, width).tolist()

    def tables(self) -> list[Table]:
        tables = []
        for size in self.counts(*self.counts(1)):
            keys = self.take(Stream.KEYS, size).cumsum().view(np.uint64)
            amounts = np.zeros(size + 1, np.uint32)
            amounts[1:] = self.steps(Stream.AMOUNTS, size)
            tables.append(Table(keys, amounts))
        return tables

    def patch(self) -> Patch:
        steps, count, wrong = self.counts(3)
        lengths = self.take(Stream.LENGTHS, steps)
        literal, lengths = lengths & 1 == 1, lengths >> 1
        if lengths.view(np.uint64).max() >> 32:
            raise ValueError("a copy is too long")
        shifts = np.full(steps, LITERAL)
        shifts[~literal] = self.steps(Stream.SHIFTS, steps - np.count_nonzero(literal))
        literals = self.take(Stream.LITERALS, int(lengths[literal].sum())).tobytes()
        rows = zip(self.rows(Stream.REGIONS, count, 5), self.rows(Stream.SPANS, count, 2), strict=True)
        return Patch(
            Copies(np.concatenate([[0], lengths.cumsum()]), shifts, literals),
            [Region(Kind(kind), start, start + size, *rest) for (kind, *rest), (start, size) in rows],
            self.tables(),
            self.take(Stream.GAPS, wrong).cumsum(),
            self.take(Stream.CORRECTIONS, 4 * wrong).view("<u4"),
        )


MALFORMED = (ValueError, LookupError, ArithmeticError, TypeError, struct.error, lzma.LZMAError)
