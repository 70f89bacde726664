"""A patch: how to make a stretch of a new file from one old file, a chunk at a time.

First copies and literal bytes give a guess. Then tables correct the references in it.
Last, the words that are still wrong are corrected one by one.
"""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from abupdate.delta import references
from abupdate.delta.references import Keys, Kind, References, Words
from abupdate.tree.listing import CHUNK_SIZE

Numbers = NDArray[np.int64]
Read = Callable[[int, int], bytes]  # the old file's bytes, by offset and size

LITERAL = 2**62  # in place of a shift


class Table(NamedTuple):
    """From each key up to the next, things have moved by one amount. Below the first, by none."""

    keys: NDArray[np.uint64]
    amounts: Words  # one more than the keys: the first is 0

    def look_up(self, keys: Keys) -> Words:
        return self.amounts[self.keys.searchsorted(keys, "right")]


class Region(NamedTuple):
    """Words of one kind, at every `stride` bytes from `start` on."""

    kind: Kind
    start: int
    end: int
    stride: int = 4
    table: int = 0  # the delta's shared tables come first, then the patch's own
    # Where address 0 lies in the two files.
    old_origin: int = 0
    new_origin: int = 0


@dataclass(frozen=True)
class Copies:
    """From each bound to the next, the new file's offset plus a shift is an offset in the old file."""

    bounds: Numbers
    shifts: Numbers
    literals: bytes

    @cached_property
    def _steps(self) -> tuple[list[int], list[int], list[int]]:
        used = np.cumsum(np.diff(self.bounds) * (self.shifts == LITERAL))
        return self.bounds.tolist(), self.shifts.tolist(), used.tolist()  # type: ignore[return-value]

    def guess(self, read: Read, start: int, end: int) -> bytes:
        bounds, shifts, used = self._steps
        parts = []
        step = bisect_right(bounds, start) - 1
        while start < end:
            stop = min(end, bounds[step + 1])
            if shifts[step] == LITERAL:
                at = used[step] - (bounds[step + 1] - start)
                parts.append(self.literals[at : at + stop - start])
            else:
                parts.append(read(start + shifts[step], stop - start).ljust(stop - start, b"\0"))
            start, step = stop, step + 1
        return b"".join(parts)

    def shifts_at(self, start: int, count: int, stride: int) -> Numbers:
        first, last = self.bounds.searchsorted([start, start + (count - 1) * stride], "right")
        reached = np.clip(-((start - self.bounds[first - 1 : last + 1]) // stride), 0, count)
        return np.repeat(self.shifts[first - 1 : last], reached[1:] - reached[:-1])


class Column(NamedTuple):
    """The words of a region that lie wholly in a window of the file."""

    region: Region
    offset: int  # of the first, in the window
    size: int  # in words

    @classmethod
    def of(cls, region: Region, start: int, end: int) -> "Column":
        lowest = start + 4 * (region.kind is Kind.QUALIFIED)
        first = region.start - min(0, (region.start - lowest) // region.stride) * region.stride
        return cls(region, first - start, max(0, (min(end, region.end) - 4 - first) // region.stride + 1))

    def words(self, window: bytes | bytearray, back: int = 0) -> Words:
        return np.ndarray(self.size, "<u4", window, self.offset - back, (self.region.stride,))

    def references(self, guess: bytes, start: int, copies: Copies) -> tuple[References, NDArray[np.bool_]]:
        """With, for each word of the column, whether it was copied."""
        region, words = self.region, self.words(guess)
        shifts = copies.shifts_at(start + self.offset, self.size, region.stride)
        places = np.arange(self.size, dtype=np.uint32) * region.stride + (start + self.offset) % 2**32
        if region.kind is Kind.BASED:  # its origins say where the table's own address 0 lies
            places, shifts = places * 0, shifts * (shifts == LITERAL)
        old = places + shifts.astype(np.uint32) - region.old_origin % 2**32
        before = self.words(guess, 4) if region.kind is Kind.QUALIFIED else words
        found = references.find(region.kind, words, before, old, places - region.new_origin % 2**32)
        return found, shifts != LITERAL


@dataclass(frozen=True)
class Patch:
    copies: Copies
    regions: list[Region]
    tables: list[Table]
    wrong: Numbers  # the offset, divided by 4, of each word to correct
    corrections: Words

    @property
    def size(self) -> int:
        return int(self.copies.bounds[-1])

    def predict(self, read: Read, shared: Sequence[Table], number: int) -> bytearray:
        """A chunk before its corrections, padded to whole words."""
        start, end = number * CHUNK_SIZE, min(self.size, (number + 1) * CHUNK_SIZE)
        guess = self.copies.guess(read, start, end)
        result = bytearray(guess + bytes(-len(guess) % 4))
        tables = [*shared, *self.tables]
        for region in self.regions:
            if region.start < end and region.end > start and (column := Column.of(region, start, end)).size:
                found, copied = column.references(guess, start, self.copies)
                moved = found.moved(tables[region.table].look_up(found.keys))
                change = (moved - column.words(guess)[found.which]) * copied[found.which]
                column.words(result)[found.which] += change
        return result

    def chunk(self, read: Read, shared: Sequence[Table], number: int) -> bytes:
        result, start = self.predict(read, shared, number), number * CHUNK_SIZE
        first, last = self.wrong.searchsorted([start // 4, (start + CHUNK_SIZE) // 4])
        np.frombuffer(result, "<u4")[self.wrong[first:last] - start // 4] += self.corrections[first:last]
        return bytes(memoryview(result)[: self.size - start])
