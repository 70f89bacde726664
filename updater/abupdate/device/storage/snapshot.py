"""The snapshot strategy: releases are subvolumes of one filesystem, and share what they have in common."""

import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from abupdate.boot.deployment import Deployment
from abupdate.device.record.strategy import System
from abupdate.device.storage.store import Draft, Store
from abupdate.disk import btrfs


class Snapshots:
    name = "snapshot"

    def __init__(self, system: System) -> None:
        self._system = system
        self._store = Store(system.mount)

    def folder(self, deployment: Deployment) -> Path:
        return self._store.folder(deployment.number)

    def target(self) -> str:
        return self._system.partition

    def overwrites(self, deployment: Deployment) -> bool:
        return False

    def can_share(self) -> bool:
        return True

    def free(self, *, sharing: bool) -> int:
        return shutil.disk_usage(self._system.mount).free

    @contextmanager
    def stage(self, number: int, base: int | None) -> Iterator[Draft]:
        with btrfs.writable(self._system.mount), self._store.draft(number, base) as draft:
            yield draft

    def retain(self, numbers: Collection[int]) -> None:
        unwanted = self._store.other_than(numbers)
        # A filesystem that is mounted read-only never finishes an interrupted deletion.
        if unwanted or btrfs.has_unreclaimed(self._system.mount):
            with btrfs.writable(self._system.mount):
                self._store.remove(unwanted)

    def close(self) -> None:
        pass
