"""Choosing, for each new file, the old file to patch."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

import numpy as np

from abupdate.encode import matching
from abupdate.tree.listing import Entry

Peek = Callable[[Entry], bytes]  # gives a sample of a file

_VERSION = re.compile(rb"\d+(?:[.+~-]\d+)+")


def pair(
    old: Sequence[Entry], new: Sequence[Entry], wanted: list[int], peek_old: Peek, peek_new: Peek
) -> dict[int, int]:
    """For those of the wanted files that have one, a relative. Files go by their numbers in the listings."""
    numbers = {entry.path: number for number, entry in enumerate(old) if entry.size}
    numbers |= {e.path: numbers[e.target] for e in old if e.type == "hardlink" and e.target in numbers}
    staying = {entry.path for entry in new}
    by_name = defaultdict(list)
    for path, number in numbers.items():
        by_name[_VERSION.sub(b"", path)].append(number)

    pairs = {}
    for number in wanted:
        file = new[number]
        if file.path in numbers:
            pairs[number] = numbers[file.path]
        elif others := by_name.get(_VERSION.sub(b"", file.path)):
            pairs[number] = min(
                others[:64], key=lambda n: (old[n].path in staying, abs(old[n].size - file.size))
            )

    # The rest may have been renamed or copied, and then changed.
    if rest := [number for number in wanted if number not in pairs]:
        names, taken = {os.path.basename(new[number].path) for number in rest}, set(pairs.values())
        owners: dict[int, list[int]] = defaultdict(list)
        for path, number in numbers.items():
            if (path not in staying and number not in taken) or os.path.basename(path) in names:
                for mark in _marks(peek_old(old[number])):
                    owners[mark].append(number)
        for number in rest if owners else []:
            marks = _marks(peek_new(new[number]))
            # A mark that many files have says nothing.
            votes = Counter(n for mark in marks if len(found := owners.get(mark, [])) < 16 for n in found)
            for best, count in votes.most_common(1):
                if count * 20 >= len(marks):
                    pairs[number] = best
    return pairs


def _marks(data: bytes) -> list[int]:
    """The lowest hashes of a file's 16-byte stretches. Files that are alike have many in common."""
    if len(data) < 16:
        return []
    values = matching.hashes(np.frombuffer(data, np.uint8), slice(None), 16)
    low = values[values >> 40 <= min(1 << 24, (256 << 24) // len(values))]
    return list(map(int, np.unique(low)[:64]))
