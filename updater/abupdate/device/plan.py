"""Whether a bundle may be installed, and what that takes. Nothing in here changes a release."""

import shutil
from contextlib import suppress
from dataclasses import dataclass

from abupdate.device import upkeep
from abupdate.device.esp import BootFiles
from abupdate.device.model import Device
from abupdate.disk import entries
from abupdate.disk.entries import BootEntry
from abupdate.errors import Error
from abupdate.progress import amount
from abupdate.release import version
from abupdate.release.bundle import Bundle, Header, Piece
from abupdate.release.listing import Entry
from abupdate.release.stock import Stock
from abupdate.release.writer import changed_files

# Btrfs can run out of metadata space while it shows bytes as free.
_METADATA_PER_PATH = 2048
_SLACK = 32 * 1024**2
_STATE_SPACE = 1024**2


def admit(device: Device, header: Header, *, retry: bool, allow_downgrade: bool) -> None:
    running = device.running
    if header.compatible != running.compatible:
        raise Error(
            f"the bundle is for {header.compatible!r}, and this device is {running.compatible!r}",
            hint="Use a bundle that was built for this device.",
        )
    if running != device.default:
        waiting = not running.committed and not device.state.rejection(running.id)
        raise Error(
            f"release {running.version} is running, but {device.default.version} is the default",
            hint="Wait for the commit, or roll back and reboot." if waiting else "Reboot first.",
        )
    if (rejection := device.state.rejection(header.id)) and not retry:
        raise Error(
            f"release {header.version} was rejected: {rejection.reason}", hint="Use --retry to try it again."
        )
    if version.compare(header.version, running.version) < 0 and not allow_downgrade:
        raise Error(
            f"release {header.version} is older than the running {running.version}",
            hint="Use --allow-downgrade to install it anyway.",
        )


@dataclass(frozen=True)
class Plan:
    old: list[Entry]  # the running release
    stock: Stock
    blocks: list[Piece]
    boot_files: BootFiles
    space: int  # on the system partition, at most

    @property
    def download(self) -> int:
        return sum(block.size for block in self.blocks)


def make(device: Device, bundle: Bundle) -> Plan:
    release = bundle.manifest
    kernel, initrd = release.boot_files()
    files = {
        entries.boot_file("linux", kernel.sha256): kernel,
        entries.boot_file("initrd", initrd.sha256): initrd,
    }
    stock = Stock()
    old = _take_stock(device, device.running, stock)
    for entry in device.committed[1:]:
        if entry.id == bundle.header.id:
            _take_stock(device, entry, stock)
    changed = changed_files(old, release.entries)
    # Content that keeps its place in a file is shared, not written.
    shared = {(entry.path, chunk) for entry in _same_paths(old, changed) for chunk in entry.chunks()}
    written = sum(
        chunk[2] for entry in changed for chunk in entry.chunks() if (entry.path, chunk) not in shared
    )
    space = written + _METADATA_PER_PATH * len(release.entries) + _SLACK
    return Plan(old, stock, bundle.lacking(stock.lacking(changed)), files, space)


def _same_paths(old: list[Entry], new: list[Entry]) -> list[Entry]:
    paths = {entry.path for entry in new}
    return [entry for entry in old if entry.path in paths]


def _take_stock(device: Device, entry: BootEntry, stock: Stock) -> list[Entry]:
    # Without its manifest, a release is still a base: every file is fetched and written anew.
    with suppress(Error, OSError):
        listed = upkeep.manifest_of(device, entry).entries
        stock.add(device.tree(entry), listed)
        return listed
    return []


def lack_of_space(device: Device, plan: Plan) -> Error | None:
    smaller = "lower Keep=, or make the release smaller"
    if device.pending:
        smaller = f"drop the staged release with 'abupdate rollback', {smaller}"
    for where, needed, free, more in (
        ("system", plan.space, device.strategy.free(), f", {smaller}"),
        ("boot", device.esp.needed_for(plan.boot_files), device.esp.fat.free(), f", {smaller}"),
        ("state", _STATE_SPACE, shutil.disk_usage(device.state_folder).free, ""),
    ):
        if needed > free:
            return Error(
                f"too little space on the {where} partition: {amount(needed)} needed, {amount(free)} free",
                hint=f"Remove what does not belong there{more}.",
            )
    return None
