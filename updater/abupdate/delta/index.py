"""A delta's index: what each patch makes, and in which block it lies."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from abupdate.delta import streams
from abupdate.delta.patch import Numbers, Table
from abupdate.delta.streams import Reader, Stream, Writer

# A block is fetched and verified in pieces of this size, so that an outage costs at most one.
PIECE_SIZE = 128 * 1024


class Row(NamedTuple):
    """What a patch makes, and from what: files by their place in the listing, stretches in chunks."""

    file: int
    first: int
    length: int
    old_file: int = 0
    old_first: int = 0
    old_length: int = 0


@dataclass(frozen=True)
class Index:
    blocks: list[list[int]]  # for each, its number of patches and its stored size
    rows: Numbers  # a Row for each patch
    shared: list[Table]
    hashes: bytes  # of the blocks' pieces

    def encode(self) -> bytes:
        writer = Writer()
        writer.numbers(Stream.COUNTS, [len(self.blocks), *(n for block in self.blocks for n in block)])
        for column in self.rows.T:
            writer.steps(Stream.SPANS, column)
        writer.tables(self.shared)
        writer.streams[Stream.LITERALS] += self.hashes
        return writer.encode()

    @classmethod
    def decode(cls, data: bytes) -> "Index":
        reader = Reader(data)
        blocks = reader.rows(Stream.COUNTS, reader.counts(1)[0], 2)
        if not all(
            0 < count <= streams.MAX_PATCHES and 0 < size <= 2 * streams.MAX_DECODED for count, size in blocks
        ):
            raise ValueError("a block is too large")
        patches, pieces = sum(count for count, _ in blocks), sum(-(-size // PIECE_SIZE) for _, size in blocks)
        rows = np.column_stack([reader.steps(Stream.SPANS, patches) for _ in Row._fields])
        return cls(blocks, rows, reader.tables(), reader.take(Stream.LITERALS, 32 * pieces).tobytes())
