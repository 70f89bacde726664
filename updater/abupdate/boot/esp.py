"""The boot partition's contents: entries, kernels, initrds and device trees."""

import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from abupdate import progress
from abupdate.boot import entries
from abupdate.boot.entries import BootEntry, EntryState
from abupdate.disk.fat import Fat
from abupdate.errors import Code, Error

if TYPE_CHECKING:
    from abupdate.tree.listing import Entry

BootFiles = Mapping[str, "Entry"]  # by name on the boot partition

# For the entry, the rounding to clusters, and U-Boot's rewriting of its variable file.
_SLACK = 256 * 1024


class Esp:
    def __init__(self, fat: Fat) -> None:
        self.fat = fat
        self._entries: dict[str, BootEntry | None] | None = None
        self._checked = False

    def check(self) -> bool:
        """Must come before any write, and before any decision to write. Returns whether it repaired."""
        repaired = self.fat.check()
        self._entries, self._checked = None, True
        return repaired

    def _all(self) -> dict[str, BootEntry | None]:
        if self._entries is None:
            names = filter(entries.is_ours, self.fat.names(entries.FOLDER))
            self._entries = {name: self._read(name) for name in names}
        return self._entries

    def _read(self, name: str) -> BootEntry | None:
        try:
            data = self.fat.read(f"{entries.FOLDER}/{name}")
        except Error:
            # Before the check, that is what a power cut leaves. After it, it is an I/O error,
            # and taking the entry for garbage would have its release removed.
            if self._checked:
                raise
            return None
        return entries.decode(name, data)

    def entries(self) -> list[BootEntry]:
        """In the order in which systemd-boot prefers them."""
        return sorted(filter(None, self._all().values()), key=entries.boot_order)

    def default(self) -> BootEntry:
        if not self.entries():
            raise Error(
                "the boot partition has no entry of abupdate's",
                hint="Flash the card anew.",
                code=Code.DAMAGED_DISK,
            )
        return self.entries()[0]

    def _write(self, entry: BootEntry, *, in_place: bool) -> BootEntry:
        name = f"{entries.FOLDER}/{entry.name}"
        self._entries = None
        if not in_place:
            self.fat.create(name, entry.encode())
        elif not self.fat.overwrite(name, entry.encode()):
            raise Error(
                f"cannot rewrite the boot entry {entry.name} in place",
                hint="Flash the card anew.",
                code=Code.DAMAGED_DISK,
            )
        return entry

    def add(self, entry: BootEntry) -> BootEntry:
        return self._write(entry, in_place=False)

    def make_default(self, entry: BootEntry) -> BootEntry:
        """One sector, in place. This is the commit point of a commit and of a rollback."""
        rank = max(other.rank for other in self.entries()) + 1
        return self._write(entry._replace(standing=EntryState.COMMITTED, rank=rank), in_place=True)

    def needed_for(self, files: BootFiles) -> int:
        present = self._boot_files()
        return _SLACK + sum(file.size for name, file in files.items() if name not in present)

    def lacking(self, files: BootFiles) -> BootFiles:
        """Those of the files that are missing or damaged."""
        return {name: file for name, file in files.items() if self.fat.sha256(name) != file.sha256}

    def copy(self, files: BootFiles, tree: Path) -> None:
        for name, file in files.items():
            with progress.step(f"Copying {name.rpartition('.')[2]}", file.size):
                self.fat.copy(name, tree / os.fsdecode(file.path), file.sha256)

    def _boot_files(self) -> set[str]:
        return {f"{entries.BOOT_FILES}/{name}" for name in self.fat.names(entries.BOOT_FILES)}

    def retain(self, installs: Collection[int]) -> None:
        """Removes all other entries, and after that the boot files that no entry names."""
        for name, entry in self._all().items():
            if not entry or entry.install not in installs:
                self._entries = None
                self.fat.delete(f"{entries.FOLDER}/{name}")
        used = {name for entry in self.entries() for name in entry.files}
        for name in self._boot_files() - used:
            if name.rpartition(".")[2] in entries.KINDS:
                self.fat.delete(name)
