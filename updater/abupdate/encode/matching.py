"""Finding, for each byte of a new file, the place in the old file that it most likely came from.

Each byte has a price, in rough bits. Exact matches suggest shifts, and a shift takes over the stretch
around its match in which it is cheaper than what was there.
"""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from abupdate.delta.patch import LITERAL, Numbers
from abupdate.delta.references import Indices
from abupdate.encode import elf, normalize
from abupdate.encode.normalize import Bytes

Offer = tuple[int, int, int]  # a shift, and the start and end of where it matches

_NONE = -(2**31)
_PART = 1024**2
# The prices of a literal byte, of one that differs, of one that differs as a neighbour does, and of a bound.
_LITERAL, _DIFFERENT, _REPEATED, _BOUND = 4, 10, 2, 36


def hashes(data: Bytes, places: Indices | slice, width: int) -> NDArray[np.uint64]:
    """Of the `width` bytes at each place. `width` is a multiple of 8."""
    count = len(data) - width + 1
    result: NDArray[np.uint64] = np.zeros(1, np.uint64)
    for offset in range(0, width, 8):
        eights: NDArray[np.uint64] = np.ndarray(count, "<u8", data, offset, (1,))
        result = (eights[places] + (result ^ result >> 29)) * np.uint64(0x9E3779B97F4A7C15)
    return result


class _Matcher:
    def __init__(self, old: Bytes, new: Bytes) -> None:
        self._old, self._new = old, new
        self._prices = (new != 0).astype(np.int8) * (_LITERAL - 1) + 1
        self._shifts = np.full(len(new), _NONE, np.int32)

    def _price(self, shift: int, start: int, end: int) -> NDArray[np.int8]:
        difference = self._new[start:end] - self._old[start + shift : end + shift]
        differing = (difference != 0).nonzero()[0]
        values = difference[differing]
        repeated = np.zeros(len(values), np.bool_)
        for back in (1, 2, 3, 4):
            repeated[back:] |= values[back:] == values[:-back]
        prices = np.zeros(end - start, np.int8)
        prices[differing] = np.where(repeated, _REPEATED, _DIFFERENT)
        return prices

    def offer(self, shift: int, start: int, end: int) -> None:
        """Lets `shift` take the best stretch that touches the one given."""
        lowest, highest = max(0, -shift), min(len(self._new), len(self._old) - shift)
        start, end = max(start, lowest), min(end, highest)
        if start >= end or (end - start < 4096 and self._prices[start:end].sum() < 2 * _LITERAL):
            return
        left = right = 256
        while True:
            low, high = max(lowest, start - left), min(highest, end + right)
            prices = self._price(shift, low, high)
            gain, first, last = _best_stretch(self._prices[low:high] - prices, start - low, end - low)
            further_left = low > lowest and first < left // 2
            further_right = high < highest and high - low - last < right // 2
            if not further_left and not further_right:
                break
            left, right = left * (8 if further_left else 1), right * (8 if further_right else 1)

        around = self._shifts[max(0, low + first - 1) : low + last + 1]
        edges = int(around[0]), int(around[-1])
        bounds = 2 - edges.count(shift) - np.count_nonzero(around[1:] != around[:-1])
        # A bound at a literal has no shift to store.
        if gain > bounds * _BOUND * (0.6 if _NONE in edges else 1):
            self._shifts[low + first : low + last] = shift
            self._prices[low + first : low + last] = prices[first:last]

    def anchors(self, width: int, stride: int, *, unique: bool = True) -> Iterator[Offer]:
        """Where dear stretches match the old file, if `unique` in just one place. The longest first."""
        cells = max(0, len(self._new) - width) // 16
        dear = np.flatnonzero(self._prices[: cells * 16].reshape(cells, 16).sum(1, dtype=np.int16) >= 24)
        if not len(dear) or len(self._old) < width:
            return
        index = _Index(hashes(self._old, slice(None, None, stride), width), unique)
        found = []
        places: Indices
        for batch in np.array_split(dear, len(dear) // 65536 + 1):
            places = (batch[:, None] * 16 + np.arange(16)).ravel()
            hits, numbers = index.find(hashes(self._new, places, width))
            found.append((places[hits], numbers * stride - places[hits]))
        places, shifts = map(np.concatenate, zip(*found, strict=True))
        if not len(places):
            return
        order = np.argsort(shifts, kind="stable")
        shifts, places = shifts[order], places[order]
        firsts = np.flatnonzero(np.r_[True, (np.diff(shifts) != 0) | (np.diff(places) > 512)])
        lasts = np.r_[firsts[1:], len(places)] - 1
        # One for each 64 bytes at most, which bounds the time that unrelated files of like words take.
        for run in np.argsort(firsts - lasts, kind="stable")[: 1024 + len(dear) // 4]:
            yield int(shifts[firsts[run]]), int(places[firsts[run]]), int(places[lasts[run]]) + width

    def neighbours(self) -> Iterator[Offer]:
        """For each literal stretch, the shifts on either side of it."""
        bounds, shifts = self.steps()
        for step in np.flatnonzero((shifts == LITERAL) & (np.diff(bounds) > 16)):
            for shift in shifts[max(0, step - 1) : step + 2]:
                if shift != LITERAL:
                    yield int(shift), int(bounds[step]), int(bounds[step + 1])

    def steps(self) -> tuple[Numbers, Numbers]:
        starts = np.r_[0, np.flatnonzero(self._shifts[1:] != self._shifts[:-1]) + 1]
        shifts = self._shifts[starts].astype(np.int64)
        return np.r_[starts, len(self._new)], np.where(shifts == _NONE, LITERAL, shifts)


def _best_stretch(savings: NDArray[np.int8], start: int, end: int) -> tuple[int, int, int]:
    """The sum, start and end of the shortest stretch that saves most and overlaps the one given."""
    best: tuple[int, int, int] | None = None
    total, floor, lowest = 0, 0, 0  # the sum so far, its minimum before `end`, and the last place of that
    # In parts, since these arrays take twelve bytes for each byte of the file.
    for at in range(0, len(savings), _PART):
        part = savings[at : at + _PART]
        sums = np.zeros(len(part) + 1, np.int32)
        np.cumsum(part, dtype=np.int32, out=sums[1:])
        sums += total
        starts = sums[: max(0, min(len(part), end - at))]
        floors = np.full(len(part), floor, np.int32)
        if len(starts):
            np.minimum(np.minimum.accumulate(starts), floor, out=floors[: len(starts)])
            floors[len(starts) :] = floors[len(starts) - 1]
        skipped = max(0, start - at)
        if len(rise := sums[1 + skipped :] - floors[skipped:]):
            last = skipped + int(rise.argmax())
            if not best or rise[last - skipped] > best[0]:
                first = _last_place(starts[: last + 1], floors[last], at, lowest)
                best = int(rise[last - skipped]), first, at + last + 1
        total, floor = int(sums[-1]), int(floors[-1])
        if at + _PART < len(savings):
            lowest = _last_place(starts, floor, at, lowest)
    assert best
    return best


def _last_place(sums: NDArray[np.int32], value: int, offset: int, otherwise: int) -> int:
    places = (sums == value).nonzero()[0]
    return offset + int(places[-1]) if len(places) else otherwise


class _Index:
    """Of hashes. Some are lost to collisions, which their neighbours make up for."""

    def __init__(self, known: NDArray[np.uint64], unique: bool) -> None:
        self._known, self._bits = known, len(known).bit_length() + 1
        slots, numbers = self._slots(known), np.arange(len(known), dtype=np.int32)
        self._table = np.full(1 << self._bits, -1, np.int32)
        self._table[slots[::-1]] = numbers[::-1]  # the first occurrence wins, since most follows it
        if unique:
            winners = self._table[slots]
            self._table[slots[(winners != numbers) & (known[winners] == known)]] = -1

    def _slots(self, values: NDArray[np.uint64]) -> Numbers:
        return (values >> (64 - self._bits)).view(np.int64)

    def find(self, wanted: NDArray[np.uint64]) -> tuple[Indices, Numbers]:
        numbers = self._table[self._slots(wanted)]
        hits = np.flatnonzero((self._known[numbers] == wanted) & (numbers >= 0))
        return hits, numbers[hits].astype(np.int64)


def _namesakes(old: elf.Elf, new: elf.Elf) -> Iterator[Offer]:
    """The starts and ends of the sections that both files have."""
    before = {section.name: section for section in old.sections}
    for section in new.sections:
        if was := before.get(section.name):
            yield was.start - section.start, section.start, min(section.end, section.start + 256)
            if was.end - was.start != section.end - section.start:
                yield was.end - section.end, max(section.start, section.end - 256), section.end


def match(old: bytes, new: bytes, codec: int, start: int = 0) -> tuple[Numbers, Numbers]:
    """The bounds and shifts of the copies that come closest to `new`, which is not empty.

    `start` is where it would lie in `old` if nothing had moved.
    """
    if not old:
        return np.array([0, len(new)]), np.array([LITERAL])
    old_files, new_files = list(elf.find(old)), list(elf.find(new))
    matcher = _Matcher(normalize.view(old, old_files, codec), normalize.view(new, new_files, codec))
    rounds = [iter([(start, 0, 64), (len(old) - len(new), len(new) - 64, len(new))])]
    if len(old_files) == len(new_files) == 1:
        rounds.append(_namesakes(old_files[0], new_files[0]))
    # Each round looks at what the ones before have left.
    finest = 1 << (len(old) >> 22).bit_length() // 2
    rounds += [
        matcher.anchors(32, 16),
        matcher.anchors(16, 4),
        matcher.anchors(8, finest),
        matcher.anchors(32, 16, unique=False),
        matcher.neighbours(),
    ]
    for offers in rounds:
        for offer in offers:
            matcher.offer(*offer)
    return matcher.steps()
