"""Listing the local changes to /etc, and giving files back to the release.

An overlay's upper layer must not be touched while it is mounted. So on a running device a file first gets
the release's content through the overlay, and its copy is removed before the next mount.
"""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from abupdate import durable
from abupdate.device.etc import accounts, layers, origins, removals
from abupdate.device.etc.layers import Cover, fingerprint
from abupdate.device.record.data import Data
from abupdate.device.record.device import Device
from abupdate.device.record.this_boot import ThisBoot
from abupdate.disk.initrd import ETC_UNCHANGED, TREE
from abupdate.errors import Code, Error
from abupdate.process import run
from abupdate.tree import scan
from abupdate.tree.writer import set_attributes


class Change(NamedTuple):
    path: str
    change: str  # added, changed or removed
    hides: bool  # the release's own has changed since


class Etc:
    def __init__(self, device: Device) -> None:
        self._mounted = device.root and device.root / "etc"
        self._folder = device.data.etc_changes(device.running.number)
        self._upper, self._lower = self._folder / "upper", device.tree(device.running) / "etc"
        self._origins = origins.load(self._folder / origins.ORIGINS)
        self._unchanged = origins.load(self._folder / ETC_UNCHANGED)

    def _covers(self) -> list[Cover]:
        return list(layers.covers(self._upper, self._lower)) if self._upper.is_dir() else []

    def changes(self) -> Iterator[Change]:
        for cover in self._covers():
            above, below = fingerprint(self._upper, cover), fingerprint(self._lower, cover)
            name = str(cover.path)
            if above not in (below, self._unchanged["paths"].get(name)):
                hides = self._origins["paths"].get(name, below) != below and name not in accounts.FILES
                kind = "removed" if cover.removes else "changed" if below else "added"
                yield Change(f"/etc/{name}", kind, hides)

    def release_copies(self) -> None:
        """A program that writes a file back as it was must not keep it from following the release."""
        for cover in self._covers():
            below = fingerprint(self._lower, cover)
            origin = self._origins["paths"].get(str(cover.path), below)
            if not cover.shallow and fingerprint(self._upper, cover) == below == origin:
                self._unchanged["paths"][str(cover.path)] = below
        origins.save(self._folder / ETC_UNCHANGED, self._unchanged)

    def drop(self, names: list[str]) -> list[str]:
        """Each name stands for all the changes at or below it. Returns those."""
        listed = {change.path for change in self.changes()}
        covers = [cover for cover in self._covers() if f"/etc/{cover.path}" in listed]
        chosen = sorted({cover for name in names for cover in _select(covers, name)})
        for cover in chosen:
            self._drop(cover)
            self._origins["paths"].pop(str(cover.path), None)
        origins.save(self._folder / origins.ORIGINS, self._origins)
        origins.save(self._folder / ETC_UNCHANGED, self._unchanged)
        durable.sync_filesystem(self._folder)
        return [f"/etc/{cover.path}" for cover in chosen]

    def _drop(self, cover: Cover) -> None:
        source, target = self._lower / cover.path, (self._mounted or self._upper) / cover.path
        below = layers.look_up(self._lower, cover.path)
        if below and cover.shallow:
            set_attributes(bytes(target), scan.describe(bytes(source), b"", below))
            return
        if below and self._mounted:
            _remove(draft := target.with_name(".abupdate-draft"))
            run("cp", "-aT", "--", source, draft)
            durable.sync_filesystem(self._folder)
            if any(path.is_dir() and not path.is_symlink() for path in (draft, target)):
                _remove(target)
            draft.rename(target)
        else:
            _remove(target)
        if above := fingerprint(self._upper, cover):
            self._unchanged["paths"][str(cover.path)] = above


def _select(covers: list[Cover], name: str) -> list[Cover]:
    path = Path(os.path.normpath(Path("/etc", name)))
    if path.is_relative_to("/etc") and name.strip():
        if found := [cover for cover in covers if Path("/etc", cover.path).is_relative_to(path)]:
            return found
        for cover in covers:
            if not cover.shallow and path.is_relative_to(whole := Path("/etc", cover.path)):
                raise Error(
                    f"{path} is a part of the change to {whole}",
                    hint="Drop that as a whole.",
                    code=Code.INVALID_ARGUMENT,
                )
    raise Error(
        f"{name!r} has no local change", hint="'abupdate etc' lists the changes.", code=Code.NOT_FOUND
    )


def _remove(path: Path) -> None:
    run("rm", "-rf", "--one-file-system", "--", path)


def follow_release(boot: ThisBoot) -> None:
    """The initrd runs this before it mounts the overlay."""
    data = Data(boot.data, persistent=True)
    data.label_etc(boot.number, boot.version)
    changes = data.etc_changes(boot.number)
    for name, expected in origins.load(changes / ETC_UNCHANGED)["paths"].items():
        if fingerprint(changes / "upper", Cover(Path(name))) == expected:
            _remove(changes / "upper" / name)
    (changes / ETC_UNCHANGED).unlink(missing_ok=True)
    boot.warn("accounts", "; ".join(accounts.merge(boot.release / TREE / "etc", changes)))
    removals.narrow(boot, changes)
