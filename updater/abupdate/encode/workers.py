"""Making the patches between two bundles, on every core."""

import multiprocessing
import os
import signal
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import BinaryIO, Protocol, TypeVar

from abupdate.delta.index import Archive, Row
from abupdate.delta.patch import Table
from abupdate.delta.streams import Writer
from abupdate.encode import jobs, regions, tables, unpacking
from abupdate.encode.jobs import Files, Matched
from abupdate.encode.tables import Votes
from abupdate.errors import Code, Error
from abupdate.release.reader import BundleReader
from abupdate.tree.listing import CHUNK_SIZE, Entry

_Task = TypeVar("_Task")
_Result = TypeVar("_Result")

# Workers inherit these by forking, which saves each from reading both manifests.
_releases: list[BundleReader] = []
_scratch: list[Path] = []  # the folder for unpacked archives


class Map(Protocol):
    def __call__(self, work: Callable[[_Task], _Result], tasks: Iterable[_Task], /) -> Iterator[_Result]: ...


@contextmanager
def pool(old: BundleReader, new: BundleReader, scratch: Path) -> Iterator[Map]:
    _releases[:], _scratch[:] = (old, new), [scratch]
    cores = len(os.sched_getaffinity(0))
    executor = ProcessPoolExecutor(cores, multiprocessing.get_context("fork"), _follow_parent)
    try:
        yield executor.map
    except BrokenProcessPool:
        raise Error(
            "a worker process was killed", hint="The machine may be out of memory.", code=Code.BUILD_FAILED
        ) from None
    finally:
        executor.shutdown(cancel_futures=True)
        _releases.clear()


def _follow_parent() -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)

    def wait() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=wait, daemon=True).start()


def read(release: BundleReader, file: Entry, first: int, count: int) -> bytes:
    return b"".join(release.chunk(chunk[0]) for chunk in file.chunks(first, count))


def length(size: int) -> int:
    """In chunks."""
    return -(-size // CHUNK_SIZE)


def _unpacked(row: Row) -> list[Path]:
    return [_scratch[0] / f"{row.file}.{age}" for age in ("old", "new")]


def unpack(whole: Row) -> tuple[Row, Archive] | None:
    """If a file is an archive that is better patched unpacked, its row for that."""
    files = _files(whole)
    if max(files.length, files.old_length) > length(unpacking.MAX_FILE):
        return None
    if not unpacking.is_archive(files.new(0, 1), files.new(max(0, files.length - 2), 2)):
        return None
    with _copy(files.old, files.old_length) as old, _copy(files.new, files.length) as new:
        openings = unpacking.unpack(old, new, *_unpacked(whole))
    if openings is None:
        return None
    files = _files(whole)
    return whole._replace(length=files.length, old_length=files.old_length), Archive(whole.old_file, openings)


@contextmanager
def _copy(read: Callable[[int, int], bytes], chunks: int) -> Iterator[BinaryIO]:
    """An archive is read many times over, and a bundle would decompress it each time."""
    with tempfile.TemporaryFile(dir=_scratch[0]) as file:
        file.writelines(read(number, 1) for number in range(chunks))
        file.flush()
        yield file


def _read_unpacked(path: Path, first: int, count: int) -> bytes:
    with path.open("rb") as file:
        return os.pread(file.fileno(), count * CHUNK_SIZE, first * CHUNK_SIZE)


def _files(row: Row) -> Files:
    if (paths := _unpacked(row))[0].exists():
        before, after = (partial(_read_unpacked, path) for path in paths)
        return Files(before, after, *(length(path.stat().st_size) for path in paths))
    old, new = _releases
    was, file = old.manifest.entries[row.old_file], new.manifest.entries[row.file]
    return Files(
        partial(read, old, was), partial(read, new, file), len(was.hashes) // 32, len(file.hashes) // 32
    )


def match(codec: int, rows: list[Row]) -> tuple[list[Matched], list[Votes]]:
    """With the votes for each shared table."""
    matches = []
    votes: list[list[Votes]] = [[] for _ in regions.SHARED_TABLES]
    for row in rows:
        matches.append(jobs.match(row, _files(row), codec))
        for number, more in matches[-1].patcher(_files(row), codec).votes():
            votes[number].append(more)
    return matches, list(map(tables.tally, votes))


def patch(codec: int, shared: Sequence[Table], matches: list[Matched]) -> list[tuple[Row, Writer]]:
    return [made for matched in matches for made in jobs.patches(matched, _files(matched.row), shared, codec)]
