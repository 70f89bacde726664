"""Which card has had which row of a sheet: a line of JSON for each, which no spreadsheet saves over."""

import fcntl
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from abupdate import parsing
from abupdate.errors import Code, Error
from abupdate.host import caller

_SUFFIX = ".provisioned"
Record = dict[str, str]


def _records(path: Path, data: bytes) -> list[Record]:
    records = []
    for number, line in enumerate(parsing.all_lines(data, path), 1):
        if not line.strip():
            continue
        try:
            record = json.loads(line)
            is_sound = all(isinstance(record[key], str) and record[key] for key in ("device_id", "card"))
        except (ValueError, KeyError, TypeError):
            is_sound = False
        if not is_sound:
            raise Error(
                f"{path}, line {number} is damaged",
                hint="Correct it. Deleting it frees its row, so do that only if no card has that row.",
                code=Code.INVALID_ARGUMENT,
            )
        records.append(record)
    return records


def _loosely(device_id: str) -> str:
    """The same for two IDs of which a spreadsheet may have made one from the other, as 7 from 007."""
    return re.sub(r"^0+(?=\d+$)", "", device_id.lower())


def _taken(problem: str, hint: str) -> Error:
    return Error(problem, hint=hint, code=Code.ALREADY_EXISTS)


class Ledger:
    def __init__(self, path: Path, file: BinaryIO) -> None:
        self.path, self._file = path, file
        self._records = _records(path, file.read())
        self.cards = {record["device_id"]: record["card"] for record in self._records}

    def check_is_free(self, device_id: str, hostname: str) -> None:
        """Raises if the row has been given out under another ID, or from a copy of the sheet."""
        for record in self._records:
            had = record["device_id"]
            if _loosely(had) == _loosely(device_id) or (hostname and record.get("hostname") == hostname):
                raise _taken(
                    f"the row of {device_id} seems to have gone to a card already, as {had}",
                    f"Give the row that ID again. If that card is lost, delete its line in {self.path}.",
                )
        for other in sorted(set(self.path.parent.glob(f"*{_SUFFIX}")) - {self.path}):
            if any(record["device_id"] == device_id for record in _records(other, other.read_bytes())):
                raise _taken(
                    f"{device_id} has been given to a card already, says {other}",
                    f"If the sheet was copied or renamed, add that file's lines to {self.path.name}. "
                    "If these are other devices, give the sheet a folder of its own.",
                )

    def add(self, record: Record) -> None:
        for other in self._records:
            if other.get("machine_id") == record["machine_id"]:
                raise _taken(
                    f"this card has the machine ID of {other['device_id']}, "
                    "so both are copies of one that had booted",
                    "Flash the built image.",
                )
        # Bytes that are added to UTF-16 would damage it.
        self._file.seek(0)
        if b"\0" in (data := self._file.read()):
            raise Error(f"{self.path} is not UTF-8", hint=parsing.HOW_TO_SAVE, code=Code.INVALID_ARGUMENT)
        start = b"" if data[-1:] in b"\n" else b"\n"
        self._file.write(start + json.dumps(record).encode() + b"\n")
        self._file.flush()
        os.fsync(self._file.fileno())


def path_for(sheet: Path) -> Path:
    return sheet.resolve().with_name(f"{sheet.resolve().name}{_SUFFIX}")


@contextmanager
def ledger_of(sheet: Path) -> Iterator[Ledger]:
    """Stations that share the sheet take turns."""
    path = path_for(sheet)
    with path.open("a+b") as file:
        caller.give(path)
        fcntl.flock(file, fcntl.LOCK_EX)
        file.seek(0)
        yield Ledger(path, file)
