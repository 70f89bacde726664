"""A CSV file with a row for each card, and the ledger of which card has had which row."""

import csv
import fcntl
import io
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, NamedTuple

from abupdate import parsing
from abupdate.build.factory.order import Secret
from abupdate.device.setup import form as forms
from abupdate.errors import Code, Error
from abupdate.host import caller

_COLUMNS = "The first row holds titles: a setting of setup.txt, file:PATH:OWNER, text:PATH:OWNER or #NOTE."


class Row(NamedTuple):
    place: str  # for messages
    settings: list[tuple[str, str]]
    texts: dict[str, str]  # by their places on the card
    files: dict[str, Path]

    @property
    def device_id(self) -> str:
        return dict(self.settings)["DeviceID"]

    def secrets(self) -> list[Secret]:
        contents = {place: text.encode() for place, text in self.texts.items()}
        contents |= {place: path.read_bytes() for place, path in self.files.items()}
        return [Secret.at(place, data) for place, data in contents.items()]


def _refusal(place: str, problem: str, hint: str) -> Error:
    return Error(f"{place}: {problem}", hint=hint, code=Code.INVALID_ARGUMENT)


def _cells(path: Path) -> Iterator[tuple[int, list[str]]]:
    """The rows that are not empty, with a spreadsheet's numbers for them."""
    if (data := path.read_bytes()).startswith((b"PK\3\4", b"\xd0\xcf\x11\xe0")):
        raise _refusal(str(path), "this is a workbook", "Save it as CSV.")
    lines = parsing.all_lines(data, path)
    # Excel separates by what the locale has, and may say so in a first line.
    named = lines.pop(0)[4] if re.fullmatch(r"sep=.", lines[0]) else ""
    delimiter = named or max(",;\t", key=next((line for line in lines if line.strip()), "").count)
    try:
        rows = list(
            csv.reader(io.StringIO("\n".join(lines)), delimiter=delimiter, skipinitialspace=True, strict=True)
        )
    except csv.Error as error:
        raise _refusal(str(path), f"it cannot be read as CSV: {error}", "Check its quotes.") from None
    return ((number, row) for number, row in enumerate(rows, 1) if any(map(str.strip, row)))


def _column(path: Path, number: int, title: str) -> tuple[str, str]:
    """Its kind, and the setting or the place. No title is quoted: in a sheet without any, it is a secret."""
    kind, _, place = title.strip().partition(":")
    if kind.lower() in ("file", "text") and place:
        return kind.lower(), place
    if name := forms.setting_named(title):
        return "setting", name
    if not title.strip() or title.strip().startswith("#"):
        return "note", title.strip()
    raise _refusal(str(path), f"the title of column {number} is unknown", _COLUMNS)


def _row(path: Path, number: int, columns: list[tuple[str, str]], cells: list[str]) -> Row:
    row = Row(f"{path}, row {number}", [], {}, {})
    for at, cell in enumerate([*cells, *[""] * (len(columns) - len(cells))]):
        kind, name = columns[at] if at < len(columns) else ("note", "")
        if (kind, name) == ("note", "") and cell.strip():
            raise _refusal(
                row.place, f"column {at + 1} has no title", "Put a cell that has a comma in quotes."
            )
        if kind != "note" and re.fullmatch(r"\d[.,]\d+E\+\d+", cell.strip()):
            raise _refusal(
                row.place, f"a spreadsheet has rounded the number in {name}", "Format the column as text."
            )
        if kind in ("file", "text") and not cell.strip():
            raise _refusal(row.place, f"there is nothing for {name}", "Fill the cell in.")
        if kind == "text":
            row.texts[name] = cell.strip()
        elif kind == "file":
            row.files[name] = path.parent / cell.strip()
        elif kind == "setting" and cell.strip():
            row.settings.append((name, cell.strip()))
    if "DeviceID" not in (given := dict(row.settings)):
        raise _refusal(row.place, "it has no DeviceID", "Each row needs one of its own.")
    if "WifiName" in given and "WifiPassword" not in given and ("setting", "WifiPassword") in columns:
        row.settings.append(("WifiPassword", ""))  # an open network
    return row


def read(path: Path) -> dict[str, Row]:
    """By their device IDs."""
    cells = _cells(path)
    columns = [_column(path, at, title) for at, title in enumerate(next(cells, (0, list[str]()))[1], 1)]
    named = [column for column in columns if column[0] != "note" and column[1] != "SSHKey"]
    if twice := next((column for column in named if named.count(column) > 1), None):
        raise _refusal(str(path), f"two columns have {twice[1]}", "Remove one.")
    if columns and ("setting", "DeviceID") not in columns:
        raise _refusal(str(path), "no column has the title DeviceID", _COLUMNS)
    rows: dict[str, Row] = {}
    for row in (_row(path, number, columns, line) for number, line in cells):
        if (earlier := rows.setdefault(row.device_id, row)) is not row:
            raise _refusal(
                row.place, f"it has the DeviceID of {earlier.place}", "Each row needs one of its own."
            )
    if not rows:
        raise _refusal(str(path), "it has no row for a card", _COLUMNS)
    return rows


class Ledger:
    """One line of JSON for each card, which no spreadsheet is likely to save over."""

    def __init__(self, path: Path, file: BinaryIO) -> None:
        self.path, self._file = path, file
        try:
            self.records: list[dict[str, str]] = [
                json.loads(line) for line in parsing.all_lines(file.read(), path) if line.strip()
            ]
            self.cards = {record["device_id"]: record["card"] for record in self.records}
        except (ValueError, KeyError, TypeError):
            raise _refusal(str(path), "a line is damaged", "Mend it, or delete it to free its row.") from None

    def add(self, record: dict[str, str]) -> None:
        self._file.seek(0)
        start = b"" if self._file.read()[-1:] in b"\n" else b"\n"
        self._file.write(start + json.dumps(record).encode() + b"\n")
        self._file.flush()
        os.fsync(self._file.fileno())


@contextmanager
def ledger_of(sheet: Path) -> Iterator[Ledger]:
    """Stations that share the sheet take turns."""
    path = sheet.resolve().with_name(f"{sheet.resolve().name}.provisioned")
    with path.open("a+b") as file:
        caller.give(path)
        fcntl.flock(file, fcntl.LOCK_EX)
        file.seek(0)
        yield Ledger(path, file)
