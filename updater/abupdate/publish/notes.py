"""A release's notes: a text file beside the index, which has only its hash."""

import hashlib
import re
from pathlib import Path

from abupdate import durable, parsing, progress
from abupdate.errors import Code, Error
from abupdate.publish.folder import Folder
from abupdate.release.channel import MOST_NOTES, notes_file

_MOST_BYTES = 16 * MOST_NOTES  # more than any encoding needs


def read(path: Path) -> bytes:
    """As they are published: UTF-8, with plain line ends."""

    def refuse(message: str, hint: str) -> Error:
        return Error(f"{path}{message}", hint=hint, code=Code.INVALID_ARGUMENT)

    too_long = refuse(f" has more than {MOST_NOTES} characters", "Shorten it, and name a page with the rest.")
    with path.open("rb") as file:
        if len(data := file.read(_MOST_BYTES + 1)) > _MOST_BYTES:
            raise too_long
    if data.startswith((b"{\\rtf", b"%PDF-", b"PK\3\4")):
        raise refuse(" is a formatted document", "Save it as plain text.")
    lines = [line.rstrip() for line in parsing.all_lines(data, path)]
    for number, line in enumerate(lines, 1):
        if re.search(r"[\0-\x08\n-\x1f\x7f-\x9f]", line):
            raise refuse(f", line {number}: this is a control character", "Save it as plain text.")
    if len(text := "\n".join(lines).strip("\n")) > MOST_NOTES:
        raise too_long
    if not text:
        progress.warn(f"{path} is empty, so the release has no notes")
    return text.encode()


def digest(notes: bytes) -> str | None:
    return hashlib.sha256(notes).hexdigest() if notes else None


def store(folder: Folder, notes: bytes) -> list[str]:
    """Returns the file's name, if it is new there."""
    if not (found := digest(notes)) or folder.get(name := notes_file(found)) == notes:
        return []
    durable.write(folder.path / name, notes)
    return [name]
