"""Walking and deleting an application's folders, whatever they hold.

They may be deeper than any path or recursion can reach, hold subvolumes, and be protected by chattr.
"""

import errno
import fcntl
import os
import stat
import struct
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from abupdate.disk.btrfs import is_subvolume

_GET_FLAGS, _SET_FLAGS = 0x80086601, 0x40086602
_PROTECTED = 0x10 | 0x20  # immutable, append-only
# By ioctl, since the btrfs program resolves each path to its whole length.
_SNAPSHOT, _DESTROY, _LIST_NESTED = 0x50009401, 0x5000940F, 0xD000943D
_GET_SUBVOLUME_FLAGS, _SET_SUBVOLUME_FLAGS = 0x80089419, 0x4008941A
_STAND_IN_INODE = 2


def is_folder(path: Path) -> bool:
    return not path.is_symlink() and path.is_dir()


def is_stand_in(path: Path) -> bool:
    """What a snapshot has in place of a nested subvolume. It can only be removed."""
    return path.lstat().st_ino == _STAND_IN_INODE


@contextmanager
def opened(path: Path) -> Iterator[int]:
    fd = os.open(path, os.O_RDONLY)
    try:
        yield fd
    finally:
        os.close(fd)


def _get(fd: int, request: int) -> int:
    return int(struct.unpack("Q", fcntl.ioctl(fd, request, bytes(8)))[0])


def _set(fd: int, request: int, value: int) -> None:
    fcntl.ioctl(fd, request, struct.pack("Q", value))


def get_flags(fd: int) -> int:
    """Those of chattr."""
    return _get(fd, _GET_FLAGS)


def set_flags(fd: int, flags: int) -> None:
    if flags != get_flags(fd):
        _set(fd, _SET_FLAGS, flags)


def copy_read_only(source: Path, target: Path) -> None:
    with opened(source) as old, opened(target) as new:
        if flags := _get(old, _GET_SUBVOLUME_FLAGS):
            _set(new, _SET_SUBVOLUME_FLAGS, flags)


def _unprotect(path: Path, undo: ExitStack) -> None:
    fd = undo.enter_context(opened(path))
    if os.fstat(fd).st_ino == 256 and (flags := _get(fd, _GET_SUBVOLUME_FLAGS)):
        _set(fd, _SET_SUBVOLUME_FLAGS, 0)
        undo.callback(_set, fd, _SET_SUBVOLUME_FLAGS, flags)
    if (flags := get_flags(fd)) & _PROTECTED:
        set_flags(fd, flags & ~_PROTECTED)
        undo.callback(set_flags, fd, flags)


def _can_be_protected(path: Path) -> bool:
    mode = path.lstat().st_mode
    return stat.S_ISREG(mode) or (stat.S_ISDIR(mode) and not is_stand_in(path))


@contextmanager
def unprotected(*paths: Path) -> Iterator[None]:
    """In the block, these paths can be made or renamed. They keep their protection wherever they go."""
    with ExitStack() as undo:
        for path in paths:
            _unprotect(next(filter(Path.is_dir, path.parents)), undo)
            if os.path.lexists(path) and _can_be_protected(path):
                _unprotect(path, undo)
        yield


def rename(source: Path, target: Path) -> None:
    with unprotected(source, target):
        source.rename(target)


def _subvolume_call(request: int, path: Path, source: int = 0) -> None:
    with opened(path.parent) as folder:
        fcntl.ioctl(folder, request, bytearray(struct.pack("q4088s", source, os.fsencode(path.name))))


def snapshot(source: Path, target: Path) -> None:
    with opened(source) as fd:
        _subvolume_call(_SNAPSHOT, target, fd)


def has_nested(subvolume: Path) -> bool:
    answer = bytearray(4096)
    with opened(subvolume) as fd:
        try:
            fcntl.ioctl(fd, _LIST_NESTED, answer)
        except OSError as error:
            if error.errno != errno.EOVERFLOW:
                raise
            return True
    return bool(answer[4088])  # their number


def traverse(tops: list[Path], enter: Callable[..., bool], leave: Callable[..., None]) -> None:
    """Walks the first of `tops`, and the others in step with it. Each call gets one path in each.

    `enter` says whether to go into a folder, and `leave` follows its contents. A path is valid only during
    the call.
    """
    if not enter(*tops):
        return
    with ExitStack() as stack:
        fds = [stack.enter_context(opened(top)) for top in tops]
        here = [Path(f"/proc/self/fd/{fd}") for fd in fds]

        def go(name: str) -> None:
            for fd, folder in zip(fds, here, strict=True):
                with opened(folder / name) as other:
                    os.dup2(other, fd, inheritable=False)

        trail = [("", os.listdir(here[0]))]
        while trail[-1][1] or trail[1:]:
            if not (names := trail[-1][1]):
                name, _ = trail.pop()
                go("..")
                leave(*(folder / name for folder in here))
            elif enter(*(folder / names[-1] for folder in here)):
                go(name := names.pop())
                trail.append((name, os.listdir(here[0])))
            else:
                names.pop()
    leave(*tops)


def _strip_protection(path: Path) -> None:
    with opened(path) as fd:
        if is_subvolume(path) and _get(fd, _GET_SUBVOLUME_FLAGS):
            _set(fd, _SET_SUBVOLUME_FLAGS, 0)
        set_flags(fd, get_flags(fd) & ~_PROTECTED)


def remove(top: Path) -> None:
    """A subvolume goes in one step. It is searched only if it holds others, which have to go first."""
    inside = 0  # so many subvolumes

    def enter(path: Path) -> bool:
        nonlocal inside
        if not is_folder(path):
            if not inside:
                _unlink(path)
            return False
        if is_stand_in(path):
            if not inside:
                path.rmdir()
            return False
        if is_subvolume(path):
            _strip_protection(path)
            if not has_nested(path):
                with unprotected(path):
                    _subvolume_call(_DESTROY, path)
                return False
            inside += 1
        elif not inside:
            _strip_protection(path)
        return True

    def leave(path: Path) -> None:
        nonlocal inside
        if is_subvolume(path):
            inside -= 1
            with unprotected(path):
                _subvolume_call(_DESTROY, path)
        elif not inside:
            path.rmdir()

    if os.path.lexists(top):
        with ExitStack() as undo:
            _unprotect(top.parent, undo)
            traverse([top], enter, leave)


def _unlink(path: Path) -> None:
    try:
        path.unlink()
    except PermissionError:
        with opened(path) as fd:
            flags = get_flags(fd)
            set_flags(fd, flags & ~_PROTECTED)
            path.unlink()
            if os.fstat(fd).st_nlink:
                set_flags(fd, flags)  # for its other names
