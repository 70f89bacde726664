"""A file as matching sees it: without what changes when things merely move, since tables correct that."""

import re
import zlib
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from abupdate.delta import references
from abupdate.delta.references import Words
from abupdate.encode import elf

Bytes = NDArray[np.uint8]

_PAGE = 4096
# The top bytes of arm64's commonest instructions. They start half of the words in code, and few elsewhere.
_COMMON = np.isin(np.arange(256), [0x91, 0x94, 0x97, 0xA9, 0xAA, 0xB9, 0xD5, 0xF9])
_BYTECODE = re.compile(rb"\r\n[\0-\3]\0\0\0.{8}[\xe3c]", re.S)  # PEP 552, and a code object
_LONGEST_BYTECODE = 2 * 1024**2


def bytecode_in(data: bytes) -> list[tuple[int, int]]:
    """The stretches that start as a .pyc file does. Each reaches to the next."""
    starts = [found.start() for found in _BYTECODE.finditer(data)]
    return [(start, min(end, start + _LONGEST_BYTECODE)) for start, end in pairwise([*starts, len(data)])]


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


def view(data: bytes, files: list[elf.Elf], codec: int) -> Bytes:
    result = np.frombuffer(data, np.uint8).copy()

    def rows(start: int, end: int, size: int) -> Words:
        return np.ndarray(((end - start) // size, size // 4), "<u4", result, start)

    for start, end in code_in(data) if is_opaque(files) else []:
        _blank_code(rows(start, end, 4)[:, 0])
    for start, end in bytecode_in(data) if codec > 1 else []:
        words: Words = np.ndarray(end - start - 3, "<u4", result, start, (1,))
        words[np.concatenate(references.in_bytecode(words))] = 0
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
        if file.linked:
            _blank_frames(result, file, codec)
            _name_targets(data, result, file)
    return result


def _words(data: bytes | Bytes, section: elf.Section, offset: int = 0, stride: int = 4) -> Words:
    count = max(0, (section.end - section.start - offset - 4) // stride + 1)
    return np.ndarray(count, "<u4", data, section.start + offset * bool(count), (stride,))


def _blank_frames(result: Bytes, file: elf.Elf, codec: int) -> None:
    for section in file.named(b".eh_frame"):
        words, shifted = _words(result, section), _words(result, section, 1)
        offsets = references.find(references.Kind.FRAMES, words, words, words, words).which
        if codec > 1:
            shifted[references.follows_augmentation(shifted)] = 0
        words[offsets] = 0
    for section in file.named(b".eh_frame_hdr"):
        for column in (_words(result, section, offset, 8) for offset in (12, 16)):
            column[1:] = np.diff(column)


def _name_targets(data: bytes, result: Bytes, file: elf.Elf) -> None:
    """Has a hash of what each pointer leads to stand for it, so that tables of pointers keep in step."""
    loaded = sorted((s for s in file.sections if s.address and s.start < s.end), key=lambda s: s.address)
    if not loaded or loaded[-1].address >> 31:
        return
    addresses, starts, ends = np.array([(s.address, s.start, s.end) for s in loaded]).T
    columns = [(section, 0, 8) for section in file.named(*elf.POINTERS)]
    columns += [(section, 16, elf.RECORD) for section in file.sections if section.type == elf.RELOCATIONS]
    found = []
    for column in columns:
        values = _words(data, *column).astype(np.int64)
        homes = addresses.searchsorted(values, "right") - 1
        places = values - addresses[homes] + starts[homes]
        which = np.flatnonzero((homes >= 0) & (values >= 1 << 14) & (places + 16 <= ends[homes]))
        _words(result, *column)[which] = 0
        found.append((which, places[which]))
    eights: NDArray[np.uint64] = np.ndarray(len(result) - 7, "<u8", result, 0, (1,))
    names = [(eights[at] * 31 + eights[at + 8]) * np.uint64(0x9E3779B97F4A7C15) >> 40 for _, at in found]
    for column, (which, _), name in zip(columns, found, names, strict=True):
        _words(result, *column)[which] = name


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
