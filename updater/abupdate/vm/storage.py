"""A machine's disks, as QEMU's block nodes, and the faults that they can be given.

From the guest down: the paths, if there are two; "disk"; blkdebug, while I/O fails; blklogwrites, if the
writes are recorded; and an overlay on the image. Faults last through resets and power cuts.
"""

import errno
import itertools
import json
from pathlib import Path
from typing import Any, Literal

from abupdate.disk import table
from abupdate.disk.table import SECTOR
from abupdate.errors import Code, Error
from abupdate.host.tools import Tools
from abupdate.process import run
from abupdate.vm.qemu import Qemu, escaped

Io = Literal["read", "write"]

# A power of two, as QEMU's SD card needs, and larger than the image, as a real card is.
CARD_SIZE = 8 * 1024**3


class Storage:
    def __init__(
        self,
        tools: Tools,
        image: Path,
        work: Path,
        *,
        paths: int,
        log: Path | None,
        has_pci: bool,
        reuse: bool,
    ) -> None:
        self._tools, self._overlay, self._log = tools, work / "card.qcow2", log
        self._image, self._has_pci = image, has_pci
        size = str(max(CARD_SIZE, 1 << (image.stat().st_size - 1).bit_length()))
        if not (reuse and self._overlay.exists()):
            self._cover(image, self._overlay, size)
        if log:
            log.write_bytes(b"")
        self.read_only = False
        self.second_disk: Path | None = None
        self._stick: Path | None = None  # the overlay on the USB disk
        self._usb = "usb"
        self._drives: list[str | None] = [f"drive{number}" for number in range(paths)]  # None while pulled
        self._rules: list[dict[str, Any]] = []
        self._numbers = itertools.count()

    def _cover(self, image: Path, overlay: Path, *size: str) -> Path:
        # By its name alone if it lies beside the overlay, so that the two can be copied together.
        backing = (
            "-F",
            "raw",
            "-b",
            f"./{image.name}" if image.parent == overlay.parent else image.absolute(),
        )
        run(*self._tools.command("qemu-img", "create", "-f", "qcow2", *backing, overlay, *size))
        return overlay

    def choose_usb_disk(self, image: Path | None) -> None:
        """What the guest writes to it lasts through resets, and never reaches the image."""
        self._usb = f"usb{next(self._numbers)}"
        self._stick = image and self._cover(image, self._overlay.with_name(f"{self._usb}.qcow2"))

    def export(self, path: Path) -> None:
        run(*self._tools.command("qemu-img", "convert", "-O", "raw", self._overlay, path.absolute()))

    def copy_partition(self, name: str, path: Path) -> str:
        """Saves the card up to that partition's end. Returns how mtools names the partition in the copy."""
        partition = table.read(self._image, self._tools.command("sfdisk"))[name]
        blocks = ("bs=1M", f"count={-(-(partition.offset + partition.size) // 2**20)}")
        run(
            *self._tools.command(
                "qemu-img", "dd", "-f", "qcow2", *blocks, f"if={self._overlay}", f"of={path}"
            )
        )
        return f"{path}@@{partition.offset}"

    def arguments(self) -> list[str]:
        def file(path: Path) -> dict[str, Any]:
            # The host's own disk is not under test.
            return {"driver": "file", "filename": str(path), "cache": {"no-flush": True}}

        card: dict[str, Any] = {"driver": "qcow2", "file": file(self._overlay)}
        if self._log:
            resume = {"log-append": bool(self._log.stat().st_size)}
            card = {"driver": "blklogwrites", "file": card, "log": file(self._log), **resume}
        nodes = [{**card, "node-name": "card", "read-only": self.read_only}, self._top("card")]
        arguments = [word for node in nodes for word in ("-blockdev", json.dumps(node))]
        for number, drive in enumerate(self._drives):
            name = drive or f"pulled{number}"
            arguments += ["-device", f"virtio-scsi-pci,id=scsi{number}"]
            arguments += ["-drive", _path_drive(name), "-device", json.dumps(_path_device(number, name))]
        if self.second_disk:
            arguments += ["-drive", f"id=second,if=none,format=raw,file={escaped(self.second_disk)}"]
            scsi = "scsi-hd,bus=scsi1.0,serial=second,wwn=0x5000000000000002"
            arguments += ["-device", f"{scsi if self._drives else 'virtio-blk-pci'},drive=second"]
        if self._stick:
            arguments += ["-drive", f"id=stick,if=none,format=qcow2,file={escaped(self._stick)}"]
            arguments += ["-device", "qemu-xhci"] if self._has_pci else []
            arguments += ["-device", f"usb-storage,id={self._usb},drive=stick"]
        return arguments

    def _top(self, below: str) -> dict[str, Any]:
        return {"driver": "raw", "node-name": "disk", "file": below, "read-only": self.read_only}

    def renew_faults(self, qemu: Qemu) -> None:
        """For a QEMU that has not yet run the guest."""
        for number, drive in enumerate(self._drives):
            if not drive:
                qemu.monitor(f"drive_del pulled{number}")
        if self._rules:
            self._inject(qemu)

    def fail_io(self, qemu: Qemu | None, kinds: tuple[Io, ...], offset: int | None) -> None:
        where = {} if offset is None else {"sector": offset // SECTOR}
        self._rules = [
            {"event": f"{kind}_aio", "iotype": kind, "errno": errno.EIO, **where} for kind in kinds
        ]
        if qemu:
            self._inject(qemu)

    def _inject(self, qemu: Qemu) -> None:
        # blkdebug's rules are fixed when it opens, so each set of them gets a node of its own.
        name = f"faults{next(self._numbers)}"
        node = {"driver": "blkdebug", "node-name": name, "image": "card", "read-only": self.read_only}
        # QEMU refuses an empty list.
        qemu.execute("blockdev-add", {**node, "inject-error": self._rules} if self._rules else node)
        qemu.execute("blockdev-reopen", {"options": [self._top(name)]})

    def _drive(self, number: int) -> str | None:
        if number not in range(len(self._drives)):
            raise Error(
                f"this machine has no path {number}",
                hint="Board.MULTIPATH has the paths 0 and 1.",
                code=Code.INVALID_ARGUMENT,
            )
        return self._drives[number]

    def pull_path(self, qemu: Qemu | None, number: int) -> None:
        if (drive := self._drive(number)) and qemu:
            qemu.monitor(f"drive_del {drive}")
        self._drives[number] = None

    def restore_path(self, qemu: Qemu | None, number: int) -> None:
        if self._drive(number):
            return
        # QEMU takes its time to free the old name.
        drive = self._drives[number] = f"restored{next(self._numbers)}"
        if qemu:
            # A device cannot be given another drive, so the guest sees it go and come back.
            qemu.execute("device_del", {"id": f"path{number}"})
            qemu.monitor(f"drive_add 0 {_path_drive(drive)}")
            qemu.execute("device_add", _path_device(number, drive))

    def pull_usb_disk(self, qemu: Qemu | None) -> None:
        if qemu and self._stick:
            qemu.execute("device_del", {"id": self._usb})
        self._stick = None

    def insert_usb_disk(self, qemu: Qemu, path: Path) -> None:
        self.pull_usb_disk(qemu)
        self.choose_usb_disk(path)
        file = {"driver": "file", "filename": str(self._stick)}
        qemu.execute("blockdev-add", {"driver": "qcow2", "file": file, "node-name": f"{self._usb}-file"})
        qemu.execute("device_add", {"driver": "usb-storage", "id": self._usb, "drive": f"{self._usb}-file"})


def _path_drive(name: str) -> str:
    # drive_del needs a drive, and of the formats only blkdebug lets a drive name an existing node.
    return f"id={name},if=none,driver=blkdebug,image=disk"


def _path_device(number: int, drive: str) -> dict[str, object]:
    return {
        "driver": "scsi-hd",
        "id": f"path{number}",
        "bus": f"scsi{number}.0",
        "drive": drive,
        "serial": "card",
        "wwn": 0x5000000000000001,
        "share-rw": True,
    }
