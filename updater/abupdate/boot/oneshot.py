"""systemd-boot's one-shot entry, which it clears as it boots it."""

import os
from pathlib import Path
from typing import Protocol

from abupdate import log
from abupdate.boot import variables
from abupdate.disk.fat import Fat
from abupdate.errors import Code, Error
from abupdate.process import run

_ONE_SHOT = "LoaderEntryOneShot-4a67b082-0a4c-41cf-b6c7-440b29bb8c4f"
# Newer U-Boots accept writes at run time, forget them at reset, and say so with this variable.
_VOLATILE = "RTStorageVolatile-b2ac5fc9-92b7-4acd-aeac-11e818c3130c"


class OneShot(Protocol):
    def get(self) -> str | None: ...

    def program(self) -> str | None: ...

    def set(self, entry: str | None, program: str | None = None) -> None:
        """`program` is an EFI program on the boot partition, to be started once before systemd-boot."""


class InFile:
    """In U-Boot's variable file, since Linux cannot set variables under U-Boot."""

    def __init__(self, fat: Fat) -> None:
        self._fat = fat

    def _read(self) -> bytes:
        try:
            return self._fat.read(variables.FILE)
        except Error as error:  # a power cut while U-Boot rewrote it
            log.ignored("reading U-Boot's variables", error)
            return b""

    def get(self) -> str | None:
        return variables.one_shot(self._read())

    def program(self) -> str | None:
        return variables.boot_next(self._read())

    def set(self, entry: str | None, program: str | None = None) -> None:
        old = self._read()
        new = variables.with_one_shot(old, entry, program)
        differs = (variables.one_shot(old), variables.boot_next(old)) != (entry, program)
        if differs and not (old and self._fat.overwrite(variables.FILE, new)):
            # The file is lost, or has outgrown its cluster. U-Boot makes its own variables anew.
            self._fat.create(variables.FILE, variables.with_one_shot(b"", entry, program))


class InFirmware:
    def __init__(self, efivars: Path) -> None:
        self._path = efivars / _ONE_SHOT

    def get(self) -> str | None:
        try:
            return self._path.read_bytes()[4:].decode("utf-16-le", errors="replace").rstrip("\0") or None
        except FileNotFoundError:
            return None

    def program(self) -> str | None:
        return None  # only a Pi has a use for one, and it runs U-Boot

    def set(self, entry: str | None, program: str | None = None) -> None:
        if self.get() != entry:
            run("bootctl", "set-oneshot", entry or "")
        if self.get() != entry:
            raise Error(
                "the firmware did not keep the one-shot entry",
                hint="Its variable store may be full.",
                code=Code.IO_ERROR,
            )


def choose(root: Path | None, fat: Fat) -> OneShot:
    if not root:
        return InFile(fat)
    efivars = root / "sys/firmware/efi/efivars"
    writable = efivars.is_mount() and not os.statvfs(efivars).f_flag & os.ST_RDONLY
    return InFirmware(efivars) if writable and not (efivars / _VOLATILE).exists() else InFile(fat)
