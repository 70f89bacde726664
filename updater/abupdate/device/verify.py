"""Checking an installed release and its boot files against its manifest."""

from typing import NamedTuple

from abupdate.boot.entries import BootEntry
from abupdate.device.lifecycle import upkeep
from abupdate.device.model import Device
from abupdate.device.storage import error_counters
from abupdate.errors import Code, Error
from abupdate.release.manifest import Manifest
from abupdate.tree import inspection, listing
from abupdate.tree.inspection import Damage


class Finding(NamedTuple):
    where: str  # release, boot or manifest
    path: str
    what: list[str]


def damage_of(device: Device, entry: BootEntry, entries: list[listing.Entry]) -> list[Damage]:
    return inspection.inspect(device.tree(entry), entries, error_counters.probe)


def intact_manifest(device: Device, entry: BootEntry) -> Manifest | None:
    try:
        return upkeep.manifest_of(device, entry)
    except (Error, OSError):
        return None


def named(device: Device, version: str | None) -> BootEntry:
    installed = [device.running, *device.esp.entries()]
    if found := [entry for entry in installed if version in (None, entry.version)]:
        return found[0]
    versions = ", ".join(dict.fromkeys(entry.version for entry in installed))
    raise Error(
        f"no installed release has the version {version!r}",
        hint=f"There is: {versions}.",
        code=Code.NOT_FOUND,
    )


def verify(device: Device, entry: BootEntry) -> list[Finding]:
    if not (release := intact_manifest(device, entry)):
        return [Finding("manifest", "manifest", ["content"])]
    found = [
        Finding("release", listing.shown(damage.path), damage.what)
        for damage in damage_of(device, entry, release.entries)
    ]
    lacking = device.esp.lacking(upkeep.boot_files(entry, release))
    return found + [Finding("boot", f"/{name}", ["content"]) for name in lacking]
