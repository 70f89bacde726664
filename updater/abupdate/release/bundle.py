"""Reading a bundle. Each piece is checked against a signed hash before it is decoded."""

import io
import json
import shutil
import struct
from collections.abc import Collection, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import BinaryIO, NamedTuple

import zstandard

from abupdate import progress
from abupdate.errors import Error
from abupdate.release import envelope, listing, manifest
from abupdate.release.listing import Entry, digest
from abupdate.release.manifest import Manifest
from abupdate.release.source import Source, open_source
from abupdate.release.version import check_name

MAX_BLOCK = 8 * 1024**2
MAX_SECTION = 64 * 1024**2
CODECS = {"zstd"}
INDEX_RECORD = struct.Struct("<II32s")  # stored size, number of chunks, hash of the stored bytes


class Piece(NamedTuple):
    """Stored bytes, with their offset from the end of the envelope."""

    offset: int
    size: int
    sha256: bytes


@dataclass(frozen=True)
class Header:
    version: str
    compatible: str
    id: str  # the manifest's hash
    manifest: Piece
    index: Piece
    blocks: int  # where they start
    size: int  # of all that follows the envelope


def _decode_header(data: bytes) -> Header:
    def piece(name: str) -> Piece:
        part = fields[name]
        offset, size = listing.number(part["offset"], 2**48), listing.number(part["size"], MAX_SECTION)
        return Piece(offset, size, listing.hashes(part["sha256"]))

    with manifest.decoding("the bundle's header"):
        fields = json.loads(data)
        if lacking := set(fields["needs"]) - CODECS:
            raise Error(
                f"the bundle needs {', '.join(sorted(lacking))}, which this abupdate lacks",
                hint="Use the release's full bundle, or a newer abupdate.",
            )
        return Header(
            check_name("version", fields["version"]),
            check_name("compatible name", fields["compatible"]),
            listing.hashes(fields["id"]).hex(),
            piece("manifest"),
            piece("index"),
            listing.number(fields["blocks"], 2**48),
            listing.number(fields["size"], 2**48),
        )


def stored_chunks(entries: Iterable[Entry]) -> Iterator[tuple[Entry, listing.Chunk]]:
    """The chunks in the order in which blocks hold them: each once, where it first appears."""
    seen = set()
    for entry in entries:
        for chunk in entry.chunks():
            if chunk[0] not in seen:
                seen.add(chunk[0])
                yield entry, chunk


class Bundle:
    def __init__(self, source: Source, trusted: Collection[bytes] | None) -> None:
        self.source = source
        front = envelope.read(source, trusted)
        self.signers = list(front.signatures)
        self.header = _decode_header(front.header)
        self.id = self.header.id
        self._start = len(front.encode())
        self.size = self._start + self.header.size
        if source.size not in (None, self.size):
            raise envelope.damaged(source, f"it has {source.size} bytes, and should have {self.size}")
        # A folder in which verified downloads are kept, for this run and the next.
        self.spool: Path | None = None
        self._decoded = lru_cache(maxsize=4)(self._decode)

    def _spooled(self, piece: Piece) -> bytes | None:
        path = self.spool and self.spool / piece.sha256.hex()
        data = path.read_bytes() if path and path.exists() else None
        return data if data is not None and digest(data) == piece.sha256 else None

    def _read(self, piece: Piece, until: int = 0) -> bytes:
        if (data := self._spooled(piece)) is not None:
            return data
        offset = self._start + piece.offset
        data = self.source.read(offset, piece.size, until=self._start + until)
        if len(data) < piece.size:
            raise envelope.damaged(self.source, "it is cut short")
        if digest(data) != piece.sha256:
            raise envelope.damaged(self.source, f"the bytes at offset {offset} do not match their hash")
        if self.spool and self.source.remote:
            # No fsync: a file is hashed again before it is used.
            self.spool.mkdir(parents=True, exist_ok=True)
            (self.spool / piece.sha256.hex()).write_bytes(data)
        return data

    @cached_property
    def _stored_manifest(self) -> bytes:
        return self._read(self.header.manifest)

    @contextmanager
    def _manifest_text(self) -> Iterator[BinaryIO]:
        reader = zstandard.ZstdDecompressor(max_window_size=MAX_BLOCK).stream_reader(self._stored_manifest)
        with self._decompressing():
            yield io.BufferedReader(reader)  # type: ignore[arg-type]

    @contextmanager
    def _decompressing(self) -> Iterator[None]:
        try:
            yield
        except zstandard.ZstdError as error:
            raise Error(f"{self.source.name} is malformed: {error}", hint=listing.REMAKE) from None

    @cached_property
    def manifest(self) -> Manifest:
        with self._manifest_text() as text:
            result = manifest.read(text, self.header.id)
        if (result.version, result.compatible) != (self.header.version, self.header.compatible):
            raise Error("the bundle's header and manifest name different releases", hint=listing.REMAKE)
        return result

    def save_manifest(self, path: Path) -> None:
        """Writes the very bytes that were signed, with any fields that this updater does not know."""
        with self._manifest_text() as text, path.open("wb") as file:
            shutil.copyfileobj(text, file)

    @cached_property
    def _layout(self) -> tuple[dict[bytes, tuple[Piece, int, int]], dict[Piece, int]]:
        """Each chunk's block, offset and size, and each block's decoded size."""
        places, sizes = {}, {}
        chunks = stored_chunks(self.manifest.entries)
        index = self._read(self.header.index)
        mismatch = Error("the bundle's index does not fit its manifest", hint=listing.REMAKE)
        if len(index) % INDEX_RECORD.size:
            raise mismatch
        offset = self.header.blocks
        for stored, count, sha256 in INDEX_RECORD.iter_unpack(index):
            block, decoded = Piece(offset, stored, sha256), 0
            for _ in range(count):
                if not (found := next(chunks, None)):
                    raise mismatch
                chunk, _, size = found[1]
                places[chunk] = block, decoded, size
                decoded += size
            if max(stored, decoded) > MAX_BLOCK:
                raise Error(f"a block may hold at most {MAX_BLOCK >> 20} MiB", hint=listing.REMAKE)
            sizes[block] = decoded
            offset += stored
        if next(chunks, None) or offset > self.header.size:
            raise mismatch
        return places, sizes

    def lacking(self, chunks: Iterable[bytes]) -> list[Piece]:
        """The blocks that hold these chunks and are not in the spool."""
        places, _ = self._layout
        return sorted(block for block in {places[chunk][0] for chunk in chunks} if not self._spooled(block))

    def fetch(self, blocks: list[Piece]) -> None:
        """Verifies the blocks, and spools a server's. Neighbours share a request."""
        run_ends: dict[int, int] = {}
        for block in reversed(blocks):
            end = block.offset + block.size
            run_ends[block.offset] = run_ends.get(end, end)
        label = "Downloading" if self.source.remote else "Verifying"
        with progress.step(label, sum(block.size for block in blocks)) as advance:
            for block in blocks:
                self._read(block, run_ends[block.offset])
                advance(block.size)

    def verify(self) -> None:
        self.fetch(self.lacking(self._layout[0]))

    def _decode(self, block: Piece) -> bytes:
        with self._decompressing():
            reader = zstandard.ZstdDecompressor(max_window_size=MAX_BLOCK).stream_reader(self._read(block))
            return reader.read(self._layout[1][block])

    def chunk(self, sha256: bytes) -> bytes:
        block, offset, size = self._layout[0][sha256]
        data = self._decoded(block)[offset : offset + size]
        if digest(data) != sha256:
            raise Error("the bundle's contents do not match its manifest", hint=listing.REMAKE)
        return data


@contextmanager
def open_bundle(location: str, trusted: Collection[bytes] | None) -> Iterator[Bundle]:
    """With `trusted` None, nothing vouches for the bundle: that is for showing and signing it only."""
    with closing(open_source(location)) as source:
        yield Bundle(source, trusted)
