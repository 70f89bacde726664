"""What differs between two releases."""

from collections.abc import Iterator
from typing import NamedTuple

from abupdate.release.manifest import Manifest
from abupdate.tree import listing
from abupdate.tree.compare import differences
from abupdate.tree.listing import Entry


class PackageChange(NamedTuple):
    name: str
    old: str | None
    new: str | None


class FileChange(NamedTuple):
    path: str
    change: str  # added, removed or changed
    what: list[str]


def packages(old: Manifest, new: Manifest) -> Iterator[PackageChange]:
    for name in sorted(old.packages.keys() | new.packages.keys()):
        if old.packages.get(name) != new.packages.get(name):
            yield PackageChange(name, old.packages.get(name), new.packages.get(name))


def _by_path(release: Manifest) -> dict[bytes, Entry]:
    """Each name of a file stands for the file itself."""
    entries: dict[bytes, Entry] = {}
    for entry in release.entries:
        entries[entry.path] = entries[entry.target] if entry.type == "hardlink" else entry
    return entries


def files(old: Manifest, new: Manifest) -> Iterator[FileChange]:
    before, after = _by_path(old), _by_path(new)
    for path in sorted(before.keys() | after.keys(), key=listing.sort_key):
        name = listing.shown(path)
        if path not in before or path not in after:
            yield FileChange(name, "added" if path in after else "removed", [])
        elif before[path] != after[path]:
            yield FileChange(name, "changed", differences(before[path], after[path]))
