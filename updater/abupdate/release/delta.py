"""A delta: patches that make a release's manifest and new chunks from one older release."""

import hashlib
import os
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cached_property, partial
from itertools import accumulate, chain

from abupdate import progress
from abupdate.delta import streams
from abupdate.delta.index import PIECE_SIZE, Index, Row
from abupdate.delta.patch import Patch
from abupdate.delta.streams import Reader
from abupdate.release.bundle import Bundle
from abupdate.release.header import Piece
from abupdate.release.reader import Base, BundleReader, Unfit
from abupdate.tree import listing
from abupdate.tree.chunk_index import open_regular, read_chunk
from abupdate.tree.listing import CHUNK_SIZE, Entry


class Delta(BundleReader):
    def __init__(self, bundle: Bundle, base: Base | None) -> None:
        super().__init__(bundle, base)
        self._decoded: dict[int, list[Patch]] = {}
        assert bundle.header.base
        self._origin = bundle.header.base

    def _unfit(self, why: str) -> Unfit:
        return Unfit(f"{self.bundle.source.name} is a delta from release {self._origin.version}, {why}")

    @cached_property
    def _start(self) -> Base:
        if not self._base:
            raise self._unfit("and there is no base to apply it to")
        with self._base.open_listing() as file:
            if hashlib.file_digest(file, "sha256").hexdigest() != self._origin.listing:  # type: ignore[arg-type]
                raise self._unfit(f"and {self._base.name} differs from that")
        return self._base

    @contextmanager
    def _decoding(self) -> Iterator[None]:
        try:
            yield
        except streams.MALFORMED as error:
            raise self._malformed(error) from None

    def _text(self) -> Iterator[bytes]:
        with self._start.open_listing() as file, self._decoding():
            start, stored = file.tell(), memoryview(self._stored_manifest)
            while stored:
                reader = Reader(stored)
                window = start + reader.counts(1)[0] * CHUNK_SIZE
                patch, stored = reader.patch(), stored[reader.size :]
                for number in range(-(-patch.size // CHUNK_SIZE)):
                    yield patch.chunk(partial(_read, file.fileno(), window), [], number)

    @cached_property
    def _index(self) -> Index:
        with self._decoding():
            return Index.decode(self.bundle.read(self.bundle.header.index))

    @cached_property
    def _blocks(self) -> tuple[list[int], list[list[Piece]]]:
        """The number of each block's first patch, and its pieces."""
        index, offset = self._index, self.bundle.header.blocks
        hashes = (index.hashes[at : at + 32] for at in range(0, len(index.hashes), 32))
        pieces = []
        for _, size in index.blocks:
            starts = range(0, size, PIECE_SIZE)
            pieces.append([Piece(offset + at, min(PIECE_SIZE, size - at), next(hashes)) for at in starts])
            offset += size
        return list(accumulate((count for count, _ in index.blocks), initial=0)), pieces

    @cached_property
    def _places(self) -> dict[bytes, int]:
        """For each chunk, its patch's number times 65536 plus its own number in that patch."""
        places: dict[bytes, int] = {}
        entries = self.manifest.entries
        with self._decoding():
            for number, row in enumerate(map(self._row, range(len(self._index.rows)))):
                for within, chunk in enumerate(entries[row.file].chunks(row.first, row.length)):
                    places.setdefault(chunk[0], number << 16 | within)
        return places

    def _row(self, number: int) -> Row:
        return Row(*self._index.rows[number].tolist())

    def _place(self, sha256: bytes) -> tuple[int, int]:
        if sha256 not in self._places:
            # So the base should have had it.
            files = chain(self._start.entries, self.manifest.entries)
            raise self._damaged(next(file for file in files if sha256 in file.hashes))
        return divmod(self._places[sha256], 1 << 16)

    def _damaged(self, file: Entry) -> Unfit:
        return self._unfit(f"and /{listing.text(file.path)} is damaged in {self._start.name}")

    def pieces(self, chunks: Iterable[bytes]) -> Iterable[Piece]:
        patches = sorted({self._place(chunk)[0] for chunk in chunks})
        self._check_sources(patches)
        firsts, pieces = self._blocks
        return [piece for block in {bisect_right(firsts, n) - 1 for n in patches} for piece in pieces[block]]

    def _check_sources(self, patches: list[int]) -> None:
        """Reads all that the patches will read. Hashing is most of a Pi's work, so it takes several cores."""

        def check(number: int) -> None:
            row = self._row(number)
            file = self._start.entries[row.old_file]
            for chunk in file.chunks(row.old_first, row.old_length):
                if read_chunk(self._path(file), chunk) is None:
                    raise self._damaged(file)

        def size(row: Row) -> int:
            return min(self._start.entries[row.old_file].size, row.old_length * CHUNK_SIZE)

        with self._decoding(), ThreadPoolExecutor(min(4, os.cpu_count() or 1)) as threads:
            sizes = [size(self._row(number)) for number in patches]
            with progress.step("Checking the base", sum(sizes)) as advance:
                for at in range(0, len(patches), 64):
                    for _, done in zip(
                        threads.map(check, patches[at : at + 64]), sizes[at : at + 64], strict=True
                    ):
                        advance(done)

    def all_pieces(self) -> list[Piece]:
        return [self.bundle.header.manifest, *(piece for block in self._blocks[1] for piece in block)]

    def _path(self, file: Entry) -> bytes:
        return os.path.join(bytes(self._start.tree), file.path)

    def _block(self, number: int) -> list[Patch]:
        if number not in self._decoded:
            self._decoded.clear()  # first, so that two are never in memory
            reader = Reader(b"".join(map(self.bundle.read, self._blocks[1][number])))
            self._decoded[number] = [reader.patch() for _ in range(self._index.blocks[number][0])]
        return self._decoded[number]

    def _decode(self, sha256: bytes) -> bytes:
        number, within = self._place(sha256)
        row, firsts = self._row(number), self._blocks[0]
        block = bisect_right(firsts, number) - 1
        with self._decoding():
            patch = self._block(block)[number - firsts[block]]
            if not row.old_length:
                return patch.chunk(lambda offset, size: b"", self._index.shared, within)
            with open(open_regular(self._path(self._start.entries[row.old_file])), "rb", buffering=0) as old:
                read = partial(_read, old.fileno(), row.old_first * CHUNK_SIZE)
                return patch.chunk(read, self._index.shared, within)


def _read(fd: int, start: int, offset: int, size: int) -> bytes:
    return os.pread(fd, size, max(0, start + offset))
