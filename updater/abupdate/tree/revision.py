"""A listing beside the one that it revises. The work follows the change, and not the size of the tree."""

from collections import deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

from abupdate.tree import listing
from abupdate.tree.entries import Entries
from abupdate.tree.listing import Entry

# With more entries that may differ, going through all is as quick, and takes less memory.
_MOST = 20_000


def _apart(entries: Sequence[Entry], other: Sequence[Entry]) -> list[range]:
    if isinstance(entries, Entries) and isinstance(other, Entries):
        return list(entries.apart_from(other))
    return [range(len(entries))]


def _on(entries: Sequence[Entry], ranges: list[range]) -> Iterator[Entry]:
    return (
        iter(entries) if sum(map(len, ranges)) == len(entries) else map(entries.__getitem__, chain(*ranges))
    )


def beside(old: Sequence[Entry], new: Sequence[Entry]) -> Iterator[tuple[Entry | None, Entry]]:
    """As `listing.beside`, but it leaves out most of what is equal."""
    return listing.beside(_on(old, _apart(old, new)), _on(new, _apart(new, old)))


def _is_small(old: Entries, new: Entries) -> bool:
    sizes = [sum(map(len, _apart(*pair))) for pair in ((old, new), (new, old))]
    return max(sizes) <= _MOST and 2 * sizes[1] <= len(new)


def _parent(path: bytes) -> bytes:
    return path.rpartition(b"/")[0] or listing.ROOT


def validate(old: Sequence[Entry], new: Entries) -> None:
    """Raises if `new` breaks a rule of listings, given that `old` breaks none."""
    is_small = isinstance(old, Entries) and len(new) <= listing.MAX_ENTRIES and _is_small(old, new)
    deque(listing.validated(_excerpt(old, new) if is_small else new), 0)


def _excerpt(old: Sequence[Entry], new: Entries) -> Iterable[Entry]:
    """A listing that breaks a rule if `new` does: whatever a change concerns, and all that this relies on."""
    waiting = [0, *(number for number, _ in new.hard_links())]
    for numbers in _apart(new, old):
        waiting += range(numbers.start - 1, numbers.stop + 1)  # the neighbours, for the order
    for now, was in beside(new, old):
        if was.type == "dir" and not (now and now.type == "dir"):
            waiting += range(at := listing.find(new, was.path), at + 2)  # where a child would be left
    chosen: dict[int, Entry] = {}
    sought: set[bytes] = set()
    while waiting:
        if (number := waiting.pop()) in range(len(new)) and number not in chosen:
            entry = chosen[number] = new[number]
            needed = {_parent(entry.path), *[entry.target] * (entry.type == "hardlink")} - sought
            sought |= needed
            waiting += (listing.find(new, path) for path in needed)
    return map(chosen.__getitem__, sorted(chosen))


class Work(NamedTuple):
    """What it takes to turn a tree into its revision."""

    steps: list[tuple[int, Entry | None, Entry]]  # in order: a number, what is at its path, and the entry
    gone: set[bytes]


def work(old: Sequence[Entry], new: Sequence[Entry], *, unsure: Collection[bytes]) -> Work | None:
    """None if much has changed. Everything in the folders that are `unsure` gets a step."""
    if not (isinstance(old, Entries) and isinstance(new, Entries) and _is_small(old, new)):
        return None
    numbers = chain(*_apart(new, old))
    steps = {n: (n, was, now) for n, (was, now) in zip(numbers, beside(old, new), strict=True) if was != now}
    gone = {was.path for now, was in beside(new, old) if not now}
    # Names that share an inode affect one another.
    links = (link for entries in (old, new) for _, link in entries.hard_links())
    paths = {path for link in links for path in (link.path, link.target)}
    for folder in unsure:
        within = range(listing.find(new, folder), listing.find(new, folder + b"\0"))
        if len(paths) + len(within) > _MOST:
            return None
        paths |= {new[number].path for number in within}
    # A folder's time changes with its children.
    paths |= set(map(_parent, chain(paths, gone, (entry.path for _, _, entry in steps.values()))))
    if len(paths) > _MOST:
        return None
    for path in paths:
        if entry := listing.at(new, path):
            number = listing.find(new, path)
            steps[number] = number, listing.at(old, path), entry
    return Work([steps[number] for number in sorted(steps)], gone)
