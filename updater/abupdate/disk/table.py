"""The partition table."""

import json
import os
import re
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from abupdate import log
from abupdate.errors import Code, Error
from abupdate.process import Argument, run
from abupdate.progress import format_size

SECTOR = 512


class Partition(NamedTuple):
    number: int
    offset: int
    size: int
    type: str


def _check_copy(disk: Path) -> None:
    """Raises if this is an abupdate disk that was copied to where its table is not valid."""
    with log.ignoring(f"reading {disk}", OSError, struct.error), disk.open("rb") as file:
        start, size = file.read(4 * SECTOR), file.seek(0, os.SEEK_END)
        magic, last_sector = struct.unpack_from("<8s24xQ", start, SECTOR)
        if magic != b"EFI PART" or not all(name.encode("utf-16-le") in start for name in ("esp", "state")):
            return
        sector = int(run("blockdev", "--getss", disk).stdout) if disk.is_block_device() else SECTOR
        if sector != SECTOR:
            raise Error(
                f"{disk} has sectors of {sector} bytes, and the image on it was made for sectors of {SECTOR}",
                hint=f"Use a disk, or a USB adapter, that has logical sectors of {SECTOR} bytes.",
                code=Code.NOT_A_DEVICE,
            )
        if (missing := (last_sector + 1) * SECTOR - size) > 0:
            raise Error(
                f"{disk} is an abupdate disk that is cut short: it lacks the last {format_size(missing)} "
                f"of {format_size(size + missing)}",
                hint="Copy it whole, to a card that is large enough. Or flash the built image.",
                code=Code.NOT_A_DEVICE,
            )


def read(disk: Path, sfdisk: Sequence[Argument] = ("sfdisk",)) -> dict[str, Partition]:
    """The partitions of an abupdate disk, by name."""
    result = run(*sfdisk, "--json", "--", disk, check=False)
    # sfdisk may put a remark on a damaged table before its JSON.
    _, brace, rest = result.stdout.partition(b"{")
    table = json.loads(brace + rest)["partitiontable"] if brace and not result.returncode else {}
    rows = table.get("partitions", [])
    sector = table.get("sectorsize", SECTOR)
    found = {
        row.get("name", ""): Partition(
            int(re.split(r"\D", row["node"])[-1]), row["start"] * sector, row["size"] * sector, row["type"]
        )
        for row in rows
    }
    if not {"esp", "state", "data"} <= found.keys():
        _check_copy(disk)
        hint = "Name a whole card, or an image that 'abupdate build' made, uncompressed and complete."
        raise Error(f"{disk} is not an abupdate disk", hint=hint, code=Code.NOT_A_DEVICE)
    if len(found) != len(rows):
        raise Error(
            f"{disk} has two partitions of one name",
            hint="Rename the one that was added.",
            code=Code.NOT_A_DEVICE,
        )
    return found
