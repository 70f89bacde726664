"""Making a delta from two full bundles."""

import os
import shutil
import tempfile
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from itertools import chain
from pathlib import Path
from typing import TypeVar

import numpy as np

from abupdate import durable, progress
from abupdate.build import pack
from abupdate.build.deltas import jobs, pairing, regions, tables, workers
from abupdate.delta.index import PIECE_SIZE, Index, Row
from abupdate.delta.streams import MAX_PATCHES, Stream, Writer
from abupdate.errors import Code, Error
from abupdate.release import opening
from abupdate.release.bundle import open_bundle
from abupdate.release.header import Header, Origin
from abupdate.release.reader import BundleReader
from abupdate.signing import keys
from abupdate.tree.listing import CHUNK_SIZE, Entry, digest

# Before compression. Larger blocks compress better, and take more of a device's memory.
_BLOCK = 4 * 1024**2
_TASK = 8 * 1024**2  # of new content, for one worker at a time

_Result = TypeVar("_Result")


def write_delta(old_path: Path, new_path: Path, path: Path, signers: Sequence[keys.Signer]) -> Header:
    with (
        open_bundle(str(old_path.absolute()), None) as old_bundle,
        open_bundle(str(new_path.absolute()), None) as new_bundle,
    ):
        _check(old_path, old_bundle.header, new_path, new_bundle.header)
        old, new = opening.reader_of(old_bundle), opening.reader_of(new_bundle)
        with durable.replacing(path) as file, tempfile.TemporaryFile(dir=path.parent) as body:
            old_listing = old.text().partition(b"\n")[2]
            stored_manifest = _patch_manifest(old_listing, new.text())
            index = _patch_files(old, new, body.write).encode()
            header = Header(
                new.manifest.version,
                new.manifest.compatible,
                new.id,
                [opening.PATCHES],
                *pack.sections(stored_manifest, index, body.tell()),
                Origin(old.manifest.version, digest(old_listing).hex(), new_path.name),
            )
            file.write(pack.envelope_of(header, signers) + stored_manifest + index)
            body.seek(0)
            shutil.copyfileobj(body, file)
    return header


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


def _length(size: int) -> int:
    return -(-size // CHUNK_SIZE)


def _patch_manifest(old: bytes, new: bytes) -> bytes:
    def read(text: bytes, first: int, length: int) -> bytes:
        return text[first * CHUNK_SIZE : (first + length) * CHUNK_SIZE]

    files = jobs.Files(partial(read, old), partial(read, new), _length(len(old)), _length(len(new)))
    blocks = []
    for stretch in jobs.stretches(Row(0, 0, files.length, 0, 0, files.old_length), range(files.length)):
        for row, patch in jobs.patches(jobs.match(stretch, files), files, []):
            block = Writer()
            block.numbers(Stream.COUNTS, [row.old_first])
            block.extend(patch)
            blocks.append(block.encode())
    return b"".join(blocks)


def _rows(old: BundleReader, new: BundleReader) -> Iterator[Row]:
    """Stretches that cover each chunk that the old release lacks."""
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
    for number, chunks in lacking.items():
        source = pairs.get(number, 0)  # the root folder, which has no content
        whole = Row(number, 0, _length(after[number].size), source, 0, _length(before[source].size))
        yield from jobs.stretches(whole, chunks)


def _tasks(rows: Iterable[Row], entries: list[Entry]) -> Iterator[tuple[list[Row], int]]:
    task, size = [], 0
    for row in rows:
        task.append(row)
        size += sum(chunk[2] for chunk in entries[row.file].chunks(row.first, row.length))
        if size >= _TASK or len(task) == MAX_PATCHES:
            yield task, size
            task, size = [], 0
    if task:
        yield task, size


def _patch_files(old: BundleReader, new: BundleReader, write: Callable[[bytes], object]) -> Index:
    # Before the workers fork, so that they need not each read the indexes.
    old.all_pieces(), new.all_pieces()
    tasks = list(_tasks(_rows(old, new), new.manifest.entries))
    sizes = [size for _, size in tasks]
    rows: list[Row] = []
    blocks, hashes = [], bytearray()
    with workers.pool(old, new) as on_all_cores:
        with progress.step("Matching", sum(sizes)) as advance:
            matched = list(_counted(on_all_cores(workers.match, [task for task, _ in tasks]), sizes, advance))
        shared = [tables.learn(votes[number] for _, votes in matched) for number in regions.SHARED_TABLES]
        with progress.step("Patching", sum(sizes)) as advance:
            made = _counted(
                on_all_cores(partial(workers.patch, shared), [m for m, _ in matched]), sizes, advance
            )
            for block_rows, stored in _compressed(_blocks(chain.from_iterable(made))):
                rows += block_rows
                blocks.append([len(block_rows), len(stored)])
                hashes += b"".join(
                    digest(stored[at : at + PIECE_SIZE]) for at in range(0, len(stored), PIECE_SIZE)
                )
                write(stored)
    return Index(blocks, np.array(rows, np.int64).reshape(-1, len(Row._fields)), shared, bytes(hashes))


def _counted(results: Iterator[_Result], sizes: list[int], advance: progress.Advance) -> Iterator[_Result]:
    for result, size in zip(results, sizes, strict=True):
        advance(size)
        yield result


def _blocks(patches: Iterable[tuple[Row, Writer]]) -> Iterator[tuple[list[Row], Writer]]:
    rows: list[Row] = []
    block = Writer()
    for row, patch in patches:
        if rows and (block.size + patch.size > _BLOCK or len(rows) == MAX_PATCHES):
            yield rows, block
            rows, block = [], Writer()
        rows.append(row)
        block.extend(patch)
    if rows:
        yield rows, block


def _compressed(blocks: Iterable[tuple[list[Row], Writer]]) -> Iterator[tuple[list[Row], bytes]]:
    """In order, with one block under way on each core."""
    cores = len(os.sched_getaffinity(0))
    waiting: deque[tuple[list[Row], Future[bytes]]] = deque()
    with ThreadPoolExecutor(cores) as threads:
        for rows, block in blocks:
            waiting.append((rows, threads.submit(block.encode)))
            if len(waiting) > cores:
                rows, stored = waiting.popleft()
                yield rows, stored.result()
        yield from ((rows, stored.result()) for rows, stored in waiting)
