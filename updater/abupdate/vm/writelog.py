"""Reading the log of a machine's writes, which QEMU keeps in the format of Linux's dm-log-writes."""

import struct
from pathlib import Path

from abupdate.errors import Code, Error

Write = tuple[int, bytes]  # offset and data

_SUPERBLOCK = struct.Struct("<QQQI")  # magic, version, number of entries, sector size
_ENTRY = struct.Struct("<QQQ")  # sector, number of sectors, flags
_MAGIC = 0x6A736677736872
_FLUSH, _DISCARD = 1, 4


def read(path: Path) -> list[list[Write]]:
    """The writes between one flush and the next. Discards are left out, since a card may ignore them."""
    epochs: list[list[Write]] = [[]]
    with path.open("rb") as log:
        magic, _, count, sector = _SUPERBLOCK.unpack(log.read(_SUPERBLOCK.size).ljust(_SUPERBLOCK.size))
        if magic != _MAGIC:
            raise Error(
                f"{path} is not a log of writes",
                hint="Cut the machine's power before reading it.",
                code=Code.INVALID_ARGUMENT,
            )
        log.seek(sector)
        for _ in range(count):
            first, sectors, flags = _ENTRY.unpack_from(log.read(sector))
            if sectors and not flags & _DISCARD:
                epochs[-1].append((first * sector, log.read(sectors * sector)))
            if flags & _FLUSH and epochs[-1]:
                epochs.append([])
    return [epoch for epoch in epochs if epoch]
