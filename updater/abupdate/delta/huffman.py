"""Taking the blocks of a deflate stream (RFC 1951) apart into literals and matches, and joining them."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from abupdate.delta.patch import Numbers, Read

_END, _LONGEST_HEAD, _WINDOW = 256, 600, 8192
_ORDER = (16, 17, 18, 0, 8, 7, 9, 6, 10, 5, 11, 4, 12, 3, 13, 2, 14, 1, 15)
_FIXED: tuple[Numbers, Numbers] = np.repeat([8, 9, 7, 8], [144, 112, 24, 8]), np.full(32, 5)
# For each symbol, its number of extra bits and the lowest length or distance that it stands for.
_LENGTH_BITS = np.r_[np.zeros(261, np.int64), np.arange(6).repeat(4), 0, 0, 0]
_LENGTHS = np.r_[np.ones(257, np.int64), 3, 3 + np.cumsum(1 << _LENGTH_BITS[257:284]), 258, 259, 259]
_DISTANCE_BITS = np.r_[0, 0, np.arange(15).repeat(2)]
_DISTANCES = np.r_[1, 1 + np.cumsum(1 << _DISTANCE_BITS[:-1])]
_REVERSED = np.arange(1 << 15).reshape((2,) * 15).T.ravel()


class Tokens(NamedTuple):
    """A literal has the length 1 and the distance 0."""

    lengths: Numbers
    distances: Numbers


class Head(NamedTuple):
    """What comes before a block's tokens."""

    bits: int
    size: int  # in bits
    codes: tuple[Numbers, Numbers] | None  # the size of each symbol's code; None for a stored block

    @classmethod
    def parse(cls, bits: int) -> "Head":
        kind, size = bits >> 1 & 3, 3
        codes = _FIXED if kind else None
        if kind == 2:
            size, codes = _dynamic_codes(bits)
        return cls(bits & (1 << size) - 1, size, codes)


def _starts(sizes: Numbers) -> tuple[Numbers, Numbers, Numbers]:
    """The symbols in use, by rising code; each one's first 15 bits; and how many such it has."""
    symbols = np.argsort(sizes, kind="stable")[np.count_nonzero(sizes == 0) :]
    spans = 1 << 15 - sizes[symbols]
    return symbols, np.cumsum(spans) - spans, spans


def _decoder(sizes: Numbers) -> Numbers:
    """For the next 15 bits, the symbol that they start with."""
    symbols, _, spans = _starts(sizes)
    table = np.zeros(1 << 15, np.int64)
    table[: spans.sum()] = symbols.repeat(spans)
    return table.take(_REVERSED)


def _encoder(sizes: Numbers) -> Numbers:
    symbols, starts, _ = _starts(sizes)
    codes = np.zeros(len(sizes), np.int64)
    codes[symbols] = _REVERSED[starts]
    return codes


def _dynamic_codes(bits: int) -> tuple[int, tuple[Numbers, Numbers]]:
    literals, distances, count = 257 + (bits >> 3 & 31), 1 + (bits >> 8 & 31), 4 + (bits >> 13 & 15)
    own = np.zeros(len(_ORDER), np.int64)
    own[list(_ORDER[:count])] = [bits >> 17 + 3 * number & 7 for number in range(count)]
    table, widths, at = [*map(int, _decoder(own)[:128])], [*map(int, own)], 17 + 3 * count
    sizes: list[int] = []
    while len(sizes) < literals + distances:
        at += widths[symbol := table[bits >> at & 127]]
        if symbol < 16:
            sizes.append(symbol)
        else:
            extra, least = ((2, 3), (3, 3), (7, 11))[symbol - 16]
            sizes += [sizes[-1] if symbol == 16 else 0] * (least + (bits >> at & (1 << extra) - 1))
            at += extra
    first, second = sizes[:literals], sizes[literals:]
    return at, (np.array(first + [0] * (288 - literals)), np.array(second + [0] * (32 - len(second))))


def _tokens(read: Read, at: int, codes: tuple[Numbers, Numbers]) -> tuple[Tokens, int]:
    """Also returns the bit after them. NumPy decodes at every bit; Python only steps from token to token."""
    symbols, far = map(_decoder, codes)
    widths = np.where(symbols == _END, 0, (codes[0] + _LENGTH_BITS)[symbols]).astype(np.uint8)
    far_widths, is_match = (codes[1] + _DISTANCE_BITS)[far].astype(np.uint8), symbols > _END
    found = []
    while True:
        if not (data := read(at >> 3, _WINDOW + 8)):
            raise ValueError("a deflate stream is cut short")
        eights: Numbers = np.ndarray(min(len(data), _WINDOW), "<i8", data + bytes(8), 0, (1,))
        ahead = (eights[:, None] >> np.arange(8)).ravel()
        first = widths.take(low := ahead & 0x7FFF)
        steps = (first + far_widths.take(ahead >> first & 0x7FFF) * is_match.take(low)).tobytes() + bytes(48)
        place, places = at & 7, []
        while step := steps[place]:
            places.append(place)
            place += step
        found.append(ahead[places])
        at += place - (at & 7)
        if place < len(ahead):
            break
    bits = np.concatenate(found)
    symbol = symbols[bits & 0x7FFF]
    lengths = _LENGTHS[symbol] + (bits >> codes[0][symbol] & (1 << _LENGTH_BITS[symbol]) - 1)
    bits >>= widths[bits & 0x7FFF]
    other = far[bits & 0x7FFF]
    distances = _DISTANCES[other] + (bits >> codes[1][other] & (1 << _DISTANCE_BITS[other]) - 1)
    return Tokens(lengths, distances * (symbol > _END)), at + int(codes[0][_END])


def blocks(read: Read) -> Iterator[tuple[Head, Tokens]]:
    """Of a stream that zlib accepts. A stored block is all literals."""
    at = 0
    while True:
        head = Head.parse(int.from_bytes(read(at >> 3, _LONGEST_HEAD), "little") >> (at & 7))
        at += head.size
        if head.codes:
            tokens, at = _tokens(read, at, head.codes)
        else:
            size = int.from_bytes(read(start := -(-at // 8), 2), "little")
            tokens, at = Tokens(np.ones(size, np.int64), np.zeros(size, np.int64)), 8 * (start + 4 + size)
        yield head, tokens
        if head.bits & 1:
            return


class Encoder:
    def __init__(self) -> None:
        self._bits = self._size = 0  # of the byte that is not full yet

    def _put(self, bits: int, size: int) -> bytes:
        bits, size = self._bits | bits << self._size, self._size + size
        self._bits, self._size = bits >> (size & ~7), size & 7
        return bits.to_bytes(size // 8 + 1, "little")[:-1]

    def finish(self) -> bytes:
        return self._put(0, -self._size % 8)

    def block(self, head: Head, tokens: Tokens, plain: bytes) -> bytes:
        start = self._put(head.bits, head.size)
        if not head.codes:
            sizes = len(plain) | (len(plain) ^ 0xFFFF) << 16
            return start + self.finish() + sizes.to_bytes(4, "little") + plain
        (own, far), is_match = head.codes, np.r_[tokens.distances > 0, False]
        lengths, distances = np.r_[tokens.lengths, 1], np.r_[tokens.distances, 0]
        literals = np.frombuffer(plain + b"\0", np.uint8)[np.cumsum(lengths) - lengths]
        symbols = np.where(is_match, _LENGTHS.searchsorted(lengths, "right") - 1, literals)
        symbols[-1] = _END
        other = _DISTANCES.searchsorted(distances, "right") - 1
        widths = own[symbols] + _LENGTH_BITS[symbols]
        bits = _encoder(own)[symbols] | lengths - _LENGTHS[symbols] << own[symbols]
        bits |= (_encoder(far)[other] | distances - _DISTANCES[other] << far[other]) * is_match << widths
        widths += (far[other] + _DISTANCE_BITS[other]) * is_match
        places = np.cumsum(widths) - widths
        # A token has at most 48 bits, so one starts in each word of 64, and none spans three.
        firsts = np.flatnonzero(np.diff(places >> 6, prepend=-1))
        words = np.r_[np.bitwise_or.reduceat(bits << (places & 63), firsts), 0]
        words[1:] |= np.bitwise_or.reduceat(bits >> 1 >> 63 - (places & 63), firsts)
        return start + self._put(int.from_bytes(words.astype("<i8").tobytes(), "little"), int(widths.sum()))
