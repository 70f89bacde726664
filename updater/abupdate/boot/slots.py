"""The two slots for boot sets on a card, and the files that tell the Pi's firmware which one to start.

The slot "" stands for the files with which the first release flashed a card. They are never changed.
"""

import re
from pathlib import Path
from typing import NamedTuple

from abupdate import progress
from abupdate.boot import boot_set, owner_lines
from abupdate.boot.boot_set import CONFIG, OWNERS_FILE, SLOTS, TRYBOOT, BootSet, is_in_slot, main_file
from abupdate.disk.fat import Fat
from abupdate.disk.table import SECTOR
from abupdate.errors import Code, Error
from abupdate.progress import format_size

# For folders, and for the rounding of each file to clusters.
_SLACK = 512 * 1024
_LOADER_VARIABLE = "sys/firmware/efi/efivars/LoaderImageIdentifier-4a67b082-0a4c-41cf-b6c7-440b29bb8c4f"
_CAN_TRYBOOT = 1 << 3


class Slot(NamedTuple):
    name: str
    id: str  # of the set in it


class Slots:
    def __init__(self, firmware: Fat, esp: Fat, root: Path | None) -> None:
        self._firmware, self._root = firmware, root
        self._partitions = {"firmware": firmware, "esp": esp}

    def active(self) -> Slot:
        """The one that an ordinary boot starts."""
        return Slot(*boot_set.started_by(self._firmware.read(CONFIG)))

    def idle(self) -> str:
        return SLOTS[self.active().name == SLOTS[0]]

    # What the firmware says about this boot.

    def board(self) -> bytes | None:
        """The machine's most exact name in its device tree. None for a disk on a workstation."""
        if not self._root:
            return None
        names = self._root / "sys/firmware/devicetree/base/compatible"
        return names.read_bytes().partition(b"\0")[0] if names.exists() else b""

    def are_used(self) -> bool:
        """Only a Pi's firmware reads them. A disk on a workstation is taken to be for one."""
        return (board := self.board()) is None or board.startswith(b"raspberrypi,")

    def _chosen(self, name: str) -> bytes | None:
        path = self._root and self._root / "sys/firmware/devicetree/base/chosen" / name
        return path.read_bytes() if path and path.exists() else None

    def booted(self) -> str:
        text = self._chosen("os_prefix")
        # With a release's own device tree, the firmware's notes are lost. systemd-boot's path says as much.
        if text is None and self._root and (variable := self._root / _LOADER_VARIABLE).exists():
            text = variable.read_bytes().replace(b"\0", b"")
        match = re.search(rb"slot-([ab])", (text or b"").lower())
        return match[1].decode() if match else ""

    def was_tryboot(self) -> bool:
        return any(self._chosen("bootloader/tryboot") or b"")

    def lacks_tryboot(self) -> bool:
        """Only the Pi 4 and 5 say what they can do, and even they may promise too much."""
        capabilities = self._chosen("bootloader/capabilities")
        return capabilities is not None and not int.from_bytes(capabilities) & _CAN_TRYBOOT

    # Changes.

    def damaged(self, files: BootSet, slot: str) -> dict[str, list[str]]:
        """For each partition, the files of a set that the slot lacks or has otherwise."""
        return {
            partition: [
                name
                for name, path in files.files(partition, slot).items()
                if fat.sha256(name) != files.hashes[path]
            ]
            for partition, fat in self._partitions.items()
        }

    def fill(self, files: BootSet) -> Slot:
        """Puts a set into the idle slot, writing only what differs. No tryboot may be armed meanwhile."""
        self._firmware.check()
        slot = self.idle()
        config, lacking = files.config(slot), self.damaged(files, slot)
        if any(lacking.values()) or self._firmware.read_optional(main_file(slot)) != config:
            self._write(files, slot, lacking)
            self._firmware.create(main_file(slot), config)
        self._keep_lines(slot)
        return Slot(slot, files.id)

    def _write(self, files: BootSet, slot: str, lacking: dict[str, list[str]]) -> None:
        present = {partition: fat.walk() for partition, fat in self._partitions.items()}
        for partition, fat in self._partitions.items():
            wanted = files.files(partition, slot)
            sound = {name.lower() for name in wanted.keys() - lacking[partition]}
            mine = (name for name in present[partition] if is_in_slot(name, slot) and name[-1] != "/")
            # The mark of a whole set goes first.
            stale = sorted((name for name in mine if name.lower() not in sound), key=main_file(slot).__ne__)
            for names in filter(None, (stale[:1], stale[1:])):
                fat.delete(*names)
            needed = _SLACK + sum(wanted[name].stat().st_size for name in lacking[partition])
            if needed > (free := fat.free()):
                raise Error(
                    f"it needs {format_size(needed)} on the {partition} partition, "
                    f"and {format_size(free)} are free",
                    code=Code.NO_SPACE,
                )
        self._firmware.zero_free_space()
        for partition, fat in self._partitions.items():
            wanted, known = files.files(partition, slot), {name.lower() for name in present[partition]}
            for folder in sorted({f"{parent}/" for name in wanted for parent in Path(name).parents[:-1]}):
                if folder.lower() not in known:
                    fat.make_folder(folder[:-1])
            sizes = {name: wanted[name].stat().st_size for name in lacking[partition]}
            with progress.step(f"Copying the boot set to {partition}", sum(sizes.values())) as advance:
                for name, size in sizes.items():
                    fat.copy(name, wanted[name], files.hashes[wanted[name]])
                    advance(size)

    def _keep_lines(self, slot: str) -> None:
        """So that the set has its trial with them, and its commit loses none."""
        fat, active = self._firmware, self.active().name
        config, owners = fat.read(CONFIG), fat.read_optional(OWNERS_FILE)
        written = fat.read_optional(main_file(active)) if active else owner_lines.FIRST_RELEASE
        if not active:
            self._put(main_file(""), config)
        if written is None:
            return  # the owner's lines cannot be told from those that start the old set
        new = (fat.read_optional(name) or b"" for name in (main_file(slot), f"slot-{slot}/settings.txt"))
        if lines := owner_lines.added(config, [written, owners or b"", *new]):
            if owners is None:
                fat.create(OWNERS_FILE, lines)
            else:
                fat.replace(OWNERS_FILE, owners + lines)

    def _put(self, name: str, data: bytes) -> None:
        if self._firmware.read_optional(name) != data:
            self._firmware.create(name, data)

    def holds(self, slot: Slot) -> bool:
        config = self._firmware.read_optional(main_file(slot.name))
        return config is not None and Slot(*boot_set.started_by(config)) == slot

    def aim_tryboot(self, slot: str) -> str:
        """Has a tryboot start this slot. Returns the program on the boot partition that asks for one."""
        self._firmware.check()
        self._put(TRYBOOT, self._firmware.read(CONFIG if slot == self.active().name else main_file(slot)))
        return f"/EFI/abupdate/slot-{slot or self.active().name or SLOTS[0]}/tryboot.efi"

    def activate(self, slot: str) -> None:
        """It takes effect by the write of one sector."""
        self._firmware.check()
        if slot:
            self._keep_lines(slot)
        old, new = self._firmware.read(CONFIG), self._firmware.read(main_file(slot))
        if old != new and not (len(old) == len(new) == SECTOR and self._firmware.overwrite(CONFIG, new)):
            self._firmware.replace(CONFIG, new)
