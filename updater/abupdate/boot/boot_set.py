"""A boot set, as a release carries it: all that runs before the kernel."""

import re
from functools import cached_property
from pathlib import Path

from abupdate.disk.table import SECTOR
from abupdate.errors import Code, Error

FOLDER = "usr/lib/abupdate/boot-set"
SLOTS = ("a", "b")
CONFIG, TRYBOOT, OWNERS_FILE = "config.txt", "tryboot.txt", "usercfg.txt"
# The stage that loads start.elf reads these settings, and it follows no include.
CHOOSE_FIRMWARE = ("start_file", "fixup_file", "start_x", "start_debug")
FIRST_STAGE = (
    *("gpu_mem", "gpu_mem_256", "gpu_mem_512", "gpu_mem_1024", "total_mem"),
    *("bootcode_delay", "sdram_freq", "uart_2ndstage"),
)
_HEADING = "# abupdate boot set {id} in slot {slot}. Edit usercfg.txt instead.\n"


def in_slot(text: str, slot: str) -> str:
    return text.replace("-@", f"-{slot}")


def main_file(slot: str) -> str:
    """Each slot holds the config.txt that starts it. It is written last, and so marks a whole set."""
    return f"slot-{slot}/main.txt" if slot else "noslots.txt"


def started_by(config: bytes) -> tuple[str, str]:
    """The slot that a config.txt starts, and the ID of its set. Both are empty on a card without slots."""
    # Not by the heading, which someone may have edited: the active slot must never pass for the idle one.
    slot = [b"", *re.findall(rb"(?m)^\s*os_prefix=slot-([ab])/", config)][-1]
    heading = re.search(rb"# abupdate boot set ([0-9a-f]{16}) in slot %s\." % slot, config)
    return slot.decode(), heading[1].decode() if heading else ""


class BootSet:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    @classmethod
    def of(cls, tree: Path) -> "BootSet | None":
        """None for a release from before there were boot sets."""
        return cls(tree / FOLDER) if (tree / FOLDER / CONFIG).is_file() else None

    @cached_property
    def hashes(self) -> dict[Path, bytes]:
        import hashlib  # not for `status`

        paths = sorted(path for path in self._folder.rglob("*") if path.is_file())
        return {path: hashlib.sha256(path.read_bytes()).digest() for path in paths}

    @cached_property
    def id(self) -> str:
        import hashlib

        listing = (
            bytes(path.relative_to(self._folder)) + b"\0" + sha256 for path, sha256 in self.hashes.items()
        )
        return hashlib.sha256(b"".join(listing)).hexdigest()[:16]

    def files(self, partition: str, slot: str) -> dict[str, Path]:
        """By their names on that partition."""
        top = self._folder / partition
        names = {str(path.relative_to(top)): path for path in self.hashes if path.is_relative_to(top)}
        if stray := [name for name in names if not is_in_slot(in_slot(name, slot), slot)]:
            raise Error(f"its file {stray[0]} lies outside the slot", code=Code.BAD_RELEASE)
        return {in_slot(name, slot): path for name, path in names.items()}

    def config(self, slot: str) -> bytes:
        """Always one sector, so that a commit can overwrite it in place."""
        template = (self._folder / CONFIG).read_text(errors="replace")
        data = (_HEADING.format(id=self.id, slot=slot) + in_slot(template, slot)).encode()
        if len(data) > SECTOR:
            raise Error(f"its {CONFIG} is longer than a sector", code=Code.BAD_RELEASE)
        return data.ljust(SECTOR, b"\n")


def is_in_slot(name: str, slot: str) -> bool:
    """The start files lie at the top, since the Pi 3's first stage may not look in folders."""
    return bool(
        re.fullmatch(rf"(efi/abupdate/)?slot-{slot}(/.*)?|(start|fixup)4?-{slot}\.\w+/?", name.lower())
    )
