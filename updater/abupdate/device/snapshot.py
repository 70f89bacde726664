"""The snapshot strategy: releases are subvolumes of one filesystem, and share what they have in common."""

import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from abupdate import durable
from abupdate.device import btrfs
from abupdate.device.strategy import TREE
from abupdate.errors import Error

PARTITION = "system"


class Snapshots:
    name = "snapshot"

    def __init__(self, mount: Path) -> None:
        self._mount = mount
        self._releases = mount / "releases"
        self._staging = mount / "staging"

    def folder(self, install: int) -> Path:
        return self._releases / str(install)

    def installs(self) -> set[int]:
        return {int(folder.name) for folder in self._releases.iterdir() if folder.name.isdecimal()}

    def target(self) -> str:
        return PARTITION

    def free(self) -> int:
        return shutil.disk_usage(self._mount).free

    @contextmanager
    def stage(self, install: int, base: int) -> Iterator[Path]:
        with btrfs.writable(self._mount):
            try:
                self._staging.mkdir(0o700)
                btrfs.snapshot(self.folder(base) / TREE, self._staging / TREE)
                yield self._staging
                # A subvolume can be read-only and still lack its data after a crash.
                btrfs.sync(self._mount)
                btrfs.set_read_only(self._staging / TREE, True)
                durable.rename(self._staging, self.folder(install))
                btrfs.sync(self._mount)
            except BaseException:
                # If this fails too, the first failure is the one to report. The next run cleans up.
                with suppress(Error, OSError):
                    self._remove([self._staging])
                raise

    def retain(self, installs: Collection[int]) -> None:
        unwanted = [self.folder(install) for install in self.installs() if install not in installs]
        if self._staging.exists():
            unwanted.append(self._staging)
        if unwanted:
            with btrfs.writable(self._mount):
                self._remove(unwanted)

    def _remove(self, folders: list[Path]) -> None:
        for folder in folders:
            btrfs.remove(folder)
        btrfs.reclaim(self._mount)
