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
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

from abupdate import locking, progress, shield
from abupdate.boot.deployment import Deployment
from abupdate.device.record.strategy import System
from abupdate.device.storage.store import Draft, Store
from abupdate.disk import btrfs, initrd, layout
from abupdate.errors import Code, Error
from abupdate.process import background, output, run, time_limit

_SUPERBLOCK_FLAGS = 0x10000 + 0x38
_SEEDING = 1 << 32
# Btrfs hands out space in block groups, and a merge needs some of them spare.
_USABLE = 0.8
# In seconds. A Btrfs that has hit a bug in the kernel answers nothing, and would keep the updater for ever.
_STEP_LIMIT = 1800
_SCRUB_LIMIT = 2 * 3600
_STALL_LIMIT = 600  # for a merge that writes nothing
_REBOOT = "Reboot, and run the command again."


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

    @time_limit(_STEP_LIMIT)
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

    @time_limit(_STEP_LIMIT)
    def _mount_apart(self, options: str) -> None:
        self._apart.mount.mkdir(exist_ok=True)
        run("mount", "--no-mtab", "-t", "btrfs", "-o", options, self._other, self._apart.mount)
        self._has_mounted = True

    @time_limit(_STEP_LIMIT)
    def _unmount_apart(self) -> None:
        if self._apart.mount.is_mount():
            run("umount", "--no-mtab", self._apart.mount)

    def target(self) -> str:
        return self._other_name

    def overwrites(self, deployment: Deployment) -> bool:
        return deployment.partition == self._other_name

    def can_share(self) -> bool:
        with self._sprout_lock():
            sprouted = self._in_use(self._other)
        return sprouted or self._is_sound_seed

    @contextmanager
    def _sprout_lock(self) -> Iterator[int]:
        """`btrfs device add` holds this too, since it outlives an updater that is killed."""
        fd = os.open(self._system.devices, os.O_RDONLY | os.O_DIRECTORY)
        try:
            if not locking.acquire(fd, timeout=_STALL_LIMIT):
                raise Error("an earlier 'btrfs device add' has not ended", hint=_REBOOT, code=Code.TIMEOUT)
            yield fd
        finally:
            os.close(fd)

    @cached_property
    def _is_sound_seed(self) -> bool:
        with self._seed.open("rb") as device:
            [flags] = struct.unpack("<Q", os.pread(device.fileno(), 8, _SUPERBLOCK_FLAGS))
        if not flags & _SEEDING:
            return False  # adding a device would write to it
        # One bad block would fail the merge, after the fallback has been given up.
        progress.say("Scrubbing the running partition")
        try:
            with time_limit(_SCRUB_LIMIT):
                if not btrfs.scrub(self._system.mount).returncode:
                    return True
            problem = "the running partition is damaged"
        except Error as error:
            if error.code is not Code.TIMEOUT:
                raise
            problem = "the scrub did not finish"
        progress.warn(f"{problem}; the release goes onto a fresh filesystem")
        return False

    @time_limit(_STEP_LIMIT)
    def free(self, *, sharing: bool) -> int:
        usable = int(int(output("blockdev", "--getsize64", self._other)) * _USABLE)
        if sharing:
            return max(0, usable - shutil.disk_usage(self._system.mount).used)
        return 0 if self._in_use(self._other) else usable

    @contextmanager
    def stage(self, number: int, base: int | None) -> Iterator[Draft]:
        self._unmount_apart()
        staging = self._stage_afresh(number) if base is None else self._stage_on_sprout(number, base)
        with time_limit(_STEP_LIMIT), staging as draft:
            yield draft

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
        self._add_sprout()
        with btrfs.writable(self._system.mount):
            # The seed still has the release that it was itself made from. That is not carried on.
            self._store.remove(self._store.other_than([base]))
            with self._store.draft(number, base) as draft:
                yield draft
            self._merge()

    def _add_sprout(self) -> None:
        with self._sprout_lock() as lock:
            if not self._in_use(self._other):
                self._wipe()
                # A fatal signal in the middle of this hits a BUG in the kernel, and Btrfs then hangs.
                command = ["btrfs", "device", "add", "--force", "--nodiscard"]
                shield.run(*command, self._other, self._system.mount, timeout=_STEP_LIMIT, holding=[lock])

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
            before, moved = written(), time.monotonic()
            while merge.returncode is None:
                try:
                    said, _ = merge.communicate(timeout=0.25)
                except subprocess.TimeoutExpired:
                    if (now := written()) != before:
                        advance(now - before)
                        before, moved = now, time.monotonic()
                    elif time.monotonic() - moved > _STALL_LIMIT:
                        raise Error(
                            f"the merge has written nothing for {_STALL_LIMIT} s",
                            hint=_REBOOT,
                            code=Code.TIMEOUT,
                        ) from None
        btrfs.sync(self._system.mount)
        if self._in_use(self._seed):
            cause = said.decode(errors="replace").strip()
            raise Error(f"the merge failed: {cause}", hint=_REBOOT, code=Code.PROGRAM_FAILED)

    def retain(self, numbers: Collection[int]) -> None:
        pass  # the next update overwrites all that is not running

    def close(self) -> None:
        if self._has_mounted:
            self._unmount_apart()
