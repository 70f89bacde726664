"""Describing a tree that is on disk."""

import errno
import hashlib
import os
import re
import stat
from collections.abc import Iterator
from pathlib import Path

from abupdate import parsing
from abupdate.errors import Code, Error
from abupdate.tree import listing
from abupdate.tree.entries import Entries
from abupdate.tree.listing import CHUNK_SIZE, ROOT, SUBVOLUMES_FILE, Entry, Xattrs

_TYPES = {bits: name for name, bits in listing.FORMATS.items()}
_RENAMED = "trusted.overlay.redirect"


def read_xattrs(path: bytes) -> Xattrs:
    try:
        names = [os.fsencode(name) for name in os.listxattr(path, follow_symlinks=False)]
    except OSError as error:
        if error.errno != errno.ENOTSUP:
            raise
        return ()
    if not names:
        return ()
    # Btrfs shows its own settings as attributes; they are no part of the tree.
    names = sorted(name for name in names if not name.startswith(b"btrfs."))
    return tuple((name, os.getxattr(path, name, follow_symlinks=False)) for name in names)


def describe(full: bytes, path: bytes, status: os.stat_result) -> Entry:
    """The entry for one path, without its hashes."""
    kind = _TYPES[stat.S_IFMT(status.st_mode)]
    return Entry(
        path,
        kind,
        stat.S_IMODE(status.st_mode),
        status.st_uid,
        status.st_gid,
        status.st_mtime_ns,
        read_xattrs(full),
        target=os.readlink(full) if kind == "symlink" else b"",
        device=(os.major(status.st_rdev), os.minor(status.st_rdev)),
        size=status.st_size if kind == "file" else 0,
    )


def _hashed(entry: Entry, full: bytes) -> Entry:
    whole = hashlib.sha256()
    hashes: list[bytes] = []
    with open(full, "rb") as file:
        while data := file.read(CHUNK_SIZE):
            whole.update(data)
            hashes.append(listing.digest(data) if hashes else whole.digest())
        if file.tell() != entry.size:
            raise changed(full)
    return entry._replace(sha256=hashes[0] if len(hashes) == 1 else whole.digest(), hashes=b"".join(hashes))


def changed(path: bytes) -> Error:
    return Error(
        f"{os.fsdecode(path)} changed while it was read", hint="Stop what writes to it.", code=Code.BUSY
    )


class Overlay:
    """What is known of a tree that is an overlay on `base`, with its changes in `upper`."""

    def __init__(self, base: Path, upper: Path, known: Entries) -> None:
        self.base, self._upper, self.known = bytes(base), bytes(upper), known
        # A change to one name of an inode parts it from the others, wherever they are.
        names = (name for _, link in known.hard_links() for name in (link.path, link.target))
        self._linking = {folder for name in names for folder in _folders_above(name)}

    def untouched(self, folder: bytes) -> range:
        """The numbers of the known entries within a folder, or none if any of them may have changed."""
        if folder in self._linking or os.path.lexists(os.path.join(self._upper, folder)):
            return range(0)
        for above in (os.path.join(self._upper, name) for name in _folders_above(folder)):
            if os.path.lexists(above) and _RENAMED in os.listxattr(above):
                return range(0)
        return range(listing.find(self.known, folder) + 1, listing.find(self.known, folder + b"\0"))


def _folders_above(path: bytes) -> Iterator[bytes]:
    while path := path.rpartition(b"/")[0]:
        yield path


def _walk(root: bytes, overlay: Overlay | None = None) -> Iterator[Entry]:
    """It does not enter the folders that are untouched."""
    first_names: dict[tuple[int, int], bytes] = {}
    pending = [ROOT]
    while pending:
        path = pending.pop()
        full = os.path.join(root, path)
        status = os.lstat(full)
        entry = describe(full, path, status)
        listing.check_limits(path, entry.size)
        if not -(2**63) <= entry.mtime < 2**63:
            raise Error(
                f"{os.fsdecode(full)} has a date outside the years 1678 to 2261, which a release cannot hold",
                hint="Correct it with touch.",
                code=Code.BAD_RELEASE,
            )
        if entry.type == "dir":
            prefix = b"" if path == ROOT else path + b"/"
            if not (overlay and overlay.untouched(path)):
                pending += (prefix + name for name in sorted(os.listdir(full), reverse=True))
            yield entry
            continue
        old = overlay and listing.at(overlay.known, path)
        if overlay and old and _is_untouched(status, original := os.lstat(os.path.join(overlay.base, path))):
            # The original, because an overlay gives all of its lower subvolumes one device number.
            entry, status = entry._replace(sha256=old.sha256, hashes=old.hashes), original
        if (
            status.st_nlink > 1
            and (first := first_names.setdefault((status.st_dev, status.st_ino), path)) != path
        ):
            entry = Entry(path, "hardlink", target=first)
        yield entry


def _is_untouched(status: os.stat_result, original: os.stat_result) -> bool:
    return (status.st_ino, status.st_ctime_ns) == (original.st_ino, original.st_ctime_ns)


def scan_overlay(tree: Path, overlay: Overlay) -> Iterator[Entry | range]:
    """A range stands for those of the known entries. Untouched files are not read. Nothing is validated."""
    for entry in _walk(root := bytes(tree), overlay):
        is_new = entry.type == "file" and not entry.sha256
        yield _hashed(entry, os.path.join(root, entry.path)) if is_new else entry
        if entry.type == "dir" and (numbers := overlay.untouched(entry.path)):
            yield numbers


def scan(tree: Path) -> list[Entry]:
    if not tree.is_dir():
        raise Error(f"{tree} is not a folder", hint="Name the root of a directory tree.", code=Code.NOT_FOUND)
    root = bytes(tree)
    # The whole tree is held to the limits first, since hashing it may take minutes.
    entries = list(listing.validated(_walk(root)))
    for number, entry in enumerate(entries):
        if entry.type == "file" and not entry.sha256:
            entries[number] = _hashed(entry, os.path.join(root, entry.path))
    return entries


def read_inside(tree: Path, name: str) -> bytes | None:
    path = tree / name
    return path.read_bytes() if path.resolve().is_relative_to(tree.resolve()) and path.is_file() else None


def subvolumes(tree: Path) -> tuple[bytes, ...]:
    """The further subvolumes that a tree declares."""
    lines = parsing.lines(read_inside(tree, SUBVOLUMES_FILE) or b"", f"/{SUBVOLUMES_FILE}")
    return tuple(sorted({line.strip("/").encode() for _, line in lines}))


def installed(tree: Path) -> list[dict[str, str]]:
    """dpkg's record of each package that is installed in a tree: the first line of each field."""
    for name in ("usr/lib/sysimage/dpkg/status", "var/lib/dpkg/status"):
        if status := read_inside(tree, name):
            stanzas = status.decode(errors="replace").split("\n\n")
            records = (dict(re.findall(r"^([\w-]+): (.*)$", stanza, re.M)) for stanza in stanzas)
            return [
                record
                for record in records
                if {"Package", "Version"} <= record.keys() and record.get("Status", "").endswith(" installed")
            ]
    return []


def packages(tree: Path) -> dict[str, str]:
    return {record["Package"]: record["Version"] for record in installed(tree)}
