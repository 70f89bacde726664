"""A CSV file with a row for each card. Its cells are literal: none has a comment."""

import csv
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from abupdate import parsing
from abupdate.device.setup import form as forms
from abupdate.device.setup.secrets import Secret
from abupdate.errors import Code, Error, explain

_COLUMNS = "The first row holds titles: a setting of setup.txt, file:PATH:OWNER, text:PATH:OWNER or #NOTE."
_OPEN = "none"  # too short to be a password
# Spreadsheets write the sign, so an ID in hex such as 12e45 is none of these.
_ROUNDED = re.compile(r"[-+]?\d+([.,]\d+)?e\+\d+|[-+]?\d[.,]\d+e-\d+", re.I)
_FAILED_FORMULA = re.compile(
    # In every language most end in ! or ?, as #REF! and #ЗНАЧ! do. The rest are ways of writing #N/A.
    r"#(?:[^\W\d_a-z]|[¡¿/_. ])+(?:/0)?[!?]"
    r"|#(?:N/[AD]|N/B|NV|\u041d/\u0414|PUUTTUU|SAKNAS|I/T|YOK|GETTING_DATA)"
    r"|#{3,}|Err:\d{3}"
)


class Row(NamedTuple):
    place: str  # for messages
    settings: list[tuple[str, str]]
    texts: dict[str, str]  # by their places on the card
    files: dict[str, Path]

    @property
    def device_id(self) -> str:
        return dict(self.settings)["DeviceID"]

    def secrets(self) -> list[Secret]:
        try:
            found = [Secret.at(place, text.encode()) for place, text in self.texts.items()]
            return found + [Secret.at(place, path.read_bytes()) for place, path in self.files.items()]
        except OSError as error:
            hint = "Name the file from the sheet's folder, with / between folders."
            raise Error(f"{self.place}: {explain(error)}", hint=hint, code=explain(error).code) from None


def _refusal(place: str, problem: str, hint: str) -> Error:
    return Error(f"{place}: {problem}", hint=hint, code=Code.INVALID_ARGUMENT)


def _cells(path: Path) -> Iterator[tuple[int, list[str]]]:
    """The rows that are not empty, with a spreadsheet's numbers for them."""
    if (data := path.read_bytes()).startswith((b"PK\3\4", b"\xd0\xcf\x11\xe0")):
        raise _refusal(str(path), "this is a workbook", "Save it as CSV.")
    lines = parsing.all_lines(data, path)
    # Excel separates by what the locale has, and may say so in a first line.
    named = lines.pop(0)[4] if re.fullmatch(r"sep=.", lines[0]) else ""
    titles = next((line for line in lines if line.strip()), "")
    delimiter = named or max(",;\t", key=titles.count)
    # A space after the delimiter belongs to the cell, unless the titles show that it is the sheet's style.
    reader = csv.reader(
        io.StringIO("\n".join(lines)),
        delimiter=delimiter,
        skipinitialspace=f"{delimiter} " in titles,
        strict=True,
    )
    rows: list[list[str]] = []
    try:
        for row in reader:
            rows.append(row)  # one by one, so that a failure has its row
    except csv.Error as error:
        raise _refusal(
            f"{path}, row {len(rows) + 1}", f"it cannot be read as CSV: {error}", "Check its quotes."
        ) from None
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


def _check_cell(place: str, kind: str, name: str, cell: str) -> None:
    if _ROUNDED.fullmatch(cell.strip()):
        hint = "Format the column as text, and enter its values again."
        raise _refusal(place, f"a spreadsheet has rounded the number in {name}", hint)
    if _FAILED_FORMULA.fullmatch(cell.strip()):
        raise _refusal(place, f"{name} holds a spreadsheet's error", "Correct the cell's formula.")
    if (kind in ("file", "text") or name == "ReportLogin") and not cell.strip():
        raise _refusal(place, f"there is nothing for {name}", "Fill the cell in.")
    if kind == "text" and cell != cell.strip() and "\n" not in cell.strip():
        hint = "Remove it. If it belongs to the secret, use a file: column."
        raise _refusal(place, f"the text for {name} starts or ends with a space or a line break", hint)


def _row(path: Path, number: int, columns: list[tuple[str, str]], cells: list[str]) -> Row:
    row = Row(f"{path}, row {number}", [], {}, {})
    for at, cell in enumerate([*cells, *[""] * (len(columns) - len(cells))]):
        kind, name = columns[at] if at < len(columns) else ("note", "")
        if (kind, name) == ("note", "") and cell.strip():
            raise _refusal(
                row.place, f"column {at + 1} has no title", "Put a cell that has a comma in quotes."
            )
        if kind != "note":
            _check_cell(row.place, kind, name, cell)
        if kind == "text":
            row.texts[name] = cell
        elif kind == "file":
            row.files[name] = path.parent / cell.strip()
        elif kind == "setting" and name == "WifiPassword" and cell.strip().lower() == _OPEN:
            row.settings.append((name, ""))
        elif kind == "setting" and cell.strip():
            row.settings.append((name, cell if name in ("WifiName", "WifiPassword") else cell.strip()))
    if "DeviceID" not in (given := dict(row.settings)):
        raise _refusal(row.place, "it has no DeviceID", "Each row needs one of its own.")
    if "WifiName" in given and "WifiPassword" not in given and ("setting", "WifiPassword") in columns:
        raise _refusal(row.place, "it has no WifiPassword", f"For an open network, write {_OPEN}.")
    return row


def notes(path: Path) -> dict[str, dict[str, str]]:
    """The cells of the # columns, by device ID and title. No other cell is looked at."""
    cells = _cells(path)
    columns = [_column(path, at, title) for at, title in enumerate(next(cells, (0, list[str]()))[1], 1)]
    if ("setting", "DeviceID") not in columns:
        raise _refusal(str(path), "no column has the title DeviceID", _COLUMNS)
    found: dict[str, dict[str, str]] = {}
    for row in (list(zip(columns, map(str.strip, line), strict=False)) for _, line in cells):
        own = found.setdefault(dict(row).get(("setting", "DeviceID"), ""), {})
        for title, cell in (
            (name[1:].strip(), cell) for (kind, name), cell in row if kind == "note" and name
        ):
            if cell:
                own[title] = f"{own[title]}, {cell}" if title in own else cell
    return found


def read(path: Path) -> dict[str, Row]:
    """By their device IDs."""
    cells = _cells(path)
    columns = [_column(path, at, title) for at, title in enumerate(next(cells, (0, list[str]()))[1], 1)]
    named = [name for kind, name in columns if kind == "setting" and name != "SSHKey"]
    named += [f"/{Secret.at(place, b'').path}" for kind, place in columns if kind in ("file", "text")]
    if twice := next((name for name in named if named.count(name) > 1), None):
        raise _refusal(str(path), f"two columns have {twice.removeprefix('/')}", "Remove one.")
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
