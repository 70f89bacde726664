"""A list for the entries of a release. The first stay as they are, and any further ones are packed."""

import marshal
import operator
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import chain
from typing import overload

import zstandard

from abupdate.tree.listing import Entry

# In bytes, roughly.
_PLAIN, _PAGE = 16 * 1024**2, 32 * 1024


def _weight(entry: Entry) -> int:
    xattrs = sum(200 + len(name) + len(value) for name, value in entry.xattrs) if entry.xattrs else 0
    return 300 + len(entry.path) + len(entry.hashes) + len(entry.target) + xattrs


@lru_cache(maxsize=8)
def _unpacked(page: bytes) -> list[Entry]:
    return list(map(Entry._make, marshal.loads(zstandard.decompress(page))))


class Entries(Sequence[Entry]):
    """A packed entry takes little more than its hashes."""

    def __init__(self, entries: Iterable[Entry]) -> None:
        self.plain: list[Entry] = []  # the first ones
        rest, room = iter(entries), _PLAIN
        for entry in rest:
            self.plain.append(entry)
            if (room := room - _weight(entry)) < 0:
                break
        self._starts, self._pages = [len(self.plain)], list[bytes]()
        page, room = [], _PAGE
        for entry in rest:
            page.append(entry)
            if (room := room - _weight(entry)) < 0:
                self._pack(page)
                page, room = [], _PAGE
        if page:
            self._pack(page)

    def _pack(self, page: list[Entry]) -> None:
        packed = zstandard.compress(marshal.dumps(list(map(tuple, page))), 1)
        self._pages.append(bytes(memoryview(packed)))  # without the room that zstandard has set aside
        self._starts.append(self._starts[-1] + len(page))

    def __len__(self) -> int:
        return self._starts[-1]

    def __iter__(self) -> Iterator[Entry]:
        return chain(self.plain, chain.from_iterable(map(_unpacked, self._pages)))

    @overload
    def __getitem__(self, number: int) -> Entry: ...
    @overload
    def __getitem__(self, number: slice) -> list[Entry]: ...
    def __getitem__(self, number: int | slice) -> Entry | list[Entry]:
        if isinstance(number, slice):
            return [self[at] for at in range(len(self))[number]]
        if (number := range(len(self))[number]) < len(self.plain):
            return self.plain[number]
        page = bisect_right(self._starts, number) - 1
        return _unpacked(self._pages[page])[number - self._starts[page]]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and len(self) == len(other) and all(map(operator.eq, self, other))
