"""Describing a tree that is on disk."""

import errno
import hashlib
import os
import re
import stat
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from abupdate.errors import Error
from abupdate.release import listing
from abupdate.release.listing import CHUNK_SIZE, ROOT, Entry, Xattrs

_TYPES = {bits: name for name, bits in listing.FORMATS.items()}


def read_xattrs(path: bytes) -> Xattrs:
    try:
        names = [os.fsencode(name) for name in os.listxattr(path, follow_symlinks=False)]
    except OSError as error:
        if error.errno != errno.ENOTSUP:
            raise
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
    return replace(entry, sha256=whole.digest(), hashes=b"".join(hashes))


def changed(path: bytes) -> Error:
    return Error(f"{os.fsdecode(path)} changed while it was read", hint="Stop what writes to it.")


def _walk(root: bytes) -> Iterator[Entry]:
    first_names: dict[tuple[int, int], bytes] = {}
    pending = [ROOT]
    while pending:
        path = pending.pop()
        full = os.path.join(root, path)
        status = os.lstat(full)
        entry = describe(full, path, status)
        listing.check_limits(path, entry.size)
        if entry.type == "dir":
            prefix = b"" if path == ROOT else path + b"/"
            pending += (prefix + name for name in sorted(os.listdir(full), reverse=True))
        elif status.st_nlink > 1:
            first = first_names.setdefault((status.st_dev, status.st_ino), path)
            if first != path:
                entry = Entry(path, "hardlink", target=first)
        yield _hashed(entry, full) if entry.type == "file" else entry


def scan(tree: Path) -> list[Entry]:
    if not tree.is_dir():
        raise Error(f"{tree} is not a folder", hint="Name the root of a directory tree.")
    return list(listing.validated(_walk(bytes(tree))))


def packages(tree: Path) -> dict[str, str]:
    """The Debian packages installed in a tree, with their versions."""
    for name in ("usr/lib/sysimage/dpkg/status", "var/lib/dpkg/status"):
        path = tree / name
        if path.resolve().is_relative_to(tree.resolve()) and path.is_file():
            stanzas = path.read_text(errors="replace").split("\n\n")
            fields = (dict(re.findall(r"^(Package|Status|Version): (.*)$", s, re.M)) for s in stanzas)
            return {
                f["Package"]: f["Version"]
                for f in fields
                if len(f) == 3 and f["Status"].endswith(" installed")
            }
    return {}
