"""The maker's copy of each device's password for its backups. Without it, a dead card's backups are lost."""

import secrets
from pathlib import Path

from abupdate import durable, parsing
from abupdate.errors import Code, Error
from abupdate.host import caller

FOLDER = "backup-keys"


def path_of(folder: Path, device_id: str) -> Path:
    return folder / f"{device_id}.key"


def load(folder: Path, device_id: str) -> str:
    path = path_of(folder, device_id)
    if not path.exists():
        hint = "Name its folder with --backup-keys. If there are no backups, put a new password there."
        raise Error(
            f"there is no {path}, without which the backups cannot be read", hint=hint, code=Code.NOT_FOUND
        )
    if len(words := " ".join(parsing.all_lines(path.read_bytes(), path)).split()) != 1:
        raise Error(f"{path} does not hold a password", hint="It must be one word.", code=Code.BAD_KEY)
    return words[0]


def ensure(folder: Path, device_id: str, known: str) -> None:
    """`known` is the card's own, if it has one. A password is on the maker's disk before it is on a card."""
    if not (path := path_of(folder, device_id)).exists():
        folder.mkdir(0o700, exist_ok=True)
        (folder / ".gitignore").write_text("*\n")
        durable.write(path, f"{known or secrets.token_urlsafe(32)}\n".encode(), private=True)
        caller.give(folder, path, folder / ".gitignore")
    if known not in ("", load(folder, device_id)):
        hint = "Check --backup-keys. Nothing has replaced either."
        raise Error(f"this card has another password than {path}", hint=hint, code=Code.ALREADY_EXISTS)
