"""What a cached step has seen of the project, and whether it would see the same today."""

import hashlib
import json
import os
import stat
from collections.abc import Iterator, Sequence
from enum import StrEnum
from pathlib import Path

# What building and testing leave in a project. Python lists the current folder whenever it starts.
PRODUCTS = frozenset(
    [
        ".abupdate",
        ".pytest_cache",
        "__pycache__",
        "abupdate.dates",
        "abupdate.lock",
        "mkosi.output",
        "shipped",
    ]
)


class Access(StrEnum):
    KIND = "kind"  # whether a path exists, and as what
    NAMES = "names"  # in a folder
    CONTENT = "content"


Read = tuple[int, str, Access]  # the number of a source folder, a path in it, and what was asked


def answer(path: Path, access: Access) -> str:
    try:
        status = path.lstat()
        if stat.S_ISLNK(status.st_mode):
            return f"link to {os.readlink(path)}"
        if access is Access.NAMES:
            return hashlib.sha256(repr(sorted(set(os.listdir(path)) - PRODUCTS)).encode()).hexdigest()
        if not stat.S_ISREG(status.st_mode):
            return stat.filemode(status.st_mode)[0]
        if access is Access.KIND:
            return f"file, executable {bool(status.st_mode & stat.S_IXUSR)}, empty {not status.st_size}"
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except (FileNotFoundError, NotADirectoryError):
        return "missing"


def save(record: Path, answers: dict[Read, str]) -> None:
    record.write_text(json.dumps(sorted([*read, said] for read, said in answers.items())))


def _load(record: Path, sources: Sequence[Path]) -> Iterator[tuple[Path, Access, str]]:
    for number, name, access, said in json.loads(record.read_text()):
        yield sources[number] / name, Access(access), said


def holds(record: Path, sources: Sequence[Path]) -> bool:
    return all(answer(path, access) == said for path, access, said in _load(record, sources))


def files(record: Path, sources: Sequence[Path]) -> list[Path]:
    """Those whose content was read."""
    return [path for path, access, _ in _load(record, sources) if access is Access.CONTENT and path.is_file()]
