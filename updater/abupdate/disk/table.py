"""The partition table."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from abupdate.errors import Code, Error
from abupdate.process import Argument, run

SECTOR = 512


class Partition(NamedTuple):
    number: int
    offset: int
    size: int
    type: str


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
        hint = "Name a whole card, or an image that 'abupdate build' made, uncompressed and complete."
        raise Error(f"{disk} is not an abupdate disk", hint=hint, code=Code.NOT_A_DEVICE)
    if len(found) != len(rows):
        raise Error(
            f"{disk} has two partitions of one name",
            hint="Rename the one that was added.",
            code=Code.NOT_A_DEVICE,
        )
    return found
