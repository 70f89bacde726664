"""What an update cannot change on the devices that have shipped: their partitions, and a few files."""

from pathlib import Path

from abupdate import progress
from abupdate.boot import entries
from abupdate.build.boot import boot_set
from abupdate.build.image.disk_image import Sizes
from abupdate.build.project.lock import FILE, Lock
from abupdate.errors import Code, Error
from abupdate.progress import format_size
from abupdate.release.manifest import Manifest
from abupdate.tree.listing import digest

# What the first release left on the firmware partition. A card that is updated from it keeps that.
_FIRST_RELEASE = 22_000_000


def _size_in_set(release: Manifest, part: str) -> int:
    """With a cluster to spare for each file."""
    start = f"{boot_set.PATH}/{part}/".encode()
    return sum(entry.size + 4096 for entry in release.entries if entry.path.startswith(start))


def check_room(release: Manifest, sizes: Sizes, lock: Lock) -> None:
    """An update needs room for two releases, with a fifth to spare, and for three sets of boot files."""
    needs = {
        "system": sum(entry.size for entry in release.entries) * 5 // 2,
        "esp": sum(file.size for file in entries.boot_files(release).values()) * 3
        + _size_in_set(release, "esp") * 3,
        "firmware": _size_in_set(release, "firmware") * 3 + _FIRST_RELEASE,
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
    for name in ("system", "esp", "firmware"):
        size = getattr(sizes, name)
        lock.partitions[name] = min(size, lock.partitions.get(name, size))


def note_firmware(folder: Path, lock: Lock) -> None:
    """`folder` holds the files that lie outside the boot set."""
    files = (path for path in folder.rglob("*") if path.is_file())
    now = {str(path.relative_to(folder)): digest(path.read_bytes()).hex()[:16] for path in files}
    if lock.firmware and (changed := lock.changed_firmware(now)):
        progress.warn(f"the firmware partition has changed, which no update carries: {', '.join(changed)}")
    lock.firmware = now
