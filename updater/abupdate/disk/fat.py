"""A FAT32 filesystem, reached through mtools.

It is never mounted. So reading it writes nothing, it is never left marked dirty,
and a device runs the same code as a workstation whose kernel lacks vfat.
"""

import errno
import itertools
import mmap
import os
import re
import struct
import subprocess
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from abupdate import log
from abupdate.disk.table import SECTOR
from abupdate.errors import Code, Error
from abupdate.process import BASE_ENVIRONMENT, Argument, run

if TYPE_CHECKING:
    from _hashlib import HASH

_ENVIRONMENT = {"MTOOLS_SKIP_CHECK": "1", "MTOOLSRC": os.devnull, "MTOOLS_LOCK_TIMEOUT": "60"}
_DRAFT = "DRAFT.TMP"
_BLOCK = 128 * 1024
_REPAIRS = 4
_FAILING = "The card may be failing; see the kernel's log."


def _existing(name: str) -> str:
    """mtools takes a path for a pattern."""
    return "::/" + re.sub(r"[][*?\\]", r"\\\g<0>", name)


def _new(name: str) -> str:
    """The last part becomes the name as it is. If it matches a folder instead, reading it back fails."""
    folder, slash, last = name.rpartition("/")
    return _existing(folder) + slash + last


class Fat:
    def __init__(self, device: Path, role: str = "boot") -> None:
        self.device, self._name = device, f"the {role} partition"

    def _tool(self, name: str, *arguments: Argument, stdin: bytes = b"", secret: bool = False) -> bytes:
        try:
            command = [name, "-i", str(self.device), *arguments]
            return run(*command, stdin=stdin, environment=_ENVIRONMENT, secret=secret).stdout
        except Error as error:
            raise Error(f"{self._name}: {error}", hint=error.hint or _FAILING, code=error.code) from None

    @contextmanager
    def held_open(self) -> Iterator[None]:
        """At the last close the kernel drops what it has read, so each tool would read it anew."""
        with ExitStack() as stack:
            with suppress(OSError):  # the first tool reports that
                stack.enter_context(self.device.open("rb", buffering=0))
            yield

    def names(self, folder: str) -> list[str]:
        lines = self._tool("mdir", "-a", "-b", _existing(folder)).decode(errors="replace").splitlines()
        return [line.rpartition("/")[2] for line in lines if not line.endswith("/")]

    def walk(self) -> list[str]:
        """The paths of all files, and of all folders with a / at their end."""
        lines = self._tool("mdir", "-a", "-b", "-/", "::/").decode(errors="replace").split("\n")[:-1]
        return [line.removeprefix("::/") for line in lines]

    def read_optional(self, name: str) -> bytes | None:
        """None for a file that is missing, or that a power cut has left unreadable."""
        result = run("mtype", "-i", self.device, _existing(name), check=False, environment=_ENVIRONMENT)
        return None if result.returncode else result.stdout

    def read(self, name: str, *, secret: bool = False) -> bytes:
        return self._tool("mtype", _existing(name), secret=secret)

    def sha256(self, name: str) -> bytes | None:
        """The hash of a file, or None if it cannot be read."""
        command = ["mtype", "-i", str(self.device), _existing(name)]
        environment = {**BASE_ENVIRONMENT, **_ENVIRONMENT}
        log.program(command)
        with subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, env=environment
        ) as tool:
            hasher = _hasher()
            while tool.stdout and (data := tool.stdout.read(1 << 20)):
                hasher.update(data)
        return None if tool.returncode else hasher.digest()

    def free(self) -> int:
        match = re.search(rb"([\d ]+) bytes free", self._tool("mdir", "-a", "::/"))
        return int(match[1].replace(b" ", b"")) if match else 0

    def make_folder(self, name: str) -> None:
        self._tool("mmd", _new(name))
        self.flush()

    def create(self, name: str, data: bytes) -> None:
        self._tool("mcopy", "-D", "o", "-", _new(name), stdin=data)
        self._read_back(name, _hasher(data).digest())

    def copy(self, name: str, source: Path, sha256: bytes) -> None:
        self._tool("mcopy", "-D", "o", source.absolute(), _new(name))
        self._read_back(name, sha256)

    def delete(self, *names: str) -> None:
        self._tool("mdel", *map(_existing, names))
        self.flush()

    def delete_trees(self, *names: str) -> None:
        """Files, and folders with all that is in them."""
        self._tool("mdeltree", *map(_existing, names))
        self.flush()

    def shred(self, name: str) -> None:
        """Deletes a file, whose bytes would otherwise stay readable."""
        with self._direct() as fd:
            origin, size, _ = _geometry(fd)
            for cluster in self._clusters(name):
                _patch(fd, origin + cluster * size, bytes(size))
        self.delete(name)

    def overwrite(self, name: str, data: bytes) -> bool:
        """Changes a file within the one cluster that it has, writing only the sectors that differ.

        Returns False, with nothing written, if the file or `data` needs more or fewer clusters.
        """
        clusters = self._clusters(name)
        with self._direct() as fd:
            origin, size, root = _geometry(fd)
            if len(clusters) != 1 or not 0 < len(data) <= size:
                return False
            _patch(fd, origin + clusters[0] * size, data)
            folder = name.rpartition("/")[0]
            for cluster in self._clusters(folder) if folder else [root]:
                records = _read_sectors(fd, origin + cluster * size, size)
                if (at := _record_of(records, clusters[0])) is not None:
                    _patch(fd, origin + cluster * size, records[: at + 28] + struct.pack("<I", len(data)))
                    break
        self._read_back(name, _hasher(data).digest())
        return True

    def replace(self, name: str, data: bytes) -> None:
        """Changes a file, whatever its size, by the write of a single sector."""
        if not self._clusters(name):
            self.create(name, data)  # it is empty, so nothing can be lost
            return
        self.create(_DRAFT, data)
        [old, *_], [new, *_] = self._clusters(name), self._clusters(_DRAFT)
        folder = name.rpartition("/")[0]
        within = self._clusters(folder)[0] if folder else None
        with self._direct() as fd:
            # The draft loses its name first: fsck.fat would cut short a file that shares its clusters.
            self._edit_record(fd, new, lambda record: b"\xe5" + record[1:])
            place = struct.pack("<H4xHI", new >> 16, new & 0xFFFF, len(data))
            self._edit_record(
                fd, old, lambda record: record[:20] + place[:2] + record[22:26] + place[6:], within
            )
        self._read_back(name, _hasher(data).digest())
        self.check()  # frees the old clusters

    def _edit_record(
        self, fd: int, first: int, edit: Callable[[bytes], bytes], folder: int | None = None
    ) -> None:
        """`first` and `folder` are the first clusters of the file and of its folder; None is the top."""
        origin, size, root = _geometry(fd)
        table, cluster = _table(fd), folder or root
        while 2 <= cluster < len(table):
            records = _read_sectors(fd, origin + cluster * size, size)
            if (at := _record_of(records, first)) is not None:
                _patch(fd, origin + cluster * size, records[:at] + edit(records[at : at + 32]))
                return
            cluster = table[cluster]
        raise Error(f"{self._name} has lost a file", hint=_FAILING, code=Code.DAMAGED_DISK)

    def zero_free_space(self) -> None:
        """A power cut can add a free cluster to a folder, whose old content would then pass for files."""
        with self._direct() as fd:
            origin, size, _ = _geometry(fd)
            table, start = _table(fd), 2
            for is_used, group in itertools.groupby(table[2:], bool):
                end = start + len(list(group))
                for at in range(start * size, start * size if is_used else end * size, _BLOCK):
                    length = min(_BLOCK, end * size - at)
                    if _read_sectors(fd, origin + at, length) != bytes(length):
                        with mmap.mmap(-1, length) as zeros:
                            os.pwrite(fd, zeros, origin + at)
                start = end
            os.fsync(fd)

    @contextmanager
    def _direct(self) -> Iterator[int]:
        """Direct, because the page cache would write a sector's neighbours as well."""
        fd = os.open(self.device, os.O_RDWR | os.O_DIRECT)
        try:
            yield fd
        finally:
            os.close(fd)

    def _clusters(self, name: str) -> list[int]:
        spans = re.findall(rb"<(\d+)(?:-(\d+))?>", self._tool("mshowfat", _existing(name)))
        return [cluster for first, last in spans for cluster in range(int(first), int(last or first) + 1)]

    def check(self) -> bool:
        """Makes the filesystem safe to write to. Returns whether it had to be repaired."""
        try:
            os.close(os.open(self.device, os.O_RDONLY | os.O_EXCL))
        except OSError as error:
            if error.errno != errno.EBUSY:
                raise
            raise Error(f"{self._name} is mounted", hint="Unmount it first.", code=Code.BUSY) from None
        if self._is_sound():
            return False
        # One repair can uncover the next, as with a folder whose cluster was never written.
        for _ in range(_REPAIRS):
            run("fsck.fat", "-a", self.device, check=False)
            self.flush()
            if self._is_sound():
                break
        else:
            raise Error(
                f"{self._name} is damaged, and fsck.fat cannot repair it",
                hint=_FAILING,
                code=Code.DAMAGED_DISK,
            )
        for name in self.names(""):
            if re.fullmatch(r"FSCK\d+\.REC", name, re.IGNORECASE):
                self.delete(name)  # clusters that belonged to no file
        return True

    def _is_sound(self) -> bool:
        return not run("fsck.fat", "-n", self.device, check=False).returncode

    def flush(self) -> None:
        fd = os.open(self.device, os.O_RDONLY)
        try:
            os.fsync(fd)
            os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)  # so that the next read asks the card
        finally:
            os.close(fd)

    def _read_back(self, name: str, sha256: bytes) -> None:
        self.flush()
        if self.sha256(name) != sha256:
            raise Error(
                f"{self._name} did not keep what was written to {name}", hint=_FAILING, code=Code.DAMAGED_DISK
            )


def _hasher(data: bytes = b"") -> "HASH":
    import hashlib  # loading OpenSSL would be a tenth of the time of `status`

    return hashlib.sha256(data)


def _geometry(fd: int) -> tuple[int, int, int]:
    """Where cluster 0 would lie, the size of a cluster, and the root folder's first."""
    boot = _read_sectors(fd, 0, SECTOR)
    sector, per_cluster, reserved, fats = struct.unpack_from("<HBHB", boot, 11)
    fat_sectors, root = struct.unpack_from("<I4xI", boot, 36)
    return (reserved + fats * fat_sectors - 2 * per_cluster) * sector, per_cluster * sector, root


def _table(fd: int) -> list[int]:
    """For each cluster, the next one of its file. 0 marks a free one."""
    boot = _read_sectors(fd, 0, SECTOR)
    sector, reserved, sectors, fat_sectors = struct.unpack_from("<HxH16xII", boot, 11)
    origin, size, _ = _geometry(fd)
    table = _read_sectors(fd, reserved * sector, fat_sectors * sector)
    count = (sectors * sector - origin) // size
    return [entry & 0x0FFFFFFF for [entry] in struct.iter_unpack("<I", table[: 4 * count])]


def _record_of(records: bytes, cluster: int) -> int | None:
    """Where a folder's records describe the file that starts at `cluster`."""
    for at in range(0, len(records), 32):
        first, attributes, high, low = struct.unpack_from("<B10xB8xH4xH", records, at)
        if first not in (0, 0xE5) and attributes != 0x0F and high << 16 | low == cluster:
            return at
    return None


def _read_sectors(fd: int, offset: int, size: int) -> bytes:
    with mmap.mmap(-1, size) as aligned:
        os.preadv(fd, [aligned], offset)
        return aligned.read()


def _patch(fd: int, offset: int, data: bytes) -> None:
    for at in range(0, len(data), SECTOR):
        old = _read_sectors(fd, offset + at, SECTOR)
        part = data[at : at + SECTOR]
        if not old.startswith(part):
            with mmap.mmap(-1, SECTOR) as aligned:
                aligned.write(part + old[len(part) :])
                os.pwrite(fd, aligned, offset + at)
    os.fsync(fd)
