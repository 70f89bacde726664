"""Cutting new files into stretches of bounded size, and making the patch of each."""

from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np

from abupdate.delta.index import Row
from abupdate.delta.patch import LITERAL, Numbers, Table
from abupdate.delta.streams import MAX_DECODED, Writer
from abupdate.encode import matching
from abupdate.encode.patching import Patcher
from abupdate.tree.listing import CHUNK_SIZE

# In chunks: a file that is always patched whole; the longest stretch; the longest without an old file.
_SMALL, _LONGEST, _PLAIN = 32, 256, 16
# A device holds a whole block in memory, and a block holds whole patches.
MAX_PATCH = MAX_DECODED // 2


class Files(NamedTuple):
    """An old and a new file, read by first chunk and number of chunks."""

    old: Callable[[int, int], bytes]
    new: Callable[[int, int], bytes]
    old_length: int
    length: int


class Matched(NamedTuple):
    row: Row
    bounds: Numbers
    shifts: Numbers

    def patcher(self, files: Files, codec: int) -> Patcher:
        row = self.row
        old, new = files.old(row.old_first, row.old_length), files.new(row.first, row.length)
        return Patcher(old, new, self.bounds, self.shifts, codec)


def stretches(whole: Row, lacking: Collection[int]) -> Iterator[Row]:
    """Rows that cover the lacking chunks of a file. A file's structure helps only if it is patched whole."""
    longest = _LONGEST if whole.old_length else _PLAIN
    if whole.length <= longest and (whole.length <= _SMALL or 4 * len(lacking) > whole.length):
        yield whole
        return
    for is_lacking, group in groupby(range(whole.length), set(lacking).__contains__):
        run = list(group)
        if is_lacking:
            yield from _cut(whole._replace(first=run[0], length=len(run)), min(longest, _LONGEST // 4))


def _cut(row: Row, longest: int) -> Iterator[Row]:
    end = row.first + row.length
    return (row._replace(first=at, length=min(longest, end - at)) for at in range(row.first, end, longest))


def match(row: Row, files: Files, codec: int) -> Matched:
    """Looks near the stretch's own place in the old file, and narrows the row to what the copies touch."""
    reach = min(_LONGEST // 4, 4 + row.length + abs(files.length - files.old_length))
    length = min(files.old_length, row.length + 2 * reach)
    first = min(max(0, row.first - reach), files.old_length - length)
    old, new = files.old(first, length), files.new(row.first, row.length)
    bounds, shifts = matching.match(old, new, codec, (row.first - first) * CHUNK_SIZE)
    copied = shifts != LITERAL
    if not copied.any():
        return Matched(row._replace(old_first=0, old_length=0), bounds, shifts)
    skipped = int((bounds[:-1] + shifts)[copied].min()) // CHUNK_SIZE
    end = -(-int((bounds[1:] + shifts)[copied].max()) // CHUNK_SIZE)
    row = row._replace(old_first=first + skipped, old_length=end - skipped)
    return Matched(row, bounds, np.where(copied, shifts - skipped * CHUNK_SIZE, LITERAL))


def patches(
    matched: Matched, files: Files, shared: Sequence[Table], codec: int
) -> Iterator[tuple[Row, Writer]]:
    """One patch, or several if that would be too large."""
    writer = Writer()
    writer.patch(matched.patcher(files, codec).patch(shared))
    if writer.size <= MAX_PATCH:
        yield matched.row, writer
        return
    for row in _cut(matched.row, max(1, matched.row.length * MAX_PATCH // (2 * writer.size))):
        yield from patches(match(row, files, codec), files, shared, codec)
