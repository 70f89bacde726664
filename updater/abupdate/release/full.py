"""A full bundle: every chunk of a release, in zstd blocks."""

import os
import struct
import zlib
from collections.abc import Generator, Iterable, Iterator
from functools import cached_property, lru_cache

import zstandard

from abupdate.errors import Code, Error
from abupdate.release.bundle import Bundle
from abupdate.release.header import Piece
from abupdate.release.reader import Base, BundleReader
from abupdate.tree import listing
from abupdate.tree.listing import Entry
from abupdate.tree.number_map import NumberMap

CODEC = "zstd"
MAX_BLOCK = 8 * 1024**2
INDEX_RECORD = struct.Struct("<II32s")  # stored size, number of chunks, hash of the stored bytes

# A part of the manifest: its stored size, the hash of that, and the start of the hash of its text.
PART_RECORD = struct.Struct("<I32s8s")
_MEAN_PART, _LONGEST_PART = 128, 1024**2  # in lines, and in bytes
_SIZES = listing.CHUNK_SIZE + 1


def parts_of(lines: Iterable[bytes]) -> Iterator[bytes]:
    """Of a listing. The paths decide where a part ends, so a change leaves the other parts as they were."""
    part = bytearray()
    for line in lines:
        part += line
        if not zlib.crc32(line.partition(b",")[0]) % _MEAN_PART or len(part) >= _LONGEST_PART:
            yield bytes(part)
            part.clear()
    if part:
        yield bytes(part)


def stored_chunks(entries: Iterable[Entry]) -> Iterator[tuple[Entry, listing.Chunk]]:
    """The chunks in the order in which blocks hold them: each once, where it first appears."""
    seen = NumberMap()
    for entry in entries:
        for chunk in entry.chunks():
            if seen.add(chunk[0]):
                yield entry, chunk


class Full(BundleReader):
    def __init__(self, bundle: Bundle, base: Base | None = None) -> None:
        super().__init__(bundle, base)
        self._block = lru_cache(maxsize=4)(self._decode_block)

    def _parts(self, stored: bytes, size: int) -> Iterator[bytes]:
        reader = zstandard.ZstdDecompressor(max_window_size=MAX_BLOCK).stream_reader(stored)
        try:
            while part := reader.read(size):
                yield part
        except zstandard.ZstdError as error:
            raise self._malformed(error) from None

    def _text(self) -> Generator[bytes, None, None]:
        table = self.bundle.header.parts
        if not (table and self._base and self.bundle.source.remote and self.bundle.source.seeks):
            yield from self._parts(self._stored_manifest, listing.CHUNK_SIZE)
            return
        with self._base.open_listing() as file:
            for part in self._manifest_parts:
                if isinstance(part, range):
                    yield os.pread(file.fileno(), len(part), part.start)
                else:
                    yield from self._parts(part, listing.CHUNK_SIZE)

    @cached_property
    def _manifest_parts(self) -> list[bytes | range]:
        """Each as it is stored, or as a stretch of the base's manifest."""
        assert self._base and self.bundle.header.parts
        known: dict[bytes, range] = {}
        with self._base.open_listing() as file:
            at = file.tell()
            for part in parts_of(file):
                known[listing.digest(part)[:8]] = range(at, at := at + len(part))
        table, at = self.bundle.read(self.bundle.header.parts), self.bundle.header.manifest.offset
        if len(table) % PART_RECORD.size:
            raise self._malformed("its table of parts is cut short")
        places: list[Piece | range] = []
        for size, sha256, name in PART_RECORD.iter_unpack(table):
            places.append(known.get(name) or Piece(at, size, sha256))
            at += size
        if at != sum(self.bundle.header.manifest[:2]):
            raise self._malformed("its table of parts does not fit its manifest")
        fetched = self.bundle.read_all([place for place in places if isinstance(place, Piece)])
        return [next(fetched) if isinstance(place, Piece) else place for place in places]

    @cached_property
    def _layout(self) -> tuple[NumberMap, list[tuple[Piece, int]]]:
        """Each chunk's block, offset and size as one number, and each block with its decoded size."""
        places = NumberMap()
        blocks: list[tuple[Piece, int]] = []
        chunks = stored_chunks(self.manifest.entries)
        index = self.bundle.read(self.bundle.header.index)
        mismatch = Error(
            "the bundle's index does not fit its manifest", hint=listing.REMAKE, code=Code.BAD_BUNDLE
        )
        if len(index) % INDEX_RECORD.size:
            raise mismatch
        offset = self.bundle.header.blocks
        for stored, count, sha256 in INDEX_RECORD.iter_unpack(index):
            decoded = 0
            for _ in range(count):
                if not (found := next(chunks, None)):
                    raise mismatch
                chunk, _, size = found[1]
                places.add(chunk, (len(blocks) * MAX_BLOCK + decoded) * _SIZES + size)
                decoded += size
                if max(stored, decoded) > MAX_BLOCK:
                    raise Error(
                        f"a block may hold at most {MAX_BLOCK >> 20} MiB",
                        hint=listing.REMAKE,
                        code=Code.BAD_BUNDLE,
                    )
            blocks.append((Piece(offset, stored, sha256), decoded))
            offset += stored
        if next(chunks, None) or offset > self.bundle.header.size:
            raise mismatch
        return places, blocks

    def _place(self, sha256: bytes) -> tuple[int, int, int]:
        rest, size = divmod(self._layout[0][sha256], _SIZES)
        return *divmod(rest, MAX_BLOCK), size

    def pieces(self, chunks: Iterable[bytes]) -> Iterable[Piece]:
        blocks = self._layout[1]
        return (blocks[self._place(chunk)[0]][0] for chunk in chunks)

    def all_pieces(self) -> list[Piece]:
        blocks = [piece for piece, decoded in self._layout[1] if decoded]
        return [*filter(None, [self.bundle.header.parts]), *blocks]

    def _decode_block(self, number: int) -> bytes:
        piece, size = self._layout[1][number]
        return next(self._parts(self.bundle.read(piece), size), b"")

    def _decode(self, sha256: bytes) -> bytes:
        block, offset, size = self._place(sha256)
        return self._block(block)[offset : offset + size]
