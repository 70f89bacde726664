"""What it takes to install a release. Nothing in here changes a release."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

from abupdate import log, progress
from abupdate.device.install import verify
from abupdate.device.record.device import Device
from abupdate.device.storage import scrub
from abupdate.disk.layout import MANIFEST
from abupdate.errors import Code, Error
from abupdate.progress import format_size
from abupdate.release.manifest import Manifest
from abupdate.release.reader import Base
from abupdate.tree import filling
from abupdate.tree.chunk_index import ChunkIndex
from abupdate.tree.entries import Entries
from abupdate.tree.inspection import Damage
from abupdate.tree.listing import Entry

# Btrfs can run out of metadata space while it shows bytes as free.
_METADATA_PER_PATH = 2048
_SLACK = 32 * 1024**2


class ChunkSource(Protocol):
    """A release that is to be installed: a bundle, or what `abupdate run` made."""

    @property
    def id(self) -> str: ...

    @property
    def manifest(self) -> Manifest: ...

    def chunk(self, sha256: bytes) -> bytes: ...

    def save_manifest(self, path: Path) -> None: ...


@dataclass(frozen=True)
class Plan:
    sharing: bool  # the tree starts as a snapshot of the running release, and otherwise empty
    old: Sequence[Entry]  # what it starts with
    chunk_index: ChunkIndex
    release: Manifest
    space: int  # on the system partition, at most
    nested: tuple[bytes, ...] | None = None  # the subvolumes in `old`; None if that leaves paths out

    def lacking(self) -> Iterator[bytes]:
        """The chunks that have to be written, and that the device does not have."""
        return filling.lacking(self.old, self.release.entries, self.chunk_index)


def running_release(device: Device) -> Base:
    running = device.running
    name = f"the running release {running.version}" + (", locally changed," if running.local else "")
    release, path = device.manifest(running), device.strategy.folder(running) / MANIFEST
    return Base(name, device.tree(running), release.entries, path, release.subvolumes)


def base_of(device: Device) -> Base | None:
    """Without the running release's manifest, every file is fetched and written anew."""
    _ = device.running  # raises if it has lost its entry
    with log.ignoring("reading the running release's manifest"):
        return running_release(device)
    return None


def make(device: Device, source: ChunkSource, base: Base | None) -> Plan:
    """Files that stay the same are not read, unless the card has given cause for doubt."""
    running = base.entries if base else []
    if running and scrub.doubts_system(device):
        progress.say("This card has had errors, so the running release is checked first")
        return from_files(device, source, without(running, verify.damage_of(device, device.running, running)))
    return replace(from_files(device, source, running), nested=base.subvolumes if base else None)


def without(listed: Sequence[Entry], damage: list[Damage]) -> Sequence[Entry]:
    """The entries whose content can be relied on. All else about a tree, its writer looks up."""
    wrong = {"missing", "unreadable", "type", "content"}
    paths = {found.path for found in damage if wrong.intersection(found.what)}
    return Entries(entry for entry in listed if entry.path not in paths)


def from_files(device: Device, source: ChunkSource, running: Sequence[Entry]) -> Plan:
    release = source.manifest
    chunk_index = ChunkIndex()
    chunk_index.add(device.tree(device.running), running)
    for other in device.committed[1:]:
        # A release that was rolled back from has all that is needed, unless staging destroys it.
        if other.id == source.id and not device.strategy.overwrites(other):
            chunk_index.add(device.tree(other), release.entries)

    def plan(*, sharing: bool) -> Plan:
        old = running if sharing else []
        return Plan(sharing, old, chunk_index, release, _space(old, release.entries))

    def fits(plan: Plan) -> bool:
        return plan.space <= device.strategy.free(sharing=plan.sharing)

    if not device.strategy.can_share():
        return plan(sharing=False)
    if fits(shared := plan(sharing=True)):
        return shared
    return afresh if fits(afresh := plan(sharing=False)) else shared


def _space(old: Sequence[Entry], new: Sequence[Entry]) -> int:
    """Compression is not counted on. Content that keeps its place in a file is shared, not written."""
    written = 0
    for was, entry in filling.changed_files(old, new):
        kept = set(was.chunks()) if was else set()
        written += sum(chunk[2] for chunk in entry.chunks() if chunk not in kept)
    return written + _METADATA_PER_PATH * len(new) + _SLACK


def lack_of_space(device: Device, plan: Plan) -> Error | None:
    smaller = "or make the release smaller"
    if device.pending:
        smaller = f"drop the staged release with 'abupdate rollback', {smaller}"
    for where, needed, free in (
        ("system", plan.space, device.strategy.free(sharing=plan.sharing)),
        ("boot", *device.loader.entries.space(plan.release)),
    ):
        if needed > free:
            return Error(
                f"too little space on the {where} partition: {format_size(needed)} needed, "
                f"{format_size(free)} free",
                hint=f"Remove what does not belong there, {smaller}.",
                code=Code.NO_SPACE,
            )
    return None
