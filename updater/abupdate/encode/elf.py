"""The sections of the 64-bit little-endian ELF files in a file: itself, or those of an archive."""

import struct
from collections.abc import Iterator
from typing import NamedTuple

SYMBOLS = (2, 11)
RELOCATIONS = 4
POINTERS = (b".data", b".data.rel.ro", b".got", b".got.plt", b".init_array", b".PyRuntime")
RECORD = 24  # bytes, of a symbol and of a relocation
_MAGIC = b"\x7fELF\2\1\1"
_NO_BITS = 8
_EXECUTABLE = 4
_OBJECT, _AARCH64 = 1, 183
_SECTION = struct.Struct("<IIQQQQI20x")


class Section(NamedTuple):
    name: bytes
    type: int
    flags: int
    start: int
    end: int
    link: int
    address: int

    @property
    def is_code(self) -> bool:
        return bool(self.flags & _EXECUTABLE)


class Elf(NamedTuple):
    start: int
    linked: bool  # otherwise an object, such as a kernel module
    arm64: bool
    headers: tuple[int, int]  # where the table of sections starts and ends
    sections: list[Section]

    def named(self, *names: bytes) -> list[Section]:
        return [section for section in self.sections if section.name in names]

    @property
    def origin(self) -> int:
        """Where address 0 would lie, going by the code."""
        code = (section.start - section.address for section in self.sections if section.is_code)
        return next(code, self.start) if self.linked else self.start


def find(data: bytes) -> Iterator[Elf]:
    at = 0
    while (start := data.find(_MAGIC, at)) >= 0:
        at = start + 1
        try:
            elf = _parse(data, start)
        except (struct.error, IndexError, OverflowError):
            continue
        if all(section.end <= len(data) for section in elf.sections):
            at = max(at, elf.headers[1])
            yield elf


def _parse(data: bytes, start: int) -> Elf:
    kind, machine, table, count, names = struct.unpack_from("<16xHH20xQ12xHH", data, start)
    table += start
    rows = [_SECTION.unpack_from(data, table + _SECTION.size * number) for number in range(count)]
    strings = start + rows[names][4]
    sections = [
        Section(
            data[strings + name : strings + name + 64].partition(b"\0")[0],
            type,
            flags,
            start + offset * (type != _NO_BITS),
            start + (offset + size) * (type != _NO_BITS),
            link,
            address,
        )
        for name, type, flags, address, offset, size, link in rows
    ]
    return Elf(start, kind != _OBJECT, machine == _AARCH64, (table, table + _SECTION.size * count), sections)
