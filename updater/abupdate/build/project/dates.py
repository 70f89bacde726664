"""Giving a changed file a later date than the one it replaces, since web servers and caches go by that.

The builder's clock would make each build differ, and one date for all files would make each update rewrite
every inode. So the project records a hash and a date for each folder. Only a changed one gets a new date.
"""

import os
import re
import zlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from abupdate import durable, parsing
from abupdate.errors import Code, Error
from abupdate.host.tools import Tools
from abupdate.process import run
from abupdate.release.manifest import Manifest
from abupdate.tree import listing
from abupdate.tree.listing import ROOT, Entry

FILE = "abupdate.dates"
_HEADER = "# The date and a hash of each folder in the release. 'abupdate build' writes this; commit it.\n"
_LINE = re.compile(r"(\S+) +(/\S*) +([0-9]{1,10}) +([0-9a-f]{16})")
# Either side of a merge is right, and so are both together.
_CONFLICT = ("<<<<<<<", "|||||||", "=======", ">>>>>>>")
_PART = 128  # a folder with more files than this is dated in parts
_VERSION = b"usr/lib/os-release"  # differs in each release, so it would change the record in each build
_CLOCK = b"usr/lib/clock-epoch"  # its date is its meaning


class Stamp(NamedTuple):
    date: int
    digest: str


Record = dict[str, Stamp]  # by folder


def _read(folder: Path) -> dict[str, Record]:
    records: dict[str, Record] = defaultdict(dict)
    path = folder / FILE
    for number, line in parsing.lines(path.read_bytes() if path.exists() else b"", path):
        if match := _LINE.fullmatch(line):
            record, stamp = records[match[1]], Stamp(int(match[3]), match[4])
            record[match[2]] = max(stamp, record.get(match[2], stamp))
        elif not line.startswith(_CONFLICT):
            raise Error(
                f"{path}, line {number} cannot be read",
                hint="Delete that line, or take the file from git again.",
                code=Code.BAD_PROJECT,
            )
    return records


def load(folder: Path, compatible: str) -> Record:
    return _read(folder)[compatible]


def save(folder: Path, compatible: str, record: Record) -> None:
    lines = [
        f"{device} {name} {date} {digest}\n"
        for device, stamps in sorted({**_read(folder), compatible: record}.items())
        for name, (date, digest) in sorted(stamps.items())
    ]
    durable.write(folder / FILE, (_HEADER + "".join(lines)).encode())


def of_checkout(tools: Tools, project: Path) -> int:
    """The time of the last commit, and a second more if there are edits since. Without git, 0.

    A build with --locked records nothing, so only this puts two such builds in order.
    """
    git = tools.command("git", "-c", "safe.directory=*", "--no-optional-locks", "-C", project)
    if not (time := run(*git, "log", "-1", "--no-show-signature", "--format=%ct", check=False).stdout):
        return 0
    return int(time) + bool(run(*git, "status", "--porcelain", "--untracked-files=normal", "--", ".").stdout)


def _parts(entries: Sequence[Entry]) -> dict[bytes, dict[str, list[Entry]]]:
    """What lies directly in each folder, by the name that it has in the record."""
    children: dict[bytes, list[Entry]] = {entry.path: [] for entry in entries if entry.type == "dir"}
    for entry in entries[1:]:
        children[entry.path.rpartition(b"/")[0] or ROOT].append(entry)
    parts = {}
    for folder, inside in children.items():
        name = "/" + quote(b"" if folder == ROOT else folder)
        count = 1 << (len(inside) // _PART).bit_length()
        names = [f"{name}:{number}/{count}" for number in range(count)] if count > 1 else [name]
        parts[folder] = {part: list[Entry]() for part in names}
        for entry in inside:
            parts[folder][names[zlib.crc32(entry.path) % count]].append(entry)
    return parts


def _digest(inside: list[Entry], by_path: dict[bytes, Entry]) -> str:
    facts = []
    for entry in inside:
        inode = by_path[entry.target] if entry.type == "hardlink" else entry
        content = b"" if entry.path == _VERSION else inode.sha256
        facts.append((entry.path, inode.type, inode.mode, inode.uid, inode.gid, inode.target, content))
    return listing.digest(repr(facts).encode()).hex()[:16]


def assign(tree: Path, release: Manifest, old: Record, *, after: int) -> tuple[Manifest, Record]:
    """Dates the tree. What differs from the record is later than all of it, and later than `after`."""
    today = max([after, *(stamp.date for stamp in old.values())]) + 1
    by_path = {entry.path: entry for entry in release.entries}
    record: Record = {}
    dates: dict[bytes, int] = defaultdict(int)
    for folder, parts in _parts(release.entries).items():
        for name, inside in parts.items():
            digest = _digest(inside, by_path)
            record[name] = old[name] if name in old and old[name].digest == digest else Stamp(today, digest)
            inodes = [e.target if e.type == "hardlink" else e.path for e in inside if e.type != "dir"]
            for path in (folder, *inodes):
                dates[path] = max(dates[path], record[name].date)
    entries = []
    for entry in release.entries:
        if entry.type != "hardlink" and entry.path != _CLOCK:
            entry = entry._replace(mtime=dates[entry.path] * 10**9)
            os.utime(os.path.join(bytes(tree), entry.path), ns=(entry.mtime,) * 2, follow_symlinks=False)
        entries.append(entry)
    return replace(release, entries=entries), record
