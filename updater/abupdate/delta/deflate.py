"""Making the very bytes of a deflate stream again, from its plain content.

If zlib has made it, its level is enough. For any other deflater, a recipe has the heads of the blocks,
and those literals and matches that zlib would have chosen otherwise.
"""

import io
import struct
import zlib
from collections.abc import Callable, Iterator
from functools import cache

import numpy as np

from abupdate.delta import huffman
from abupdate.delta.huffman import Head, Tokens
from abupdate.delta.patch import Numbers, Read

Take = Callable[[int], bytes]  # the next bytes of a stream

# A method is zlib's level, with these flags.
LEVEL, LARGE_TABLES, RECIPE = 15, 16, 32

_STEP, _HISTORY = 64 * 1024, 32 * 1024
# A recipe deals in segments: whole blocks with about so much plain content, and at most so much.
_SEGMENT, _LONGEST = 512 * 1024, 16 * 1024**2
_MOST_TOKENS = 1 << 20
_COUNTS, _BLOCK = struct.Struct("<II"), struct.Struct("<IH")


def _compressor(method: int, history: bytes = b"") -> "zlib._Compress":
    options = method & LEVEL, zlib.DEFLATED, -15, 9 if method & LARGE_TABLES else 8, zlib.Z_DEFAULT_STRATEGY
    return zlib.compressobj(*options, history) if history else zlib.compressobj(*options)


@cache
def has_the_usual_zlib() -> bool:
    """Replacements such as zlib-ng choose other matches."""
    sample = b" ".join(b"%x" % (number**3 % 4093) for number in range(3000))
    return zlib.crc32(b"".join(zlib.compress(sample, level) for level in (1, 6, 9))) == 0xC92CBA21


def inflate(read: Read) -> Iterator[tuple[bytes, int]]:
    """The plain content in parts, each with the stored bytes that have been used so far."""
    inflater, at = zlib.decompressobj(-15), 0
    while not inflater.eof:
        data = read(at, _STEP)
        plain = inflater.decompress(data, 4 * _STEP)
        if not data and not plain and not inflater.eof:
            raise ValueError("a deflate stream is cut short")
        at += len(data) - len(inflater.unused_data if inflater.eof else inflater.unconsumed_tail)
        yield plain, at


def _predict(method: int, history: bytes, plain: bytes) -> tuple[Numbers, Tokens]:
    """zlib's tokens, after the place of each."""
    compressor = _compressor(method, history)
    stored = compressor.compress(plain) + compressor.flush()
    return _joined([tokens for _, tokens in huffman.blocks(lambda at, size: stored[at : at + size])])


def _joined(parts: list[Tokens]) -> tuple[Numbers, Tokens]:
    tokens = Tokens(*map(np.concatenate, zip(*parts, strict=True)))
    return np.cumsum(tokens.lengths) - tokens.lengths, tokens


def _segments(read: Read) -> Iterator[list[tuple[Head, Tokens]]]:
    blocks, size = [], 0
    for head, tokens in huffman.blocks(read):
        blocks.append((head, tokens))
        size += int(tokens.lengths.sum())
        if size > _LONGEST or len(tokens.lengths) > _MOST_TOKENS:
            raise ValueError("a deflate block is too large")
        if size >= _SEGMENT or head.bits & 1:
            yield blocks
            blocks, size = [], 0


def _planes(*columns: tuple[Numbers, int]) -> bytes:
    """Each byte of these numbers apart, which compresses best."""
    planes = ((numbers >> 8 * byte).astype(np.uint8) for numbers, size in columns for byte in range(size))
    return b"".join(plane.tobytes() for plane in planes)


def recipe(read: Read, take: Take, method: int) -> Iterator[bytes]:
    """For each segment of a stream. `take` gives its plain content."""
    history = b""
    for blocks in _segments(read):
        sizes = [int(tokens.lengths.sum()) for _, tokens in blocks]
        places, real = _joined([tokens for _, tokens in blocks])
        expected, guess = _predict(method, history, plain := take(sum(sizes)))
        twins = expected.searchsorted(places, "right") - 1
        differs = expected[twins] != places
        differs |= (guess.lengths[twins] != real.lengths) | (guess.distances[twins] != real.distances)
        differs &= np.repeat([bool(head.codes) for head, _ in blocks], [len(t.lengths) for _, t in blocks])
        places, lengths, distances = places[differs], real.lengths[differs], real.distances[differs]
        gaps = places - np.r_[0, places + lengths][:-1]
        heads = (
            _BLOCK.pack(size, head.size) + head.bits.to_bytes(-(-head.size // 8), "little")
            for size, (head, _) in zip(sizes, blocks, strict=True)
        )
        planes = _planes((gaps, 3), (np.maximum(lengths - 3, 0), 1), (distances, 2))
        yield _COUNTS.pack(len(blocks), len(places)) + b"".join(heads) + planes
        history = (history + plain)[-_HISTORY:]


def _corrected(expected: Numbers, guess: Tokens, planes: bytes) -> tuple[Numbers, Tokens]:
    rows = np.frombuffer(planes, np.uint8).reshape(6, -1).astype(np.int64)
    distances = rows[4] | rows[5] << 8
    lengths = np.where(distances, rows[3] + 3, 1)
    ends = np.cumsum((rows[0] | rows[1] << 8 | rows[2] << 16) + lengths)
    # A token of zlib's is wrong just if it starts inside one of these.
    kept = expected >= np.r_[0, ends][(ends - lengths).searchsorted(expected, "right")]
    order = np.argsort(places := np.r_[expected[kept], ends - lengths], kind="stable")
    columns = np.r_[guess.lengths[kept], lengths], np.r_[guess.distances[kept], distances]
    return places[order], Tokens(*(column[order] for column in columns))


def _follow(steps: io.BytesIO, take: Take, method: int) -> Iterator[bytes]:
    encoder, history = huffman.Encoder(), b""
    while counts := steps.read(_COUNTS.size):
        count, wrong = _COUNTS.unpack(counts)
        heads, bounds = [], [0]
        for _ in range(count):
            size, bits = _BLOCK.unpack(steps.read(_BLOCK.size))
            heads.append(Head.parse(int.from_bytes(steps.read(-(-bits // 8)), "little")))
            bounds.append(bounds[-1] + size)
        if bounds[-1] > _LONGEST:
            raise ValueError("a deflate block is too large")
        plain = take(bounds[-1])
        places, tokens = _corrected(*_predict(method, history, plain), steps.read(6 * wrong))
        for head, start, end in zip(heads, bounds, bounds[1:], strict=False):
            own = slice(*places.searchsorted([start, end]))
            yield encoder.block(head, Tokens(tokens.lengths[own], tokens.distances[own]), plain[start:end])
        history = (history + plain)[-_HISTORY:]
    yield encoder.finish()


def deflate(take: Take, size: int, method: int, steps: bytes) -> Iterator[bytes]:
    """The stream in parts, from `size` bytes of plain content and its recipe, if it has one."""
    if method & RECIPE:
        yield from _follow(io.BytesIO(steps), take, method)
        return
    compressor = _compressor(method)
    for at in range(0, size, _STEP):
        yield compressor.compress(take(min(_STEP, size - at)))
    yield compressor.flush()
