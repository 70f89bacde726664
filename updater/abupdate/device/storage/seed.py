"""The seed strategy: each of two partitions is a filesystem of its own, and the running one is never written.

The running partition is a Btrfs seed. An update adds the other one as its sprout, writes there, and
removes the seed, which copies the rest across. The initrd marks a partition as a seed before it mounts it.

From the moment the sprout is added until the next boot, it serves the running root as well.
So a further update in the same boot must go on with that sprout, and never wipe it.
"""

import os
import re
import shutil
import struct
import subprocess
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from pathlib import Path

from abupdate import progress
from abupdate.boot.deployment import Deployment
from abupdate.device.storage import btrfs
from abupdate.device.storage.store import Draft, Store
from abupdate.device.storage.strategy import System
from abupdate.disk import initrd, layout
from abupdate.errors import Code, Error
from abupdate.process import background, output, run

_SUPERBLOCK_FLAGS = 0x10000 + 0x38
_SEEDING = 1 << 32
# Btrfs hands out space in block groups, and a merge needs some of them spare.
_USABLE = 0.8


class Seeds:
    name = "seed"

    def __init__(self, system: System) -> None:
        self._system = system
        self._store = Store(system.mount)
        [self._other_name] = set(layout.SYSTEM_PARTITIONS[self.name]) - {system.partition}
        self._seed = (system.devices / system.partition).resolve()
        self._other = (system.devices / self._other_name).resolve()
        # The other partition, while it is a filesystem apart from the running one.
        self._apart = Store(system.mount.with_name("other"))
        self._has_mounted = False

    def _in_use(self, device: Path) -> bool:
        """Whether a partition is a part of the running filesystem."""
        listed = re.findall(r"^\[(.+)\]\.", output("btrfs", "device", "stats", self._system.mount), re.M)
        if not listed:
            raise Error(
                "cannot tell which partitions the running release uses",
                hint="Reboot, and try again.",
                code=Code.PROGRAM_FAILED,
            )
        return any(os.stat(name).st_rdev == device.stat().st_rdev for name in listed)

    def folder(self, deployment: Deployment) -> Path:
        if not self.overwrites(deployment) or self._in_use(self._other):
            return self._store.folder(deployment.number)
        if not self._apart.mount.is_mount():
            self._mount_apart("ro,rescue=nologreplay")
        return self._apart.folder(deployment.number)

    def _mount_apart(self, options: str) -> None:
        self._apart.mount.mkdir(exist_ok=True)
        run("mount", "--no-mtab", "-t", "btrfs", "-o", options, self._other, self._apart.mount)
        self._has_mounted = True

    def _unmount_apart(self) -> None:
        if self._apart.mount.is_mount():
            run("umount", "--no-mtab", self._apart.mount)

    def target(self) -> str:
        return self._other_name

    def overwrites(self, deployment: Deployment) -> bool:
        return deployment.partition == self._other_name

    def can_share(self) -> bool:
        return self._in_use(self._other) or self._is_sound_seed

    @cached_property
    def _is_sound_seed(self) -> bool:
        with self._seed.open("rb") as device:
            [flags] = struct.unpack("<Q", os.pread(device.fileno(), 8, _SUPERBLOCK_FLAGS))
        if not flags & _SEEDING:
            return False  # adding a device would write to it
        # One bad block would fail the merge, after the fallback has been given up.
        progress.say("Scrubbing the running partition")
        if btrfs.scrub(self._system.mount).returncode:
            progress.warn("the running partition is damaged; the release goes onto a fresh filesystem")
            return False
        return True

    def free(self, *, sharing: bool) -> int:
        usable = int(int(output("blockdev", "--getsize64", self._other)) * _USABLE)
        if sharing:
            return max(0, usable - shutil.disk_usage(self._system.mount).used)
        return 0 if self._in_use(self._other) else usable

    def stage(self, number: int, base: int | None) -> AbstractContextManager[Draft]:
        self._unmount_apart()
        return self._stage_afresh(number) if base is None else self._stage_on_sprout(number, base)

    @contextmanager
    def _stage_afresh(self, number: int) -> Iterator[Draft]:
        self._wipe()
        run("mkfs.btrfs", "--quiet", "--nodiscard", "--sectorsize=4096", self._other)
        self._mount_apart(initrd.SYSTEM_OPTIONS)
        try:
            with self._apart.draft(number, None) as draft:
                yield draft
        finally:
            self._unmount_apart()

    @contextmanager
    def _stage_on_sprout(self, number: int, base: int) -> Iterator[Draft]:
        if not self._in_use(self._other):
            self._wipe()
            run("btrfs", "device", "add", "--force", "--nodiscard", self._other, self._system.mount)
        with btrfs.writable(self._system.mount):
            # The seed still has the release that it was itself made from. That is not carried on.
            self._store.remove(self._store.other_than([base]))
            with self._store.draft(number, base) as draft:
                yield draft
            self._merge()

    def _wipe(self) -> None:
        # Without --force, this refuses a partition that anything has mounted.
        run("wipefs", "--all", "--quiet", self._other)
        run("btrfs", "device", "scan", "--forget", self._other, check=False)

    def _merge(self) -> None:
        if not self._in_use(self._seed):
            return
        counters = Path(f"/sys/class/block/{self._other.name}/stat")

        def written() -> int:
            return int(counters.read_text().split()[6]) * 512

        # --enqueue waits for a merge that a killed run left going.
        command = ["btrfs", "device", "remove", "--enqueue", str(self._seed), str(self._system.mount)]
        with (
            progress.step("Merging", shutil.disk_usage(self._system.mount).used) as advance,
            background(*command) as merge,
        ):
            before = written()
            while merge.returncode is None:
                try:
                    said, _ = merge.communicate(timeout=0.25)
                except subprocess.TimeoutExpired:
                    advance((now := written()) - before)
                    before = now
        btrfs.sync(self._system.mount)
        if self._in_use(self._seed):
            cause = said.decode(errors="replace").strip()
            raise Error(
                f"the merge failed: {cause}",
                hint="Reboot, and run the command again.",
                code=Code.PROGRAM_FAILED,
            )

    def retain(self, numbers: Collection[int]) -> None:
        pass  # the next update overwrites all that is not running

    def close(self) -> None:
        if self._has_mounted:
            self._unmount_apart()
