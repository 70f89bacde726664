"""Runs a command, and records all that it asks of some folders. Needs a mount namespace of its own.

    python3 -m abupdate.build.mkosi.watcher RECORD VIEW SOURCE... -- COMMAND...

The command finds the sources as VIEW/0, VIEW/1 and so on. It takes FUSE to see a lookup of a file that is
not there, which inotify does not report.
"""

import errno
import os
import subprocess
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import fusepy  # type: ignore[import-not-found]

from abupdate.build.project import reads
from abupdate.build.project.reads import Access, Read

_STATUS = ("st_mode", "st_nlink", "st_uid", "st_gid", "st_size", "st_rdev", "st_blocks")
_SPACE = (
    "f_bavail",
    "f_bfree",
    "f_blocks",
    "f_bsize",
    "f_favail",
    "f_ffree",
    "f_files",
    "f_frsize",
    "f_namemax",
)


class View(fusepy.Operations):  # type: ignore[misc]
    """Passes each operation on. The methods have the names and arguments that fusepy calls."""

    use_ns = True

    def __init__(self, sources: list[Path]) -> None:
        self._sources = sources
        self._answers: dict[Read, str] = {}
        self._written: set[Path] = set()
        self.settled = threading.Event()  # once it is mounted, or cannot be

    def _place(self, path: str) -> tuple[int, str]:
        number, _, name = path[1:].partition("/")
        if not number.isdecimal() or int(number) >= len(self._sources):
            raise OSError(errno.ENOENT, path)
        return int(number), name

    def _see(self, path: str, access: Access = Access.KIND) -> Path:
        """The first answer counts, so an edit during the build is not taken for what the step has read."""
        number, name = self._place(path)
        real = self._sources[number] / name
        if (number, name, access) not in self._answers:
            self._answers[number, name, access] = reads.answer(real, access)
        return real

    def _change(self, path: str) -> Path:
        self._written.add(real := self._see(path))
        return real

    def answers(self) -> dict[Read, str]:
        """What the command has changed itself counts as it left it."""
        parents = {path.parent for path in self._written}
        final = dict(self._answers)
        for number, name, access in final:
            real = self._sources[number] / name
            if real in parents or not self._written.isdisjoint([real, *real.parents]):
                final[number, name, access] = reads.answer(real, access)
        return final

    def init(self, path: str) -> None:
        self.settled.set()

    def getattr(self, path: str, fd: int | None = None) -> dict[str, int]:
        status = os.lstat("/" if path == "/" else self._see(path))
        times = {f"st_{kind}time": getattr(status, f"st_{kind}time_ns") for kind in "amc"}
        return {name: getattr(status, name) for name in _STATUS} | times

    def readdir(self, path: str, fd: int) -> list[str]:
        return [".", "..", *([] if path == "/" else os.listdir(self._see(path, Access.NAMES)))]

    def readlink(self, path: str) -> str:
        return os.readlink(self._see(path))

    def statfs(self, path: str) -> dict[str, int]:
        space = os.statvfs(self._sources[0])
        return {name: getattr(space, name) for name in _SPACE}

    def open(self, path: str, flags: int) -> int:
        if flags & os.O_ACCMODE != os.O_RDONLY:
            self._change(path)
        return os.open(self._see(path, Access.CONTENT), flags)

    def create(self, path: str, mode: int, info: object = None) -> int:
        return os.open(self._change(path), os.O_RDWR | os.O_CREAT, mode)

    def read(self, path: str, size: int, offset: int, fd: int) -> bytes:
        return os.pread(fd, size, offset)

    def write(self, path: str, data: bytes, offset: int, fd: int) -> int:
        return os.pwrite(fd, data, offset)

    def release(self, path: str, fd: int) -> None:
        os.close(fd)

    def utimens(self, path: str, times: tuple[int, int] | None = None) -> None:
        options: dict[str, Any] = {"ns": times} if times else {}
        os.utime(self._change(path), follow_symlinks=False, **options)

    def truncate(self, path: str, length: int, fd: int | None = None) -> None:
        os.truncate(self._change(path), length)

    def rename(self, old: str, new: str) -> None:
        os.rename(self._change(old), self._change(new))

    def link(self, path: str, existing: str) -> None:
        os.link(self._see(existing, Access.CONTENT), self._change(path))

    def symlink(self, path: str, target: str) -> None:
        os.symlink(target, self._change(path))

    def __call__(self, operation: str, path: str, *arguments: Any) -> Any:
        if plain := _PLAIN.get(operation):
            return plain(self._change(path), *arguments)
        return super().__call__(operation, path, *arguments)


_PLAIN: dict[str, Callable[..., None]] = {
    "chmod": os.chmod,
    "chown": os.lchown,
    "mkdir": os.mkdir,
    "mknod": os.mknod,
    "rmdir": os.rmdir,
    "unlink": os.unlink,
}


def _serve(view: View, mount: str) -> None:
    try:
        fusepy.FUSE(view, mount, foreground=True, nothreads=True, allow_other=True)
    finally:
        view.settled.set()


def main(arguments: list[str]) -> int:
    record, mount, *sources = arguments[: arguments.index("--")]
    view = View([Path(source) for source in sources])
    threading.Thread(target=_serve, args=(view, mount), daemon=True).start()
    view.settled.wait()
    if not os.path.ismount(mount):
        print("abupdate: cannot watch what the prepare scripts read: FUSE does not work on this machine")
        return 1
    try:
        status = subprocess.call(arguments[arguments.index("--") + 1 :], umask=0o022)
    finally:
        subprocess.call(["umount", "--lazy", mount])
    reads.save(Path(record), view.answers())
    return status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
