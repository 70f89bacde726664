"""What an update cannot change on the devices that have shipped: their partitions and their firmware."""

from pathlib import Path

from abupdate import progress
from abupdate.boot import entries
from abupdate.build.image.disk_image import Sizes
from abupdate.build.lock import FILE, Lock
from abupdate.errors import Code, Error
from abupdate.progress import format_size
from abupdate.release.manifest import Manifest
from abupdate.tree.listing import digest


def check_room(release: Manifest, sizes: Sizes, lock: Lock) -> None:
    """An update needs room for two releases, with a fifth to spare, and for three sets of boot files."""
    needs = {
        "system": sum(entry.size for entry in release.entries) * 5 // 2,
        "esp": sum(file.size for file in entries.boot_files(release).values()) * 3,
    }
    for name, needed in needs.items():
        size = getattr(sizes, name)
        shipped = lock.partitions.get(name, size)
        if needed > min(size, shipped):
            remedy = f"set --size {name}=SIZE"
            if name in lock.partitions and needed > shipped:
                remedy = f"if no device has shipped, delete 'partitions' in {FILE} and {remedy}"
            raise Error(
                f"the release is too large to be updated: it needs a {name} partition of "
                f"{format_size(needed)}, and devices have {format_size(min(size, shipped))}",
                hint=f"Make it smaller, or {remedy}.",
                code=Code.NO_SPACE,
            )


def note_image(sizes: Sizes, lock: Lock) -> None:
    for name in ("system", "esp"):
        size = getattr(sizes, name)
        lock.partitions[name] = min(size, lock.partitions.get(name, size))


def note_firmware(folder: Path, lock: Lock) -> None:
    files = (path for path in folder.rglob("*") if path.is_file())
    now = {str(path.relative_to(folder)): digest(path.read_bytes()).hex()[:16] for path in files}
    if lock.firmware and (changed := sorted({name for name, _ in now.items() ^ lock.firmware.items()})):
        progress.warn(f"the firmware partition has changed, which no update carries: {', '.join(changed)}")
    lock.firmware = now
