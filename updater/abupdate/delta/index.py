"""A delta's index: what each patch makes, and in which block it lies."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from abupdate.delta import streams
from abupdate.delta.archives import Opening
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


class Archive(NamedTuple):
    """A file whose patches make it unpacked, from an unpacked old one."""

    old_file: int
    openings: list[Opening]


@dataclass(frozen=True)
class Index:
    blocks: list[list[int]]  # for each, its number of patches and its stored size
    rows: Numbers  # a Row for each patch
    shared: list[Table]
    hashes: bytes  # of the blocks' pieces
    archives: dict[int, Archive]  # by their files

    def encode(self) -> bytes:
        writer = Writer()
        writer.numbers(Stream.COUNTS, [len(self.blocks), *(n for block in self.blocks for n in block)])
        for column in self.rows.T:
            writer.steps(Stream.SPANS, column)
        writer.tables(self.shared)
        writer.streams[Stream.LITERALS] += self.hashes
        for file, (old_file, openings) in self.archives.items():
            writer.numbers(Stream.COUNTS, [file, old_file, len(openings)])
            writer.numbers(Stream.GAPS, [opening.gap for opening in openings])
            writer.numbers(Stream.REGIONS, [opening.method for opening in openings])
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
        shared, archives = reader.tables(), {}
        while reader.has_more(Stream.COUNTS):
            file, old_file, count = reader.counts(3)
            columns = (map(int, reader.take(stream, count)) for stream in (Stream.GAPS, Stream.REGIONS))
            archives[file] = Archive(old_file, list(map(Opening, *columns)))
        return cls(blocks, rows, shared, reader.take(Stream.LITERALS, 32 * pieces).tobytes(), archives)
