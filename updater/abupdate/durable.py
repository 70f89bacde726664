"""Writes that a power cut leaves either done or not done."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from abupdate import locking
from abupdate.errors import Code, Error
from abupdate.process import run

_PATIENCE = 5  # seconds to wait for another writer of the same file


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


def _claim(fd: int, temporary: Path, path: Path) -> bool:
    """Only who holds its lock may rename or remove a temporary file. False if another has done so."""
    try:
        if not locking.acquire(fd, timeout=_PATIENCE):
            raise Error(f"another command is writing {path}", hint="Wait for it to finish.", code=Code.BUSY)
    except OSError as error:
        if error.errno not in (errno.ENOLCK, errno.ENOTSUP):  # some network filesystems have no locks
            raise
    try:
        return os.path.samestat(os.fstat(fd), temporary.lstat())
    except FileNotFoundError:
        return False


def _remove_leftover(temporary: Path, path: Path) -> None:
    if temporary.is_symlink():
        temporary.unlink()
        return
    # NFS locks only what is open for writing, but a leftover may be another user's.
    fd = os.open(temporary, (os.O_RDWR if os.access(temporary, os.W_OK) else os.O_RDONLY) | os.O_NOFOLLOW)
    try:
        if _claim(fd, temporary, path):
            temporary.unlink()
    finally:
        os.close(fd)


@contextmanager
def _drafting(temporary: Path, path: Path) -> Iterator[BinaryIO]:
    while True:
        with suppress(FileNotFoundError):
            _remove_leftover(temporary, path)
        try:
            file = temporary.open("xb")
        except FileExistsError:
            continue
        with file:
            if _claim(file.fileno(), temporary, path):
                yield file
                return


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Gives a file that takes the place of `path` if the block succeeds. Writers of one path take turns."""
    if path.exists() and not path.is_file():
        raise Error(f"{path} is not a regular file", hint="Name a file to write.", code=Code.INVALID_ARGUMENT)
    path = path.resolve()
    if not path.parent.is_dir():
        raise Error(f"the folder {path.parent} does not exist", hint="Make it first.", code=Code.NOT_FOUND)
    # A fixed name, so that the next attempt removes what a killed one left.
    temporary = path.with_name(f".{path.name}.part")
    with _drafting(temporary, path) as file:
        try:
            yield file
            file.flush()
            os.fsync(file.fileno())
            temporary.rename(path)
        except BaseException:
            with suppress(FileNotFoundError):
                if os.path.samestat(os.fstat(file.fileno()), temporary.lstat()):
                    temporary.unlink()
            raise
    sync_folder(path.parent)


def write(path: Path, data: bytes, *, private: bool = False) -> None:
    with replacing(path) as file:
        if private:
            os.fchmod(file.fileno(), 0o600)
        file.write(data)
