"""Asking Btrfs whether the card still holds what was written."""

import errno
import fcntl
import os
import struct
from array import array
from functools import cache
from pathlib import Path

COUNTERS = ("write", "read", "flush", "corruption", "generation")

_FS_INFO, _DEVICE_STATS, _ENCODED_READ = 0x8400941F, 0xC4089434, 0x80809440
_STATS = struct.Struct("3Q5Q968x")  # device, number of counters, flags; the counters
_READ = struct.Struct("QQqQQ88x")  # buffers, their number, offset, flags; how much of the file was read
_BUFFER = 256 * 1024  # twice the largest compressed extent


def error_counters(mount: Path) -> dict[str, int]:
    """Summed over the filesystem's devices. By ioctl, since three programs would slow `status` down."""
    totals = dict.fromkeys(COUNTERS, 0)
    fd = os.open(mount, os.O_RDONLY)
    try:
        [highest] = struct.unpack_from("Q", fcntl.ioctl(fd, _FS_INFO, bytes(1024)))
        # A sprout gets the next number, and its seed is the only other device.
        for number in range(max(1, highest - 1), highest + 1):
            answer = bytearray(_STATS.pack(number, len(COUNTERS), *[0] * 6))
            try:
                fcntl.ioctl(fd, _DEVICE_STATS, answer)
            except OSError as error:
                if error.errno != errno.ENODEV:
                    raise
            for name, count in zip(COUNTERS, _STATS.unpack(answer)[3:], strict=True):
                totals[name] += count
    finally:
        os.close(fd)
    return totals


@cache
def _scrap() -> tuple["array[int]", "array[int]"]:
    """A buffer that nobody reads, after the vector that points the kernel to it."""
    buffer = array("B", bytes(_BUFFER))
    return array("L", buffer.buffer_info()), buffer


def probe(path: bytes) -> None:
    """Has Btrfs read a file from the card and check it. A plain read may be served from memory."""
    vector, fd = _scrap()[0].buffer_info()[0], os.open(path, os.O_RDONLY)
    try:
        offset, size = 0, os.lseek(fd, 0, os.SEEK_END)
        while offset < size:
            request = bytearray(_READ.pack(vector, 1, offset, 0, 0))
            fcntl.ioctl(fd, _ENCODED_READ, request)
            offset += _READ.unpack(request)[-1] or size
    finally:
        os.close(fd)
