"""The two slots for boot sets on a card, and the files that tell the Pi's firmware which one to start.

The slot "" stands for the files with which the first release flashed a card. They are never changed.
"""

import re
import time
from collections.abc import Iterable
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
# The Pi 4's first stable EEPROM with tryboot. The one that became the default in April 2021 is from March.
_FIRST_WITH_TRYBOOT = "2020-12-11"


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

    def eeprom_warning(self) -> str | None:
        built = int.from_bytes(self._chosen("bootloader/build-timestamp") or b"")
        date = time.strftime("%Y-%m-%d", time.gmtime(built)) if built else ""
        if not (self.lacks_tryboot() or "" < date < _FIRST_WITH_TRYBOOT):
            return None
        age = f", built on {date}," if date else ""
        return f"the EEPROM{age} is too old to try a new boot set; update it with Raspberry Pi Imager"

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
        self._carry_over(slot, files)
        return Slot(slot, files.id)

    def _write(self, files: BootSet, slot: str, lacking: dict[str, list[str]]) -> None:
        if main_file(slot) in map(str.lower, self._firmware.walk()):
            self._firmware.delete(main_file(slot))  # the mark of a whole set goes first
        present = {}
        for partition, fat in self._partitions.items():
            wanted = files.files(partition, slot)
            _keep_only(fat, slot, wanted.keys() - lacking[partition])
            present[partition] = set(map(str.lower, fat.walk()))
            lacking[partition] += [
                name for name in wanted.keys() - lacking[partition] if name.lower() not in present[partition]
            ]
            needed = _SLACK + sum(wanted[name].stat().st_size for name in lacking[partition])
            if needed > (free := fat.free()):
                raise Error(
                    f"it needs {format_size(needed)} on the {partition} partition, "
                    f"and {format_size(free)} are free",
                    code=Code.NO_SPACE,
                )
        self._firmware.zero_free_space()
        for partition, fat in self._partitions.items():
            wanted, known = files.files(partition, slot), present[partition]
            for folder in sorted(_folders(wanted)):
                if folder.lower() not in known:
                    fat.make_folder(folder[:-1])
            sizes = {name: wanted[name].stat().st_size for name in lacking[partition]}
            with progress.step(f"Copying the boot set to {partition}", sum(sizes.values())) as advance:
                for name, size in sizes.items():
                    fat.copy(name, wanted[name], files.hashes[wanted[name]])
                    advance(size)

    def _owners_lines(self) -> list[owner_lines.Line]:
        """Those in config.txt."""
        active = self.active()
        generated = self._firmware.read_optional(main_file(active.name)) if active.name else b""
        is_lost = active.name and boot_set.started_by(generated or b"")[0] != active.name
        return owner_lines.added(self._firmware.read(CONFIG), None if is_lost else generated)

    def _settings(self, slot: str) -> list[bytes]:
        """The files in which a slot's release has its lines."""
        names = [main_file(slot), f"slot-{slot}/settings.txt"] if slot else [main_file(slot)]
        return [self._firmware.read_optional(name) or b"" for name in names]

    def _config(self, slot: str) -> bytes:
        """The config.txt that starts a slot on this card. The slot's own copy never has an owner's line."""
        generated = self._firmware.read(main_file(slot))
        if not (kept := owner_lines.for_main_file(self._owners_lines(), self._settings(slot))):
            return generated
        return (generated.rstrip() + b"\n" + kept).ljust(SECTOR, b"\n")

    def _carry_over(self, slot: str, files: BootSet | None) -> None:
        """The owner's lines and overlays: the set has its trial with them, and its commit loses none."""
        fat, active = self._firmware, self.active().name
        if slot == active:
            return
        if not active:
            self._put(main_file(""), fat.read(CONFIG))
        owners = fat.read_optional(OWNERS_FILE)
        if lines := owner_lines.for_owners_file(self._owners_lines(), self._settings(slot), owners or b""):
            if owners is None:
                fat.create(OWNERS_FILE, lines)
            else:
                fat.replace(OWNERS_FILE, owners + lines)
        if not files:
            return
        shipped = set(map(str.lower, files.files("firmware", slot)))
        for name in sorted(owner_lines.files_named(fat.read_optional)):
            # Only from where the firmware has found it so far. Any other has never been booted with.
            source, target = f"slot-{active}/{name}" if active else name, f"slot-{slot}/{name}"
            if target.lower() not in shipped and (data := fat.read_optional(source)):
                self._put(target, data)

    def _put(self, name: str, data: bytes) -> None:
        if self._firmware.read_optional(name) != data:
            self._firmware.create(name, data)

    def holds(self, slot: Slot) -> bool:
        config = self._firmware.read_optional(main_file(slot.name))
        return config is not None and Slot(*boot_set.started_by(config)) == slot

    def aim_tryboot(self, slot: str) -> str:
        """Has a tryboot start this slot. Returns the program on the boot partition that asks for one."""
        self._firmware.check()
        self._put(TRYBOOT, self._firmware.read(CONFIG) if slot == self.active().name else self._config(slot))
        return f"/EFI/abupdate/slot-{slot or self.active().name or SLOTS[0]}/tryboot.efi"

    def activate(self, slot: str, files: BootSet | None) -> None:
        """It takes effect by the write of one sector. `files` is the slot's set, if it has one."""
        self._firmware.check()
        if slot == self.active().name:
            return
        self._carry_over(slot, files)
        old, new = self._firmware.read(CONFIG), self._config(slot)
        if not (len(old) == len(new) == SECTOR and self._firmware.overwrite(CONFIG, new)):
            self._firmware.replace(CONFIG, new)


def _folders(names: Iterable[str]) -> set[str]:
    return {f"{parent}/" for name in names for parent in Path(name).parents[:-1]}


def _keep_only(fat: Fat, slot: str, sound: set[str]) -> None:
    """Deletes all else in a slot; or everything, if a file there can only go with its folder."""

    def delete_all_but(kept: set[str]) -> None:
        stale = {name for name in fat.walk() if is_in_slot(name, slot) and name.lower() not in kept}
        if tops := sorted(name.rstrip("/") for name in stale if not _folders([name]) & stale):
            fat.delete_trees(*tops)

    try:
        delete_all_but(set(map(str.lower, sound | _folders(sound))))
    except Error:  # mtools cannot spell every name, such as one with an emoji
        fat.check()
        delete_all_but(set())
