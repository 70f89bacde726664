"""A file as matching sees it: without what changes when things merely move, since tables mend that."""

import zlib

import numpy as np
from numpy.typing import NDArray

from abupdate.build.deltas import elf
from abupdate.delta import references
from abupdate.delta.references import Words

Bytes = NDArray[np.uint8]

_PAGE = 4096
# The top bytes of arm64's commonest instructions. They start half of the words in code, and few elsewhere.
_COMMON = np.isin(np.arange(256), [0x91, 0x94, 0x97, 0xA9, 0xAA, 0xB9, 0xD5, 0xF9])


def is_opaque(files: list[elf.Elf]) -> bool:
    """Whether a file is neither ELF nor an archive of them. A kernel's image has one or two inside."""
    return not files or (files[0].start > 0 and len(files) < 4)


def code_in(data: bytes) -> list[tuple[int, int]]:
    """The stretches that look like arm64 code."""
    pages = len(data) // _PAGE
    tops = np.frombuffer(data, np.uint8, pages * _PAGE)[3::4]
    is_code = _COMMON[tops].reshape(pages, _PAGE // 4).sum(1) > _PAGE // 20
    edges = [int(page) * _PAGE for page in np.flatnonzero(np.diff(is_code, prepend=False, append=False))]
    return list(zip(edges[::2], edges[1::2], strict=True))


def view(data: bytes, files: list[elf.Elf]) -> Bytes:
    result = np.frombuffer(data, np.uint8).copy()

    def rows(start: int, end: int, size: int) -> Words:
        return np.ndarray(((end - start) // size, size // 4), "<u4", result, start)

    for start, end in code_in(data) if is_opaque(files) else []:
        _blank_code(rows(start, end, 4)[:, 0])
    for file in files:
        # Numbers of symbols and offsets of names shift, so a hash of the name stands for them.
        names = {}
        for number, section in enumerate(file.sections):
            if section.type in elf.SYMBOLS and section.link < len(file.sections):
                symbols = rows(section.start, section.end, elf.RECORD)
                names[number] = _name_hashes(data, file.sections[section.link], symbols[:, 0])
                symbols[:, 0] = names[number][:-1]
                symbols[1:, 2] = np.diff(symbols[:, 2])
        for section in file.sections:
            if section.is_code and file.arm64 and file.linked:
                _blank_code(rows(section.start, section.end, 4)[:, 0])
            elif section.type == elf.RELOCATIONS:
                relocations = rows(section.start, section.end, elf.RECORD)
                relocations[1:, 0] = np.diff(relocations[:, 0])
                relocations[:, 1] = np.roll(relocations[:, 0], 1)
                if not file.linked and section.link in names:
                    relocations[:, 3] = names[section.link].take(relocations[:, 3], mode="clip")
                relocations[:, 4] = 0
    return result


def _name_hashes(data: bytes, strings: elf.Section, offsets: Words) -> Words:
    """With one more at the end, for symbols that do not exist. Compilers number some names anew each time."""
    starts = (strings.start + offset for offset in map(int, offsets))
    names = (data[start : start + 128].partition(b"\0")[0].rstrip(b"0123456789") for start in starts)
    return np.array([*(zlib.crc32(name) & 0xFFFF for name in names), 0], np.uint32)


def _blank_code(words: Words) -> None:
    calls, pages, users, _ = references.instructions(words)
    words[calls] &= 0xFC000000
    words[pages] &= 0x9F00001F
    words[users] &= 0xFFC003FF
