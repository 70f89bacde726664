"""Comparing the two layers of /etc: the release's files below, and the local changes above."""

import hashlib
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from abupdate.disk import walking
from abupdate.tree import scan

OPAQUE = (b"trusted.overlay.opaque", b"y")
# The first is set at each boot from the state partition, and the second is a lock.
_NOT_CHANGES = (Path("machine-id"), Path(".pwd.lock"))


class Cover(NamedTuple):
    """Something in the upper layer."""

    path: Path  # relative to /etc
    removes: bool = False
    shallow: bool = False  # a folder that covers only the owner and mode of the one below


def is_opaque(folder: Path) -> bool:
    """Whether it hides the folder below it."""
    return OPAQUE in scan.read_xattrs(bytes(folder))


def listing(layer: Path) -> dict[str, bool]:
    """Each path, and whether it is a folder."""
    return {str(path.relative_to(layer)): walking.is_folder(path) for path in layer.rglob("*")}


def look_up(layer: Path, path: Path) -> os.stat_result | None:
    """Follows no link, since an absolute one would lead out of the layer."""
    try:
        if any(not stat.S_ISDIR((layer / parent).lstat().st_mode) for parent in reversed(path.parents)):
            return None
        return (layer / path).lstat()
    except FileNotFoundError:
        return None


def fingerprint(layer: Path, cover: Cover) -> str:
    """Of all but the times. Empty if there is nothing."""
    if not (status := look_up(layer, cover.path)):
        return ""
    full = layer / cover.path
    entry = scan.describe(bytes(full), b"", status)
    own = [pair for pair in entry.xattrs if not pair[0].startswith(b"trusted.overlay.")]
    hasher = hashlib.sha256(repr((entry.type, entry.mode, entry.uid, entry.gid, entry.target, own)).encode())
    if entry.type == "file":
        hasher.update(full.read_bytes())
    elif entry.type == "dir" and not cover.shallow:
        for name in sorted(os.listdir(full)):
            hasher.update(repr((name, fingerprint(layer, Cover(cover.path / name)))).encode())
    return hasher.hexdigest()


def covers(upper: Path, lower: Path, folder: Path = Path()) -> Iterator[Cover]:
    for path in sorted(folder / name for name in os.listdir(upper / folder)):
        status, below = (upper / path).lstat(), look_up(lower, path)
        if path in _NOT_CHANGES:
            continue
        if not stat.S_ISDIR(status.st_mode):
            yield Cover(path, removes=stat.S_ISCHR(status.st_mode) and not status.st_rdev)
        elif is_opaque(upper / path) or (below and not stat.S_ISDIR(below.st_mode)):
            yield Cover(path)
        else:
            if below or not os.listdir(upper / path):
                yield Cover(path, shallow=True)
            yield from covers(upper, lower, path)
