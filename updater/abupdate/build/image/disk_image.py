"""Making the disk image that devices are flashed with."""

import errno
import os
import struct
import tempfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import zstandard

from abupdate import parsing
from abupdate.boot import boot_set, entries, variables
from abupdate.boot.boot_set import BootSet
from abupdate.boot.deployment import Deployment
from abupdate.disk import initrd, layout, table
from abupdate.disk.fat import Fat
from abupdate.disk.table import SECTOR, Partition
from abupdate.errors import Code, Error
from abupdate.process import Argument, run
from abupdate.release.manifest import Manifest
from abupdate.tree import listing

MIB = 1024**2
# Partitions start on the erase blocks of most cards.
_ALIGNMENT = 4 * MIB
_TYPES = {
    "firmware": "EBD0A0A2-B9E5-4433-87C0-68B6B72699C7",  # basic data, so that every desktop shows it
    "esp": "C12A7328-F81F-11D2-BA4B-00A0C93EC93B",
}
_SLOT = boot_set.SLOTS[0]
_OWNERS_TEXT = b"# Lines for this card alone, as in config.txt. No update changes them.\r\n"
_LINUX = "0FC63DAF-8483-4772-8E79-3D69D8477DE4"
# What FAT32 and Btrfs need. The boot partition's clusters have to be of 4 kB, to hold the variable file.
_SMALLEST = {
    "firmware": 36 * MIB,
    "esp": 260 * MIB,
    "state": 192 * MIB,
    "system": 512 * MIB,
    "data": 256 * MIB,
}


@dataclass(frozen=True)
class Sizes:
    firmware: int = 64 * MIB
    esp: int = 512 * MIB
    state: int = 192 * MIB
    system: int = 4096 * MIB  # shared evenly, where a strategy has two
    data: int = 512 * MIB  # until the first boot

    @classmethod
    def of(cls, settings: Mapping[str, int]) -> "Sizes":
        for name, size in settings.items():
            if name not in _SMALLEST:
                raise Error(
                    f"there is no partition {name!r}",
                    hint=f"There are: {', '.join(_SMALLEST)}.",
                    code=Code.INVALID_ARGUMENT,
                )
            if size < _SMALLEST[name]:
                raise Error(
                    f"the {name} partition is too small",
                    hint=f"It needs {_SMALLEST[name] // MIB}M or more.",
                    code=Code.INVALID_ARGUMENT,
                )
        return cls(**{name: -(-size // _ALIGNMENT) * _ALIGNMENT for name, size in settings.items()})


def fit_for_mkfs(tree: Path, release: Manifest) -> Manifest:
    """Cuts times to whole seconds, which is all that mkfs.btrfs keeps. Device numbers it loses outright."""
    fitted = []
    for entry in release.entries:
        if entry.type in ("char", "block"):
            hint = "Have tmpfiles.d make it at boot."
            raise Error(
                f"an image cannot hold the device node /{listing.text(entry.path)}",
                hint=hint,
                code=Code.BAD_RELEASE,
            )
        if fraction := entry.mtime % 10**9:
            entry = entry._replace(mtime=entry.mtime - fraction)
            os.utime(os.path.join(bytes(tree), entry.path), ns=(entry.mtime,) * 2, follow_symlinks=False)
        fitted.append(entry)
    return replace(release, entries=fitted)


def sizes_in(variables: Mapping[str, str]) -> dict[str, int]:
    sizes = {}
    for variable, value in variables.items():
        if variable.startswith("ABUPDATE_SIZE_"):
            try:
                sizes[variable.removeprefix("ABUPDATE_SIZE_").lower()] = parsing.size(value)
            except ValueError as error:
                raise Error(f"{variable} must be {error}", code=Code.BAD_PROJECT) from None
    return sizes


def sizes_as_set() -> Sizes:
    """By the variables in the project's Environment=."""
    return Sizes.of(sizes_in(os.environ))


def make_image_as_set(path: Path, tree: Path, release: Manifest, firmware: Path) -> None:
    make_image(
        path,
        tree,
        release,
        firmware=firmware,
        boot_loader=tree / "usr/lib/systemd/boot/efi/systemd-bootaa64.efi",
        sizes=sizes_as_set(),
        strategy=os.environ.get("ABUPDATE_STRATEGY", "snapshot"),
    )


def make_image(
    path: Path,
    tree: Path,
    release: Manifest,
    *,
    firmware: Path,
    boot_loader: Path,
    sizes: Sizes,
    strategy: str,
) -> None:
    """`release` describes `tree`, and has been through fit_for_mkfs."""
    if not (systems := layout.SYSTEM_PARTITIONS.get(strategy)):
        raise Error(
            f"there is no strategy {strategy!r}",
            hint=f"There are: {', '.join(layout.SYSTEM_PARTITIONS)}.",
            code=Code.INVALID_ARGUMENT,
        )
    encrypted = bool(release.file(initrd.DATA_OPENER.encode()))
    partitions = _partition(
        path, sizes, systems, {**_TYPES, "data": layout.ENCRYPTED_TYPE} if encrypted else _TYPES
    )
    with tempfile.TemporaryDirectory(dir=tree.parent) as work, path.open("r+b") as disk:

        def fill(name: str, make: Callable[[Path], object]) -> None:
            file = Path(work, name)
            with file.open("w+b") as filesystem:
                filesystem.truncate(partitions[name].size)
                try:
                    make(file)
                    if file.stat().st_size != partitions[name].size:
                        raise Error("its contents do not fit", code=Code.NO_SPACE)
                except Error as error:
                    hint = (
                        error.hint
                        if error.code is Code.MISSING_DEPENDENCY
                        else f"If it is too small, set --size {name.partition('-')[0]}=SIZE."
                    )
                    raise Error(
                        f"cannot make the {name} partition: {error}", hint=hint, code=error.code
                    ) from None
                _copy_sparse(filesystem.fileno(), disk.fileno(), partitions[name].offset)
            file.unlink()

        fill("firmware", lambda file: _make_firmware(file, firmware, tree))
        fill("esp", lambda file: _make_esp(file, tree, release, boot_loader, systems[0]))
        fill("state", lambda file: _make_state(file, reset=encrypted))
        fill(systems[0], lambda file: _make_system(file, tree, release))
        if not encrypted:
            fill("data", _mkfs_btrfs)


def _partition(
    path: Path, sizes: Sizes, systems: tuple[str, ...], types: dict[str, str]
) -> dict[str, Partition]:
    script = ["label: gpt"]
    offset = _ALIGNMENT
    each = sizes.system // len(systems) // _ALIGNMENT * _ALIGNMENT
    first_three = {"firmware": sizes.firmware, "esp": sizes.esp, "state": sizes.state}
    for name, size in {**first_three, **dict.fromkeys(systems, each), "data": sizes.data}.items():
        script.append(
            f"start={offset // SECTOR}, size={size // SECTOR}, type={types.get(name, _LINUX)}, name={name}"
        )
        # The gap leaves room to enlarge the firmware partition.
        offset += 2 * size if name == "firmware" else size
    with path.open("wb") as disk:
        disk.truncate(offset + _ALIGNMENT)
    run("sfdisk", "--quiet", "--no-reread", "--no-tell-kernel", "--", path, stdin="\n".join(script).encode())
    partitions = table.read(path)

    # The Pi 3 and Zero 2 read only an MBR, whose first entry must be FAT. The second marks the GPT.
    first = partitions["firmware"]
    record = struct.Struct("<B3sB3sII")
    by_lba = b"\xfe\xff\xff"
    with path.open("r+b") as disk:
        disk.seek(446)
        disk.write(record.pack(0, by_lba, 0x0C, by_lba, first.offset // SECTOR, first.size // SECTOR))
        disk.write(record.pack(0, b"\0\2\0", 0xEE, by_lba, 1, first.offset // SECTOR - 1))
    return partitions


def _mkfs_fat(file: Path, label: str, cluster: int) -> None:
    run("mkfs.fat", "-F", "32", "-S", str(SECTOR), "-s", str(cluster // SECTOR), "--mbr=n", "-n", label, file)


def _make_firmware(file: Path, firmware: Path, tree: Path) -> None:
    files: dict[str, Path | bytes] = {
        str(path.relative_to(firmware)): path for path in firmware.rglob("*") if path.is_file()
    }
    if own := BootSet.of(tree):
        files.update(own.files("firmware", _SLOT))
        files[boot_set.CONFIG] = files[boot_set.main_file(_SLOT)] = own.config(_SLOT)
        files.setdefault(boot_set.OWNERS_FILE, _OWNERS_TEXT)
    _mkfs_fat(file, "FIRMWARE", SECTOR)
    _fill_fat(Fat(file), files)


def _fill_fat(fat: Fat, files: Mapping[str, Path | bytes]) -> None:
    for folder in sorted({parent for name in files for parent in Path(name).parents[:-1]}):
        fat.make_folder(str(folder))
    for name, content in sorted(files.items()):
        fat.create(name, content.read_bytes() if isinstance(content, Path) else content)


def _make_esp(file: Path, tree: Path, release: Manifest, boot_loader: Path, partition: str) -> None:
    def source(entry: listing.Entry) -> Path:
        return tree / listing.text(entry.path)

    release_id = listing.digest(b"".join(release.lines())).hex()
    deployment = Deployment.of(release, release_id, number=1, partition=partition)
    entry = entries.make(deployment, release, lambda file: source(file).read_bytes()).committed(rank=1)
    _mkfs_fat(file, "ESP", 4096)
    files: dict[str, Path | bytes] = {
        "EFI/BOOT/BOOTAA64.EFI": boot_loader,
        "loader/loader.conf": entries.LOADER_CONF,
        f"{entries.FOLDER}/{entry.name}": entry.encode(),
        **{name: source(file) for name, file in entries.boot_files(release).items()},
        variables.FILE: variables.with_one_shot(b"", None),
    }
    if own := BootSet.of(tree):
        files.update(own.files("esp", _SLOT))
    _fill_fat(Fat(file), files)


def _mkfs_btrfs(file: Path, *options: Argument) -> None:
    run("mkfs.btrfs", "--quiet", "--nodiscard", "--sectorsize=4096", *options, file)


def _make_state(file: Path, *, reset: bool) -> None:
    """A device formats its data partition only on request, so one that is to be encrypted ships with that."""
    with tempfile.TemporaryDirectory(dir=file.parent) as top:
        Path(top).chmod(0o755)
        Path(top, initrd.RESET_REQUEST).touch()
        # Mixed block groups suit so small a filesystem. Two copies, since it cannot be rebuilt.
        _mkfs_btrfs(file, "--mixed", "--data=dup", "--metadata=dup", *(["--rootdir", top] if reset else []))


def _make_system(file: Path, tree: Path, release: Manifest) -> None:
    with tempfile.TemporaryDirectory(dir=tree.parent) as top:
        root = Path(initrd.RELEASES, "1", initrd.TREE)
        (top / root).parent.mkdir(0o700, parents=True)
        (top / root).with_name(layout.MANIFEST).write_bytes(b"".join(release.lines()))
        subvolumes = [f"--subvol=ro:{root / listing.text(path)}" for path in (b"", *release.subvolumes)]
        # Moved and moved back, because a copy takes long and may lose attributes.
        tree.rename(top / root)
        try:
            _mkfs_btrfs(file, "--rootdir", top, *subvolumes, "--compress", "zstd")
        finally:
            (top / root).rename(tree)


def _extents(file: int) -> Iterator[tuple[int, int]]:
    """The start and the end of each part that is no hole."""
    end = 0
    while True:
        try:
            start = os.lseek(file, end, os.SEEK_DATA)
        except OSError as error:
            if error.errno == errno.ENXIO:
                return
            raise
        yield start, (end := os.lseek(file, start, os.SEEK_HOLE))


def _copy_sparse(source: int, target: int, offset: int) -> None:
    for position, end in _extents(source):
        while position < end:
            position += os.copy_file_range(source, target, end - position, position, offset + position)


def compress(image: Path, target: Path) -> None:
    """As zstd would, but without reading the holes, which takes most of that program's time."""
    size, zeros = image.stat().st_size, bytes(MIB)
    compressor = zstandard.ZstdCompressor(write_checksum=True, threads=len(os.sched_getaffinity(0)))
    with image.open("rb") as source, compressor.stream_writer(target.open("wb"), size) as packed:
        position = 0
        for start, end in (*_extents(source.fileno()), (size, size)):
            for at in range(position, start, MIB):
                packed.write(zeros[: start - at])
            for at in range(start, end, MIB):
                packed.write(os.pread(source.fileno(), min(MIB, end - at), at))
            position = end
