"""Writes that a power cut leaves either done or not done."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from abupdate.errors import Code, Error
from abupdate.process import run


def sync_folder(folder: Path) -> None:
    fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)


def sync_filesystem(path: Path) -> None:
    run("sync", "--file-system", path)


def rename(old: Path, new: Path) -> None:
    old.rename(new)
    sync_folder(new.parent)


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Gives a file that takes the place of `path` if the block succeeds."""
    if path.exists() and not path.is_file():
        raise Error(f"{path} is not a regular file", hint="Name a file to write.", code=Code.INVALID_ARGUMENT)
    path = path.resolve()
    if not path.parent.is_dir():
        raise Error(f"the folder {path.parent} does not exist", hint="Make it first.", code=Code.NOT_FOUND)
    # A fixed name, so that the next attempt reuses what a killed one left.
    temporary = path.with_name(f".{path.name}.part")
    temporary.unlink(missing_ok=True)
    try:
        with temporary.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        rename(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)


def write(path: Path, data: bytes) -> None:
    with replacing(path) as file:
        file.write(data)
