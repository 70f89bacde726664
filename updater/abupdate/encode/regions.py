"""Where a file is likely to have references, and of which kind. A wrong guess costs only time."""

import struct
from collections.abc import Iterator

from abupdate.delta.patch import LITERAL, Copies, Region
from abupdate.delta.references import Kind
from abupdate.encode import elf, normalize

Group = list[Region]  # regions that one table may serve

# What all of a kernel's modules refer to: its types, and the checksums of its symbols.
SHARED_TABLES = _TYPES, _CHECKSUMS = range(2)
_BTF = struct.Struct("<8xII8x")
_BTF_MAGIC = b"\x9f\xeb\1\0\x18\0\0\0"
_WINDOW = 32 * 1024


def _types(data: bytes, start: int, end: int) -> Iterator[Region]:
    while (start := data.find(_BTF_MAGIC, start, max(0, end - _BTF.size))) >= 0:
        offset, size = _BTF.unpack_from(data, start)
        start += _BTF.size
        if not offset and start + size <= end:
            yield Region(Kind.BTF, start, start + size, table=_TYPES)
            start += size


def shared(data: bytes, files: list[elf.Elf]) -> Iterator[Region]:
    for section in (section for file in files if not file.linked for section in file.sections):
        if section.name == b".BTF":
            yield from _types(data, section.start, section.end)
        elif section.name == b"__versions":
            yield Region(Kind.VALUE, section.start, section.end, 64, _CHECKSUMS)


def _column(kind: Kind, sections: list[elf.Section], offset: int = 0, stride: int = 4) -> Group:
    group: Group = []
    for section in sorted(sections, key=lambda section: section.start):
        if group and group[-1].end == section.start:
            group[-1] = group[-1]._replace(end=section.end)
        elif section.start + offset < section.end:
            group.append(Region(kind, section.start + offset, section.end, stride))
    return group


def _in_elf(data: bytes, file: elf.Elf, old: elf.Elf | None, old_origin: int, codec: int) -> Iterator[Group]:
    named = file.named

    def field(kind: Kind, types: tuple[int, ...], offset: int) -> Group:
        return _column(kind, [s for s in file.sections if s.type in types], offset, elf.RECORD)

    relocations = (elf.RELOCATIONS,)
    relative = _column(Kind.ARM64, [s for s in file.sections if s.is_code and file.arm64])
    relative += _column(Kind.FRAMES, named(b".eh_frame"))
    relative += _column(Kind.HANDLERS, named(b".eh_frame"), 1) if codec > 1 and file.linked else []
    relative = [r._replace(old_origin=old_origin % 2**32, new_origin=file.origin % 2**32) for r in relative]
    if file.linked:
        indexes = zip(
            old.named(b".eh_frame_hdr") if old and codec > 1 else [], named(b".eh_frame_hdr"), strict=False
        )
        relative += (
            Region(
                Kind.BASED, index.start + 12, index.end, 4, 0, -was.address % 2**32, -index.address % 2**32
            )
            for was, index in indexes
            if index.start + 12 < index.end
        )
        # All of these hold addresses, so they share a table.
        yield [
            *relative,
            *_column(Kind.VALUE, named(*elf.POINTERS), stride=8),
            *field(Kind.VALUE, relocations, 0),
            *field(Kind.VALUE, relocations, 16),
            *field(Kind.VALUE, elf.SYMBOLS, 8),
        ]
        yield from (_column(Kind.PLACE, named(b".eh_frame_hdr"), offset, 8) for offset in (0, 4))
    else:
        yield relative
        yield field(Kind.PLACE, relocations, 0)  # where
        yield field(Kind.QUALIFIED, relocations, 16)  # addend
        yield field(Kind.QUALIFIED, elf.SYMBOLS, 8)  # value
        yield field(Kind.VALUE, elf.SYMBOLS, 4)  # section
        yield [region for region in shared(data, [file]) if region.kind is Kind.BTF]
    yield field(Kind.VALUE, relocations, 12)  # symbol
    yield field(Kind.VALUE, elf.SYMBOLS, 0)  # name
    yield [Region(Kind.PLACE, file.headers[0] + 24, file.headers[1], 64)]  # the offsets of the sections


def _in_opaque(data: bytes) -> Iterator[Group]:
    yield list(_types(data, 0, len(data)))
    yield [Region(Kind.ARM64, start, end) for start, end in normalize.code_in(data)]
    for kind, stride in ((Kind.VALUE, 8), (Kind.RELATIVE, 4), (Kind.VALUE, 4), (Kind.PLACE, 4)):
        yield [Region(kind, at, min(len(data), at + _WINDOW), stride) for at in range(0, len(data), _WINDOW)]


def own(
    data: bytes, files: list[elf.Elf], old_files: list[elf.Elf], copies: Copies, codec: int
) -> Iterator[Group]:
    bytecode = normalize.bytecode_in(data) if codec > 1 else []
    yield from ([Region(kind, *span, 1)] for span in bytecode for kind in (Kind.OBJECTS, Kind.LINES))
    if normalize.is_opaque(files) and not (bytecode and bytecode[0][0] == 2):
        yield from _in_opaque(data)
    olds = {file.start: file for file in old_files}
    for file in files:
        shift = int(copies.shifts_at(file.start, 1, 1)[0])
        shift *= bool(file.start and shift != LITERAL)
        old = olds.get(file.start + shift)
        yield from _in_elf(data, file, old, old.origin if old else file.origin + shift, codec)
