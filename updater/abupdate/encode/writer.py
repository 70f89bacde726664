"""Making a delta from two full bundles."""

import os
import shutil
import tempfile
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
import zstandard

from abupdate import durable, progress
from abupdate.delta.deflate import has_the_usual_zlib
from abupdate.delta.index import PIECE_SIZE, Archive, Index, Row
from abupdate.delta.patch import Table
from abupdate.delta.streams import MAX_PATCHES, Stream, Writer
from abupdate.encode import costs, jobs, pack, pairing, regions, tables, workers
from abupdate.encode.costs import Cost
from abupdate.errors import Code, Error
from abupdate.release import opening, record
from abupdate.release.bundle import open_bundle
from abupdate.release.header import Header, Origin
from abupdate.release.reader import BundleReader
from abupdate.signing import keys
from abupdate.tree.listing import CHUNK_SIZE, Entry, digest

# Before compression. Larger blocks compress better, and take more of a device's memory.
_BLOCK = 4 * 1024**2
_TASK = 8 * 1024**2  # of new content, for one worker at a time


_Result = TypeVar("_Result")
_Files = dict[int, tuple[Row, Collection[int]]]  # each whole file, and its chunks that the old release lacks
_Weights = dict[Row, int]  # the patches of a block, each with a rough size


class Made(NamedTuple):
    header: Header
    costs: list[Cost]
    may_be_too_new: bool  # the old release does not say what its updater decodes


class _Patched(NamedTuple):
    stored_index: bytes
    codec: int  # the earliest that will do
    costs: list[Cost]


def _codec_of(release: BundleReader) -> int | None:
    """The best that it says its updater decodes."""
    if not (file := release.manifest.file(record.FILE.encode())):
        return None
    stated = record.decode(workers.read(release, file, 0, workers.length(file.size))).codecs
    return max((number for number, name in enumerate(opening.PATCHES, 1) if name in stated), default=None)


def write_delta(
    old_path: Path,
    new_path: Path,
    path: Path,
    signers: Sequence[keys.Signer],
    *,
    codec: int | None = None,
    assume_latest_codec: bool = False,
) -> Made:
    """`codec` is the latest to use. By default, that is what the old release's updater decodes.

    An updater that does not say so gets what every one decodes, unless `assume_latest_codec` is set.
    """
    with (
        open_bundle(str(old_path.absolute()), None) as old_bundle,
        open_bundle(str(new_path.absolute()), None) as new_bundle,
    ):
        _check(old_path, old_bundle.header, new_path, new_bundle.header)
        old, new = opening.reader_of(old_bundle), opening.reader_of(new_bundle)
        known = (
            codec
            or _codec_of(old)
            or (1 if old.manifest.file(record.UPDATER) and not assume_latest_codec else None)
        )
        with durable.replacing(path) as file, tempfile.TemporaryFile(dir=path.parent) as body:
            old_listing = old.text().partition(b"\n")[2]
            stored_manifest = _patch_manifest(old_listing, new.text())
            index, needed, highest = _patch_files(old, new, body.write, known or len(opening.PATCHES))
            header = Header(
                new.manifest.version,
                new.manifest.compatible,
                new.id,
                [opening.PATCHES[needed - 1]],
                *pack.sections(stored_manifest, index, body.tell()),
                Origin(old.manifest.version, digest(old_listing).hex(), new_path.name),
            )
            file.write(pack.envelope_of(header, signers) + stored_manifest + index)
            body.seek(0)
            shutil.copyfileobj(body, file)
    return Made(header, highest, needed > 1 and not known)


def _check(old_path: Path, old: Header, new_path: Path, new: Header) -> None:
    for path, header in ((old_path, old), (new_path, new)):
        if header.base:
            raise Error(
                f"{path} is a delta itself", hint="Give two full bundles.", code=Code.INVALID_ARGUMENT
            )
    if old.compatible != new.compatible:
        raise Error(
            f"{old_path} is for {old.compatible!r}, and {new_path} for {new.compatible!r}",
            hint="Give two bundles for one kind of device.",
            code=Code.INCOMPATIBLE,
        )
    if old.id == new.id:
        raise Error(
            f"{old_path} and {new_path} hold the same release",
            hint="Give the old one, then the new.",
            code=Code.INVALID_ARGUMENT,
        )


def _patch_manifest(old: bytes, new: bytes) -> bytes:
    def read(text: bytes, first: int, length: int) -> bytes:
        return text[first * CHUNK_SIZE : (first + length) * CHUNK_SIZE]

    files = jobs.Files(
        partial(read, old), partial(read, new), workers.length(len(old)), workers.length(len(new))
    )
    blocks = []
    for stretch in jobs.stretches(Row(0, 0, files.length, 0, 0, files.old_length), range(files.length)):
        for row, patch in jobs.patches(jobs.match(stretch, files, 1), files, [], 1):
            block = Writer()
            block.numbers(Stream.COUNTS, [row.old_first])
            block.extend(patch)
            blocks.append(block.encode())
    return b"".join(blocks)


def _files(old: BundleReader, new: BundleReader) -> _Files:
    before, after = old.manifest.entries, new.manifest.entries
    known = {chunk[0] for entry in before for chunk in entry.chunks()}
    lacking: dict[int, list[int]] = {}
    for number, entry in enumerate(after):
        for within, (sha256, _, _) in enumerate(entry.chunks()):
            if sha256 not in known:
                known.add(sha256)
                lacking.setdefault(number, []).append(within)

    def peek(release: BundleReader, file: Entry) -> bytes:
        return workers.read(release, file, 0, 4)

    pairs = pairing.pair(before, after, list(lacking), partial(peek, old), partial(peek, new))
    files: _Files = {}
    for number, chunks in lacking.items():
        source = pairs.get(number, 0)  # the root folder, which has no content
        length, old_length = workers.length(after[number].size), workers.length(before[source].size)
        files[number] = Row(number, 0, length, source, 0, old_length), chunks
    return files


def _tasks(rows: Iterable[Row], size_of: Callable[[Row], int]) -> Iterator[tuple[list[Row], int]]:
    task, size = [], 0
    for row in rows:
        task.append(row)
        size += size_of(row)
        if size >= _TASK or len(task) == MAX_PATCHES:
            yield task, size
            task, size = [], 0
    if task:
        yield task, size


def _unpack(files: _Files, on_all_cores: workers.Map) -> dict[int, Archive]:
    """Has the archives among these files stand for their unpacked forms."""
    if not has_the_usual_zlib():
        progress.warn("this Python has a replacement for zlib, so zip and gzip files are patched as they are")
        return {}
    archives = {}
    paired = [whole for whole, _ in files.values() if whole.old_length]
    for whole, archive in filter(None, on_all_cores(workers.unpack, paired)):
        archives[whole.file], files[whole.file] = archive, (whole, range(whole.length))
    return archives


def _patches(
    rows: Iterable[Row], size_of: Callable[[Row], int], on_all_cores: workers.Map, codec: int
) -> tuple[list[Table], Iterator[tuple[Row, Writer]]]:
    """After the tables that they share."""
    tasks = list(_tasks(rows, size_of))
    sizes = [size for _, size in tasks]
    matched = list(
        _counted("Matching", on_all_cores(partial(workers.match, codec), [task for task, _ in tasks]), sizes)
    )
    shared = [tables.learn(votes[number] for _, votes in matched) for number in regions.SHARED_TABLES]
    made = on_all_cores(partial(workers.patch, codec, shared), [matches for matches, _ in matched])
    return shared, chain.from_iterable(_counted("Patching", made, sizes))


def _patch_files(
    old: BundleReader, new: BundleReader, write: Callable[[bytes], object], codec: int
) -> _Patched:
    def size_of(row: Row) -> int:
        if row.file in archives:
            return row.length * CHUNK_SIZE
        return sum(chunk[2] for chunk in new.manifest.entries[row.file].chunks(row.first, row.length))

    # Before the workers fork, so that they need not each read the indexes.
    old.all_pieces(), new.all_pieces()
    files, shares = _files(old, new), Counter[int]()
    rows: list[Row] = []
    blocks, hashes = [], bytearray()
    # Unpacked archives are too large for a /tmp in memory.
    with (
        tempfile.TemporaryDirectory(dir="/var/tmp") as scratch,
        workers.pool(old, new, Path(scratch)) as on_all_cores,
    ):
        archives = _unpack(files, on_all_cores) if codec > 1 else {}
        stretches = (row for file in files.values() for row in jobs.stretches(*file))
        shared, made = _patches(stretches, size_of, on_all_cores, codec)
        needed = 2 if archives else 1
        for weights, block_codec, stored in _compressed(_blocks(made)):
            needed = max(needed, block_codec)
            blocks.append([len(weights), len(stored)])
            hashes += b"".join(
                digest(stored[at : at + PIECE_SIZE]) for at in range(0, len(stored), PIECE_SIZE)
            )
            write(stored)
            rows += weights
            scale = len(stored) / sum(weights.values())
            for row, weight in weights.items():
                shares[row.file] += round(weight * scale)
    table = np.array(rows, np.int64).reshape(-1, len(Row._fields))
    highest = costs.highest(
        shares,
        new.manifest.entries,
        lambda file: workers.read(new, file, 0, 1),
        patched={file for file, (whole, _) in files.items() if whole.old_length},
        unpacked=archives,
        codec=codec,
    )
    return _Patched(Index(blocks, table, shared, bytes(hashes), archives).encode(), needed, highest)


def _counted(label: str, results: Iterator[_Result], sizes: list[int]) -> Iterator[_Result]:
    with progress.step(label, sum(sizes)) as advance:
        for result, size in zip(results, sizes, strict=True):
            advance(size)
            yield result


def _blocks(patches: Iterable[tuple[Row, Writer]]) -> Iterator[tuple[_Weights, Writer]]:
    rows: _Weights = {}
    block = Writer()
    for row, patch in patches:
        if rows and (block.size + patch.size > _BLOCK or len(rows) == MAX_PATCHES):
            yield rows, block
            rows, block = {}, Writer()
        rows[row] = len(zstandard.compress(b"".join(patch.streams)))
        block.extend(patch)
    if rows:
        yield rows, block


def _compressed(blocks: Iterable[tuple[_Weights, Writer]]) -> Iterator[tuple[_Weights, int, bytes]]:
    """In order and with their codecs, while one block is under way on each core."""
    cores = len(os.sched_getaffinity(0))
    waiting: deque[tuple[_Weights, int, Future[bytes]]] = deque()
    with ThreadPoolExecutor(cores) as threads:
        for rows, block in blocks:
            waiting.append((rows, block.codec, threads.submit(block.encode)))
            if len(waiting) > cores:
                rows, codec, stored = waiting.popleft()
                yield rows, codec, stored.result()
        yield from ((rows, codec, stored.result()) for rows, codec, stored in waiting)
