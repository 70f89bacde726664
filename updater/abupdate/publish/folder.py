"""The folder that holds channels, on this machine."""

import fcntl
import hashlib
import os
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from abupdate import durable

PUBLISHED = re.compile(r".+_[0-9a-f]{24}\.abu|notes_[0-9a-f]{24}\.txt")


def portable(name: str) -> str:
    """GitHub renames a file with ~ or ^ or two dots in a row, and S3 reads + as a space."""
    return re.sub(r"[^A-Za-z0-9._-]|\.\.+", "-", name)


def name_for(path: Path, stem: str) -> str:
    """It ends with the hash of the content, so no cache can hold other bytes under it."""
    with path.open("rb") as file:
        return f"{stem}_{hashlib.file_digest(file, 'sha256').hexdigest()[:24]}.abu"


class Folder:
    """A server's folder works in the same way, through a local one."""

    is_remote = False

    def __init__(self, path: Path) -> None:
        self.path, self.name = path, str(path)

    @contextmanager
    def opened(self, *, write: bool) -> Iterator[None]:
        """Within the block, `path` has every index. With `write`, nobody else changes anything."""
        fd = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY)
        try:
            fcntl.flock(fd, fcntl.LOCK_EX if write else fcntl.LOCK_SH)
            yield
        finally:
            os.close(fd)

    def names(self) -> list[str]:
        return sorted(path.name for path in self.path.iterdir())

    def fetch(self, name: str) -> bool:
        """Whether `path` now has this bundle or delta, whole."""
        path = self.path / name
        return path.is_file() and name_for(path, name.rpartition("_")[0]) == name

    def holds(self, name: str, size: int) -> bool:
        """Whether devices can get it."""
        return self.fetch(name)

    def now(self) -> float:
        """By the clock that dates its files."""
        return time.time()

    def write_index(self, name: str, data: bytes, serial: int) -> None:
        """Into `path`; `finish` is still to come."""
        durable.write(self.path / name, data)
        # nginx makes its ETag from the size and the second, so no two indexes may share a second.
        os.utime(self.path / name, (serial % 2**32,) * 2)

    def get(self, name: str) -> bytes | None:
        """A small file, which is neither a bundle nor an index."""
        return path.read_bytes() if (path := self.path / name).exists() else None

    def put(self, name: str, data: bytes) -> None:
        before = path.stat().st_mtime if (path := self.path / name).exists() else 0
        durable.write(path, data)
        os.utime(path, (max(time.time(), before + 1),) * 2)  # for nginx's ETag, as above

    def finish(self, added: Sequence[str], index: str | None) -> None:
        """Makes known to devices what has been written into `path`."""

    def delete(self, names: Sequence[str]) -> None:
        for name in names:
            (self.path / name).unlink()
