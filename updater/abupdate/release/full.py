"""A full bundle: every chunk of a release, in zstd blocks."""

import struct
from collections.abc import Iterable, Iterator
from functools import cached_property, lru_cache

import zstandard

from abupdate.errors import Code, Error
from abupdate.release.bundle import Bundle
from abupdate.release.header import Piece
from abupdate.release.reader import Base, BundleReader
from abupdate.tree import listing
from abupdate.tree.listing import Entry

CODEC = "zstd"
MAX_BLOCK = 8 * 1024**2
INDEX_RECORD = struct.Struct("<II32s")  # stored size, number of chunks, hash of the stored bytes

# A chunk's block, offset and size. As bytes, it takes a quarter of a tuple's memory.
_PLACE = struct.Struct("III")


def stored_chunks(entries: Iterable[Entry]) -> Iterator[tuple[Entry, listing.Chunk]]:
    """The chunks in the order in which blocks hold them: each once, where it first appears."""
    seen = set()
    for entry in entries:
        for chunk in entry.chunks():
            if chunk[0] not in seen:
                seen.add(chunk[0])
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

    def _text(self) -> Iterator[bytes]:
        return self._parts(self._stored_manifest, listing.CHUNK_SIZE)

    @cached_property
    def _layout(self) -> tuple[dict[bytes, bytes], list[tuple[Piece, int]]]:
        """Each chunk's place, and each block with its decoded size."""
        places = {}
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
                places[chunk] = _PLACE.pack(len(blocks), decoded, size)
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

    def pieces(self, chunks: Iterable[bytes]) -> Iterable[Piece]:
        places, blocks = self._layout
        return (blocks[_PLACE.unpack(places[chunk])[0]][0] for chunk in chunks)

    def all_pieces(self) -> list[Piece]:
        return [piece for piece, decoded in self._layout[1] if decoded]

    def _decode_block(self, number: int) -> bytes:
        piece, size = self._layout[1][number]
        return next(self._parts(self.bundle.read(piece), size), b"")

    def _decode(self, sha256: bytes) -> bytes:
        block, offset, size = _PLACE.unpack(self._layout[0][sha256])
        return self._block(block)[offset : offset + size]
