"""A delta: patches that make a release's manifest and new chunks from one older release."""

import hashlib
import os
import zlib
from array import array
from bisect import bisect_right
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property, partial
from itertools import accumulate, chain

import numpy as np

from abupdate import progress
from abupdate.delta import archives, streams
from abupdate.delta.deflate import has_the_usual_zlib
from abupdate.delta.index import PIECE_SIZE, Index, Row
from abupdate.delta.patch import Patch, Read
from abupdate.delta.streams import Reader
from abupdate.release.bundle import Bundle
from abupdate.release.header import Piece
from abupdate.release.helpers import Helpers, machine_memory
from abupdate.release.reader import Base, BundleReader, Unfit
from abupdate.tree import listing
from abupdate.tree.chunk_index import open_regular, read_chunk
from abupdate.tree.listing import CHUNK_SIZE, Chunk, Entry
from abupdate.tree.number_map import NumberMap
from abupdate.tree.parts import reader_of

_WORTH_HELP = 32  # chunks
# A helper keeps each page that the writer changes after the fork. With more paths, that is too much memory.
_MOST_PATHS_HELPED = 50_000
# Of the machine's, in bytes. A patch and its path take about half of this; the rest is left to the system.
_MEMORY_EACH_PATCH = 800


class Delta(BundleReader):
    def __init__(self, bundle: Bundle, base: Base | None) -> None:
        super().__init__(bundle, base)
        self._packing: tuple[int, Iterator[tuple[int, bytes]]] = -1, iter(())  # a file, and its next chunks
        self._read_archive: Read  # that file's old version, while one of its chunks is made
        self._helpers: Helpers | None = None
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
        except (*streams.MALFORMED, zlib.error) as error:
            raise self._malformed(error) from None

    def _text(self) -> Generator[bytes, None, None]:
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
        return list(accumulate((patches for patches, _ in index.blocks), initial=0)), pieces

    @cached_property
    def _places(self) -> NumberMap:
        """For each chunk, its patch's number times 65536 plus its own number in that patch.

        In an archive, they are those of the archive's first patch, and of the chunk in the archive.
        """
        places = NumberMap()
        entries = self.manifest.entries
        with self._decoding():
            for number, row in enumerate(map(self._row, range(len(self._index.rows)))):
                stretch = (row.first, row.length) if row.file not in self._index.archives else ()
                for within, chunk in enumerate(entries[row.file].chunks(*stretch)):
                    places.add(chunk[0], number << 16 | within)
        return places

    def _row(self, number: int) -> Row:
        return Row(*self._index.rows[number].tolist())

    def _with_its_archive(self, number: int) -> range:
        """The patches that are needed together with this one."""
        if (file := self._row(number).file) not in self._index.archives:
            return range(number, number + 1)
        return range(number, int(self._index.rows[:, 0].searchsorted(file, "right")))

    def _source(self, number: int) -> tuple[Entry, list[Chunk]]:
        row = self._row(number)
        if archive := self._index.archives.get(row.file):
            file = self._start.entries[archive.old_file]
            return file, list(file.chunks())
        file = self._start.entries[row.old_file]
        return file, list(file.chunks(row.old_first, row.old_length))

    def _place(self, sha256: bytes) -> int:
        if (place := self._places.get(sha256)) is None:
            # So the base should have had it.
            files = chain(self._start.entries, self.manifest.entries)
            raise self._damaged(next(file for file in files if sha256 in file.hashes))
        return place

    def _damaged(self, file: Entry) -> Unfit:
        return self._unfit(f"and /{listing.text(file.path)} is damaged in {self._start.name}")

    def pieces(self, chunks: Iterable[bytes]) -> Iterable[Piece]:
        if (count := len(self._index.rows)) * _MEMORY_EACH_PATCH > machine_memory():
            raise self._unfit(f"and this machine has too little memory for its {count:,} patches")
        places = np.unique(np.fromiter(map(self._place, chunks), np.int64))
        patches = array("q", np.unique(places >> 16).tobytes())
        in_archive = np.isin(self._index.rows[places >> 16, 0], list(self._index.archives))
        if np.count_nonzero(~in_archive) >= _WORTH_HELP and len(self.manifest.entries) <= _MOST_PATHS_HELPED:
            self._helpers = Helpers(array("q", places[~in_archive].tobytes()))
        self._check_sources(patches)
        if self._index.archives and not has_the_usual_zlib():
            raise self._unfit("and needs zlib itself, where this machine has a replacement")
        all_patches = (number for first in patches for number in self._with_its_archive(first))
        firsts, pieces = self._blocks
        blocks = {bisect_right(firsts, number) - 1 for number in all_patches}
        return [piece for block in blocks for piece in pieces[block]]

    def _check_sources(self, patches: Sequence[int]) -> None:
        """Reads all that the patches will read. Hashing is most of a Pi's work, so it takes several cores."""

        def check(sources: list[tuple[Entry, list[Chunk]]]) -> int:
            for file, chunks in sources:
                if any(read_chunk(self._path(file), chunk) is None for chunk in chunks):
                    raise self._damaged(file)
            return sum(chunk[2] for _, chunks in sources for chunk in chunks)

        with self._decoding(), ThreadPoolExecutor(min(4, os.cpu_count() or 1)) as threads:
            total = sum(chunk[2] for number in patches for chunk in self._source(number)[1])
            with progress.step("Checking the base", total) as advance:
                for at in range(0, len(patches), 256):
                    sources = list(map(self._source, patches[at : at + 256]))
                    for size in threads.map(check, (sources[start::16] for start in range(16))):
                        advance(size)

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

    def _chunk(self, number: int, within: int, old: Read) -> bytes:
        firsts, start = self._blocks[0], self._row(number).old_first * CHUNK_SIZE
        block = bisect_right(firsts, number) - 1
        patch = self._block(block)[number - firsts[block]]
        return patch.chunk(lambda offset, size: old(max(0, start + offset), size), self._index.shared, within)

    @contextmanager
    def _reading(self, file: Entry) -> Iterator[Read]:
        with open(open_regular(self._path(file)), "rb", buffering=0) as old:
            yield partial(_read, old.fileno(), 0)

    def _archive(self, first: int, size: int, openings: Sequence[archives.Opening]) -> Iterator[bytes]:
        """Its chunks, which can be made only in order."""
        old = archives.Unpacked(lambda offset, count: self._read_archive(offset, count), size, openings)
        unpacked = (
            self._chunk(number, within, old.read)
            for number in self._with_its_archive(first)
            for within in range(self._row(number).length)
        )
        yield from iter(partial(reader_of(archives.pack(unpacked)).read, CHUNK_SIZE), b"")

    def _from_archive(self, first: int, within: int) -> bytes:
        """No file stays open between two chunks, or the disk that it lies on could not be unmounted."""
        archive = self._index.archives[self._row(first).file]
        with self._reading(file := self._start.entries[archive.old_file]) as self._read_archive:
            if self._packing[0] == first:
                for number, chunk in self._packing[1]:
                    if number == within:
                        return chunk
            self._packing = first, enumerate(self._archive(first, file.size, archive.openings))
            return next((chunk for number, chunk in self._packing[1] if number == within), b"")

    def decoding_ahead(self) -> AbstractContextManager[None]:
        return self._helpers.running(self._at) if self._helpers else nullcontext()

    def _decode(self, sha256: bytes) -> bytes:
        place = self._place(sha256)
        return (self._helpers and self._helpers.take(place)) or self._at(place)

    def _at(self, place: int) -> bytes:
        number, within = divmod(place, 1 << 16)
        with self._decoding():
            if (row := self._row(number)).file in self._index.archives:
                return self._from_archive(number, within)
            if not row.old_length:
                return self._chunk(number, within, lambda offset, size: b"")
            with self._reading(self._start.entries[row.old_file]) as old:
                return self._chunk(number, within, old)


def _read(fd: int, start: int, offset: int, size: int) -> bytes:
    return os.pread(fd, size, max(0, start + offset))
