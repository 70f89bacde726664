"""The folders that a release declares as part of its trial."""

import os
import posixpath
from collections.abc import Iterator
from pathlib import Path

from abupdate import parsing
from abupdate.disk.initrd import TRIAL_DATA
from abupdate.errors import Code, Error

_HINT = (
    "Name /home, /root, or a folder in one of those or in /var, one on each line. The logs cannot fall back."
)
_LINKS = 8


def is_allowed(folder: Path) -> bool:
    logs = Path("var/log/journal")
    is_data = bool(folder.parts) and folder.parts[0] in ("var", "home", "root")
    return is_data and not logs.is_relative_to(folder) and not folder.is_relative_to(logs)


def read(tree: Path, name: str = TRIAL_DATA) -> list[Path]:
    """Relative to the data partition."""
    file, folders = tree / name, []
    for number, line in parsing.stored_lines(file.read_bytes() if file.exists() else b""):
        parsing.check_line(line, f"/{name}", number)
        text = parsing.unquoted(line)
        folder = Path(posixpath.normpath(text).lstrip("/"))
        # A pattern or a list would name one folder that is not there, and so protect nothing.
        is_plain = text.isprintable() and not any(mark in text for mark in (*"*?\\", " /", ",/", ":/"))
        if not is_plain or not is_allowed(folder):
            what = "fall back" if name == TRIAL_DATA else "be backed up"
            raise Error(
                f"/{name}, line {number}: {line[:60]!r} cannot {what}",
                hint=_HINT,
                code=Code.BAD_RELEASE,
            )
        folders.append(folder)
    return folders


def reach(mount: Path, folder: Path) -> Path:
    """The folder, or else the link or file that stands in the way to it."""
    for part in reversed(folder.parents):
        if (mount / part).is_symlink() or ((mount / part).exists() and not (mount / part).is_dir()):
            return part
    return folder


def _places(mount: Path, folder: Path) -> Iterator[Path]:
    """Each link on the way to a folder, and then the folder."""
    for _ in range(_LINKS):
        if is_allowed(found := reach(mount, folder)):
            yield found
        if not (mount / found).is_symlink():
            return
        target = Path("/", found.parent, os.readlink(mount / found), folder.relative_to(found))
        if not is_allowed(folder := Path(posixpath.normpath(target).lstrip("/"))):
            return


def places(mount: Path, folders: list[Path]) -> list[Path]:
    """All that has to be saved for these folders. None of it lies inside another."""
    # With DynamicUser=, systemd moves a service's folder there, and leaves a link.
    private = [Path(*f.parts[:2], "private", *f.parts[2:]) for f in folders if f.parent == Path("var/lib")]
    found = {place for folder in (*folders, *private) for place in _places(mount, folder)}
    return sorted(place for place in found if found.isdisjoint(place.parents))
