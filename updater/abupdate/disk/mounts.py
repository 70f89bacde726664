"""Loop devices and mounts that disappear with the process, however it ends."""

import ctypes
import errno
import fcntl
import os
import stat
import struct
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

from abupdate.disk.table import Partition
from abupdate.errors import Code, Error
from abupdate.process import run

_CLONE_NEWNS = 0x20000
_LOOP_CONFIGURE, _LOOP_CTL_GET_FREE = 0x4C0A, 0x4C82
_READ_ONLY, _AUTOCLEAR, _PARTITIONED = 1, 4, 8
# struct loop_config: of which only the file and the flags are set.
_LOOP_CONFIG = struct.Struct("=I56xI240x")


def make_private() -> None:
    """Gives this process a mount namespace of its own."""
    if ctypes.CDLL(None, use_errno=True).unshare(_CLONE_NEWNS):
        raise Error(
            f"cannot mount here: {os.strerror(ctypes.get_errno())}",
            hint="Run the command as root.",
            code=Code.PERMISSION_DENIED,
        )
    run("mount", "--make-rslave", "/")


@contextmanager
def claim(disk: Path, *, writable: bool) -> Iterator[int]:
    """Opens an image or a card, and keeps everyone else off it."""
    mode = disk.stat().st_mode
    if not stat.S_ISREG(mode) and not stat.S_ISBLK(mode):
        raise Error(
            f"{disk} is neither a disk nor an image",
            hint="Name a card or an image file.",
            code=Code.NOT_A_DEVICE,
        )
    flags = os.O_RDWR if writable else os.O_RDONLY
    with ExitStack() as stack:
        try:
            holder = os.open(disk, flags | (os.O_EXCL if stat.S_ISBLK(mode) else 0))
            stack.callback(os.close, holder)
            # The kind of lock that QEMU takes. It shares its own, so a reader has to ask about them.
            if fcntl.fcntl(holder, fcntl.F_OFD_GETLK, _lock(fcntl.F_WRLCK)) != _lock(
                fcntl.F_UNLCK
            ) or _is_on_a_loop(disk):
                raise OSError(errno.EBUSY, "locked")
            fcntl.fcntl(holder, fcntl.F_OFD_SETLK, _lock(fcntl.F_WRLCK if writable else fcntl.F_RDLCK))
        except OSError as error:
            if error.errno not in (errno.EBUSY, errno.EAGAIN):
                raise
            hint = "Unmount it, and wait for any QEMU or other abupdate that has it open."
            raise Error(f"{disk} is in use", hint=hint, code=Code.BUSY) from None
        # Loop devices may outlive this block by a moment, so they do not get the holder's descriptor.
        backing = os.open(disk, flags)
        stack.callback(os.close, backing)
        yield backing


def _is_on_a_loop(disk: Path) -> bool:
    # The loop devices of a command that has just ended may take a moment to go.
    for _ in range(20):
        if not run("losetup", "--associated", disk).stdout:
            return False
        time.sleep(0.1)
    return True


def _lock(kind: int) -> bytes:
    return struct.pack("hhqqi4x", kind, os.SEEK_SET, 0, 0, 0)


@contextmanager
def loop(backing: int, partitions: Mapping[str, Partition]) -> Iterator[dict[str, Path]]:
    """A block device for each of a disk's partitions."""
    flags = _AUTOCLEAR | _PARTITIONED | (0 if fcntl.fcntl(backing, fcntl.F_GETFL) & os.O_RDWR else _READ_ONLY)
    config = _LOOP_CONFIG.pack(backing, flags)
    with open("/dev/loop-control", "rb") as control:
        while True:
            path = Path(f"/dev/loop{fcntl.ioctl(control, _LOOP_CTL_GET_FREE)}")
            with path.open("r+b", buffering=0) as device:
                try:
                    fcntl.ioctl(device, _LOOP_CONFIGURE, config)
                except OSError as error:
                    if error.errno == errno.EBUSY:
                        continue  # another process took this one first
                    raise
                run("partx", "--update", path)  # for a kernel that cannot read a GPT
                yield {name: Path(f"{path}p{partition.number}") for name, partition in partitions.items()}
                return


@contextmanager
def memory(folder: Path) -> Iterator[None]:
    run("mount", "--no-mtab", "-t", "tmpfs", "-o", "mode=700", "tmpfs", folder)
    try:
        yield
    finally:
        run("umount", "--no-mtab", "--recursive", folder)


@contextmanager
def mounted(device: Path, folder: Path, options: str) -> Iterator[Path]:
    folder.mkdir(parents=True, exist_ok=True)
    run("mount", "--no-mtab", "-t", "btrfs", "-o", options, device, folder)
    try:
        # Before Linux 6.7, Btrfs may hand out a mounted clone in place of the device asked for.
        source = run("findmnt", "-nvo", "SOURCE", "--mountpoint", folder).stdout.decode().strip()
        if not os.path.samefile(source, device):
            raise Error(
                "a copy of this disk is mounted already", hint="Unmount that one first.", code=Code.BUSY
            )
        yield folder
    finally:
        run("umount", "--no-mtab", "--recursive", folder)
