"""A list for the entries of a release, in pages.

A page stays text until it is needed, so a small update decodes little, and two listings share their equal
pages. Of the decoded pages the first stay as they are, and any further ones are packed.
"""

import marshal
import operator
import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import accumulate, chain
from typing import NamedTuple, overload

import zstandard

from abupdate.tree import listing
from abupdate.tree.listing import Entry

# In bytes, roughly: the entries that are not packed, the text that is not compressed, and a page.
_PLAIN, _TEXT, _PAGE = 16 * 1024**2, 24 * 1024**2, 32 * 1024
# One line in 32 may end a page. Its content decides, so a change leaves the other pages as they were.
_LAST_LINE = re.compile(rb'"sha256":"0[0-7]')


def _weight(entry: Entry) -> int:
    xattrs = sum(200 + len(name) + len(value) for name, value in entry.xattrs) if entry.xattrs else 0
    return 300 + len(entry.path) + len(entry.hashes) + len(entry.target) + xattrs


def _compressed(data: bytes) -> bytes:
    return bytes(memoryview(zstandard.compress(data, 1)))  # without the room that zstandard has set aside


@lru_cache(maxsize=8)
def _unpacked(page: bytes) -> list[Entry]:
    return list(map(Entry._make, marshal.loads(zstandard.decompress(page))))


class _Room:
    def __init__(self, size: int) -> None:
        self._left = size

    def take(self, size: int) -> bool:
        has_room, self._left = self._left > 0, self._left - size
        return has_room


class _Text(NamedTuple):
    stored: bytes
    is_compressed: bool

    def read(self) -> bytes:
        return zstandard.decompress(self.stored) if self.is_compressed else self.stored


class _Page:
    def __init__(self, content: _Text | list[Entry], size: int, room: _Room, key: bytes = b"") -> None:
        self.content: _Text | list[Entry] | bytes = content
        self.size, self.key, self._room = size, key or object(), room
        self.may_link = True
        if isinstance(content, list):
            self._keep(content)

    def _keep(self, entries: list[Entry]) -> None:
        fits = self._room.take(sum(map(_weight, entries)))
        self.content = entries if fits else _compressed(marshal.dumps(list(map(tuple, entries))))

    def entries(self) -> list[Entry]:
        if isinstance(content := self.content, _Text):
            self._keep(entries := list(map(listing.decode, content.read().split(b"\n")[: self.size])))
            return entries
        return content if isinstance(content, list) else _unpacked(content)


def _grouped(entries: Iterable[Entry]) -> Iterator[list[Entry]]:
    page, room = [], _PAGE
    for entry in entries:
        page.append(entry)
        if (room := room - _weight(entry)) < 0:
            yield page
            page, room = [], _PAGE
    if page:
        yield page


def _cut(blocks: Iterable[bytes]) -> Iterator[bytes]:
    """Into the texts of pages."""
    text, longest = b"", 4 * _PAGE
    for block in blocks:
        text, start = text + block, 0
        while True:
            last = _LAST_LINE.search(text, start + _PAGE // 8, start + longest)
            if not (end := text.find(b"\n", last.end() if last else start + longest) + 1):
                break
            yield text[start:end]
            start = end
        text = text[start:]
    if text:
        yield text


class Entries(Sequence[Entry]):
    """A packed entry takes little more than its hashes."""

    def __init__(self, entries: Iterable[Entry] = ()) -> None:
        room = _Room(_PLAIN)
        self._bind([_Page(page, len(page), room) for page in _grouped(entries)])

    def _bind(self, pages: list[_Page]) -> None:
        self._pages, self._starts = pages, list(accumulate((page.size for page in pages), initial=0))

    @classmethod
    def of_text(cls, blocks: Iterable[bytes], like: Sequence[Entry] = ()) -> "Entries":
        """A line that is malformed raises only once it is needed. Pages that `like` has are shared."""
        known = {page.key: page for page in like._pages} if isinstance(like, Entries) else {}
        result, pages, room, text_room = cls(), [], _Room(_PLAIN), _Room(_TEXT)
        for text in _cut(blocks):
            if not (page := known.get(key := listing.digest(text))):
                content = _Text(text, False) if text_room.take(len(text)) else _Text(_compressed(text), True)
                page = _Page(content, text.count(b"\n") + (text[-1:] != b"\n"), room, key)
                page.may_link = b"hardlink" in text or b"\\u00" in text  # JSON can escape any letter
            pages.append(page)
        result._bind(pages)
        return result

    def apart_from(self, other: "Entries") -> Iterator[range]:
        """The numbers on the pages that `other` lacks. An empty range marks where two others newly meet."""
        keys = [page.key for page in other._pages]
        before: dict[object, object] = dict(zip(keys, [None, *keys], strict=False))
        previous = None
        for start, page in zip(self._starts, self._pages, strict=False):
            if page.key not in before:
                yield range(start, start + page.size)
            elif before[page.key] != previous:
                yield range(start, start)
            previous = page.key

    def hard_links(self) -> Iterator[tuple[int, Entry]]:
        for start, page in zip(self._starts, self._pages, strict=False):
            if page.may_link:
                yield from (
                    found for found in enumerate(page.entries(), start) if found[1].type == "hardlink"
                )

    def search(self, sha256: bytes) -> int | None:
        """The number of the first file with this chunk. It looks at every page, so it suits few chunks."""
        text = sha256.hex().encode()
        for start, page in zip(self._starts, self._pages, strict=False):
            if not isinstance(content := page.content, _Text) or text in content.read():
                for number, entry in enumerate(page.entries(), start):
                    if sha256 in entry.hashes:
                        return number
        return None

    @property
    def has_packed(self) -> bool:
        return any(isinstance(page.content, bytes) for page in self._pages)

    def __len__(self) -> int:
        return self._starts[-1]

    def __iter__(self) -> Iterator[Entry]:
        return chain.from_iterable(map(_Page.entries, self._pages))

    @overload
    def __getitem__(self, number: int) -> Entry: ...
    @overload
    def __getitem__(self, number: slice) -> list[Entry]: ...
    def __getitem__(self, number: int | slice) -> Entry | list[Entry]:
        if isinstance(number, slice):
            return [self[at] for at in range(len(self))[number]]
        if not 0 <= number < self._starts[-1]:
            number = range(len(self))[number]
        page = bisect_right(self._starts, number) - 1
        return self._pages[page].entries()[number - self._starts[page]]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and len(self) == len(other) and all(map(operator.eq, self, other))
