"""Space that the updater holds on a partition which an application can fill.

Btrfs runs out of room for data and for metadata separately. So the reserve is a file with both:
preallocated blocks, and extended attributes that each take a node of the filesystem's tree.
"""

import errno
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from abupdate import durable, log
from abupdate.disk.initrd import RESERVE

_NODE = 16 * 1024
_FILLING = bytes(15000)
_EXTENT = 4 * 1024**2  # Btrfs frees an extent only as a whole

_Result = TypeVar("_Result")


@contextmanager
def _while_there_is_room() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno != errno.ENOSPC:
            raise
        log.ignored("taking the reserve", error)


class Reserve:
    def __init__(self, mount: Path) -> None:
        self._mount, self._file = mount, mount / RESERVE

    @property
    def size(self) -> int:
        return self._file.stat().st_size if self._file.exists() else 0

    @property
    def _metadata(self) -> int:
        return _NODE * len(os.listxattr(self._file)) if self._file.exists() else 0

    def take(self, size: int, metadata: int) -> None:
        """Holds so many bytes of each, or as many as are free, but at most a quarter of the partition."""
        most = shutil.disk_usage(self._mount).total // 4
        size, metadata = min(size, most), min(metadata, most)
        if self.size == size and self._metadata > metadata - _NODE:
            return
        with _while_there_is_room(), self._file.open("ab") as file:
            for number in range(self._metadata // _NODE, metadata // _NODE):
                os.setxattr(file.fileno(), f"user.{number}", _FILLING)
        if self.size > size:
            os.truncate(self._file, size)
        for step in (_EXTENT, _EXTENT // 64):
            with _while_there_is_room(), self._file.open("ab") as file:
                for offset in range(self.size, size, step):
                    os.posix_fallocate(file.fileno(), offset, min(step, size - offset))

    def make_free(self, size: int) -> None:
        """Gives up blocks until so many bytes are free. The first release held them all in one extent."""
        missing = size - shutil.disk_usage(self._mount).free
        for rest in (max(0, self.size - missing) // _EXTENT * _EXTENT, 0):
            if self.size and shutil.disk_usage(self._mount).free < size:
                os.truncate(self._file, rest)
                durable.sync_filesystem(self._mount)

    def give_up(self) -> bool:
        """Returns whether there was anything to give up."""
        if not self._file.exists():
            return False
        self._file.unlink()
        durable.sync_filesystem(self._mount)
        return True

    @contextmanager
    def holding(self, metadata: int) -> Iterator[None]:
        """Proves that so much metadata is free beside what the block needs. It gives the reserve up."""
        try:
            self.take(0, metadata)
            if self._metadata <= metadata - _NODE:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            yield
        finally:
            self.give_up()

    def lend(self, action: Callable[[], _Result]) -> _Result:
        """If `action` finds no room, repeats it without the reserve, and takes that back at once."""
        try:
            return action()
        except OSError as error:
            if error.errno != errno.ENOSPC or not self._file.exists():
                raise
            log.ignored("a first attempt without the reserve", error)
        size, metadata = self.size, self._metadata
        self.give_up()
        try:
            return action()
        finally:
            with log.ignoring("taking the reserve back"):
                self.take(size, metadata)
