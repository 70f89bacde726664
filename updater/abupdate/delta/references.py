"""The 32-bit words of a file that refer to something, and what becomes of them when that moves.

A patch has tables that say how far things have moved, so one row corrects every call of a function.
All arithmetic wraps at 32 bits. These rules are part of the format: changing one takes a new codec name.
"""

from collections.abc import Callable
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Words = NDArray[np.uint32]
Keys = NDArray[np.uint32] | NDArray[np.uint64]
Indices = NDArray[np.intp]


class Kind(IntEnum):
    VALUE = 0  # an address, an index or a checksum
    PLACE = 1  # one of a rising column, in which neighbours change alike
    QUALIFIED = 2  # an offset into whatever the word before it names
    RELATIVE = 3  # an address, less the word's own
    FRAMES = 4  # an .eh_frame section
    ARM64 = 5  # instructions
    BTF = 6  # the descriptions of types in Linux and its modules
    BASED = 7  # an address, less that of the table which holds it
    HANDLERS = 8  # in an .eh_frame section, the offsets of exception tables
    OBJECTS = 9  # in Python's bytecode, the numbers of earlier objects
    LINES = 10  # there, the first line of each function

    @property
    def codec(self) -> int:
        """The first that has it."""
        return 1 if self < Kind.BASED else 2


class References(NamedTuple):
    which: Indices | slice
    keys: Keys  # what each refers to
    moved: Callable[[Words], Words]  # the words, once each key has moved by an amount


def find(kind: Kind, words: Words, before: Words, old: Words, new: Words) -> References:
    """`before` has each word's predecessor in the file; `old` and `new` have its two addresses."""
    if kind is Kind.ARM64:
        return _in_code(words, old, new)
    if kind is Kind.BTF:
        return _in_types(words)
    if kind is Kind.FRAMES:
        return _in_frames(words, old, new)
    if kind in (Kind.OBJECTS, Kind.LINES):
        which = in_bytecode(words)[kind is Kind.LINES]
        return References(which, words[which], lambda by: words[which] + by)
    if kind in (Kind.RELATIVE, Kind.HANDLERS):
        # Within 64 MiB, and not a small number.
        is_offset = (words + (1 << 26) < 1 << 27) & (words + 16 > 4096)
        which = (is_offset & follows_augmentation(words) if kind is Kind.HANDLERS else is_offset).nonzero()[0]
        targets = words[which] + old[which]
        return References(which, targets, lambda by: targets + by - new[which])
    if kind is Kind.BASED:
        return References(slice(None), words + old, lambda by: words + old + by - new)
    keys: Keys = words
    if kind is Kind.PLACE:
        keys = new >> np.uint32(2)
    elif kind is Kind.QUALIFIED:
        keys = before.astype(np.uint64) << np.uint64(32) | words
    return References(slice(None), keys, lambda by: words + by)


def follows_augmentation(words: Words) -> NDArray[np.bool_]:
    """In .eh_frame, read a byte off: after the high bytes of a function's size, and a length of 4 or 8."""
    before = np.concatenate([np.zeros(1, np.uint32), words[:-1]]) >> 16
    return np.asarray((before == 0x0400) | (before == 0x0800))


def in_bytecode(words: Words) -> tuple[Indices, Indices]:
    """The numbers of objects, and those of lines. `words` has one that starts at each byte."""
    small = (words[5:-9] < 1 << 16).nonzero()[0] + 5

    def byte(offset: int) -> NDArray[np.uint8]:
        return words[small + offset].astype(np.uint8)

    # A line follows a name or its number, and comes before the table of further lines.
    is_line = ((byte(-1) != 0) | (byte(-5) == ord("r"))) & (byte(4) & 127 == ord("s")) & (byte(9) >= 128)
    is_line &= (words[small + 5] < 1 << 16) & (words[small] > 0)
    return small[(byte(-1) == ord("r")) & ~is_line], small[is_line]


def _in_frames(words: Words, old: Words, new: Words) -> References:
    """A record has the distance back to its CIE, then the negative offset of its function."""
    cies = (words[1:] >> 26 == 63).nonzero()[0]
    functions = cies + 1
    targets = np.concatenate([old[functions] + words[functions], old[cies] - words[cies]])

    def moved(by: Words) -> Words:
        function, cie = np.split(targets + by, 2)
        return np.concatenate([function - new[functions], new[cies] - cie])

    return References(np.concatenate([functions, cies]), targets, moved)


def _signed(field: NDArray[np.integer[Any]], bits: int) -> Words:
    return ((field << (32 - bits)).view(np.int32) >> (32 - bits)).view(np.uint32)


def instructions(words: Words) -> tuple[Indices, Indices, Indices, Indices]:
    """Each B or BL; each ADRP; the first ADD, load or store that uses an ADRP's page; and which ADRP's."""
    calls = (words & 0x7C000000 == 0x14000000).nonzero()[0]
    pages = (words & 0x9F000000 == 0x90000000).nonzero()[0]
    users = ((words & 0xFFC00000 == 0x91000000) | (words & 0x3B000000 == 0x39000000)).nonzero()[0]
    # Sorted by register and then by place, a user comes straight after its ADRP.
    events = np.concatenate(
        [
            (words[pages] & 31).astype(np.int64) << 32 | pages << 1,
            (words[users] >> 5 & 31).astype(np.int64) << 32 | users << 1 | 1,
        ]
    )
    events.sort()
    within_64 = events[1:] - events[:-1] <= 2 * 64 + 1
    pairs = ((events[:-1] & 1 < events[1:] & 1) & within_64).nonzero()[0]
    places = events >> 1 & 0x7FFFFFFF
    return calls, pages, places[pairs + 1], pages.searchsorted(places[pairs])


def _in_code(words: Words, old: Words, new: Words) -> References:
    calls, pages, users, owners = instructions(words)
    call, page, user = words[calls], words[pages], words[users]
    call_keys = old[calls] + (_signed(call, 26) << 2)
    page_keys = ((old[pages] >> 12) + _signed(page >> 3 & 0x1FFFFC | page >> 29 & 3, 21)) << 12
    # A load or store counts in units of its size, and ADD in bytes.
    scale = np.where(user >> 24 == 0x91, 0, np.where(user & 0x04800000 == 0x04800000, 4, user >> 30))
    page_keys[owners] += (user >> 10 & 0xFFF) << scale
    keys = np.concatenate([call_keys, page_keys, page_keys[owners]])

    def moved(by: Words) -> Words:
        to_call, to_page, to_use = np.split(keys + by, [len(calls), len(calls) + len(pages)])
        distance = (to_page >> 12) - (new[pages] >> 12)
        return np.concatenate(
            [
                call & 0xFC000000 | (to_call - new[calls]) >> 2 & 0x3FFFFFF,
                page & 0x9F00001F | (distance & 3) << 29 | (distance & 0x1FFFFC) << 3,
                user & 0xFFC003FF | (to_use & 0xFFF) >> scale << 10,
            ]
        )

    return References(np.concatenate([calls, pages, users]), keys, moved)


# For each kind of BTF record, its own words and those of each member: n is a name, and t a type.
_RECORDS = [
    ("...", ""),
    ("n...", ""),  # integer
    ("n.t", ""),  # pointer
    ("n..tt.", ""),  # array
    *[("n..", "nt.")] * 2,  # structure, union
    ("n..", "n."),  # enumeration
    ("n..", ""),  # forward declaration
    *[("n.t", "")] * 5,  # typedef, volatile, const, restrict, function
    ("n.t", "nt"),  # prototype
    ("n.t.", ""),  # variable
    ("n..", "t.."),  # section
    ("n..", ""),  # float
    ("n.t.", ""),  # tag of a declaration
    ("n.t", ""),  # tag of a type
    ("n..", "n.."),  # 64-bit enumeration
]
_OWN, _MEMBER = np.array([[len(own), len(member)] for own, member in _RECORDS], np.uint32).T
_ROLES = np.array(
    [[".tn".index(role) for role in (own + member * 3).ljust(9, ".")[:9]] for own, member in _RECORDS],
    np.uint8,
)


def _in_types(words: Words) -> References:
    """Records are told by their second word and by following one another, so any stretch will do."""
    info = words[1:] & 0x7FFFFFFF
    starts = ((info & 0xFF0000 == 0) & (info - (1 << 24) < (len(_RECORDS) - 1) << 24)).nonzero()[0]
    kinds = info[starts] >> 24
    ends = np.minimum(starts + _OWN[kinds] + _MEMBER[kinds] * (info[starts] & 0xFFFF), len(words))
    for strict in (False, True):
        begun, reached = np.zeros((2, len(words) + 1), np.bool_)
        begun[starts] = begun[-1] = reached[ends] = reached[starts[:1]] = True
        kept = begun[ends] & reached[starts] if strict else begun[ends]
        starts, ends, kinds = starts[kept], ends[kept], kinds[kept]
    if not len(starts):
        return References(starts, words[:0], lambda by: by)
    sizes = np.concatenate([starts[1:], [len(words)]]) - starts
    slots = np.arange(starts[0], len(words)) - starts.repeat(sizes)
    roles = _ROLES[kinds.repeat(sizes), np.minimum(slots, (slots + 3) % 6 + 3)]
    found = roles.nonzero()[0]
    which = found + starts[0]
    chosen = words[which]
    # Names and types are numbered apart.
    return References(which, chosen | (roles[found] >> 1).astype(np.uint32) << 31, lambda by: chosen + by)
