"""Comparing a tree on disk with its listing."""

import errno
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from abupdate import progress
from abupdate.tree import compare, listing, scan
from abupdate.tree.chunk_index import read_chunk
from abupdate.tree.listing import Entry

# What a damaged filesystem answers.
_UNREADABLE = (errno.EIO, errno.EUCLEAN, errno.EBADMSG)


class Damage(NamedTuple):
    path: bytes
    what: list[str]  # missing, extra, unreadable, or the aspects that differ


def inspect(tree: Path, entries: Sequence[Entry], probe: Callable[[bytes], None]) -> list[Damage]:
    """`probe` raises if the disk no longer has a file that the page cache may still have."""
    root, unlisted = bytes(tree), set[bytes]()  # what the folders hold, until its entry comes
    found: list[Damage] = []
    lost: set[bytes] = set()  # folders that are not there, or are something else
    with progress.step("Checking", sum(entry.size for entry in entries)) as advance:
        for entry in entries:
            unlisted.discard(entry.path)
            try:
                is_lost = lost and (os.path.dirname(entry.path) or listing.ROOT) in lost
                what = ["missing"] if is_lost else _compare(root, entry, probe)
                if entry.type == "dir" and not {"missing", "type"} & set(what):
                    unlisted.update(_children(root, entry))
            except FileNotFoundError:
                what = ["missing"]
            except OSError as error:
                if error.errno not in _UNREADABLE:
                    raise
                what = ["unreadable"]
            if what:
                found.append(Damage(entry.path, what))
                if {"missing", "type"} & set(what):
                    lost.add(entry.path)
            advance(entry.size)
    found += (Damage(path, ["extra"]) for path in unlisted)
    return sorted(found, key=lambda damage: listing.sort_key(damage.path))


def _children(root: bytes, folder: Entry) -> Iterator[bytes]:
    prefix = b"" if folder.path == listing.ROOT else folder.path + b"/"
    return (prefix + name for name in os.listdir(os.path.join(root, folder.path)))


def _compare(root: bytes, entry: Entry, probe: Callable[[bytes], None]) -> list[str]:
    status = os.lstat(full := root + b"/" + entry.path)
    if entry.type == "hardlink":
        first = os.path.join(root, entry.target)
        return [] if os.path.lexists(first) and os.path.samestat(status, os.lstat(first)) else ["links"]
    actual = scan.describe(full, entry.path, status)
    if actual.type == entry.type == "file":
        probe(full)
        if actual.size == entry.size and all(read_chunk(full, chunk) is not None for chunk in entry.chunks()):
            actual = actual._replace(sha256=entry.sha256, hashes=entry.hashes)
    return compare.differences(entry, actual)
