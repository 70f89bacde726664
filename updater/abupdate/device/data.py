"""The updater's part of the data partition: downloads, and the /etc changes of a trial."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from abupdate import durable
from abupdate.device.userdata.records import Records
from abupdate.disk import initrd
from abupdate.errors import Code, Error
from abupdate.progress import format_size

# Btrfs needs room for metadata beside the bytes themselves.
_SLACK = 4 * 1024**2


class Data(NamedTuple):
    mount: Path
    persistent: bool  # otherwise the partition is unusable, and `mount` stands in for it
    locked: bool = False  # it is unusable only here, since the key is the device's

    @property
    def records(self) -> Records:
        return Records(self.mount)

    def require(self) -> None:
        if not self.persistent:
            why = "is encrypted" if self.locked else "cannot be used"
            hint = "Run the command on the device." if self.locked else "See 'abupdate status'."
            raise Error(f"the data partition {why}", hint=hint, code=Code.DATA_UNAVAILABLE)

    @property
    def _reserve(self) -> Path:
        return self.mount / "reserve"

    def _reserved(self) -> int:
        return self._reserve.stat().st_size if self._reserve.exists() else 0

    def spool(self, release_id: str) -> Path:
        return self.mount / "downloads" / release_id

    def drop_downloads(self, *, but: str = "") -> None:
        for folder in self.mount.glob("downloads/*"):
            if folder.name != but:
                shutil.rmtree(folder)

    def make_room(self, size: int, *, dry_run: bool = False) -> None:
        """Gives up the reserve if a download of `size` bytes needs it."""
        free = shutil.disk_usage(self.mount).free
        if not size or size + _SLACK <= free:
            return
        if size + _SLACK > free + self._reserved():
            raise Error(
                f"too little space on the data partition: {format_size(size + _SLACK)} needed "
                f"for the download, {format_size(free + self._reserved())} free",
                hint="Free some under /var, or apply the bundle from a file.",
                code=Code.NO_SPACE,
            )
        if not dry_run:
            self.give_up_reserve()

    def give_up_reserve(self) -> bool:
        """Returns whether there was one."""
        if held := self._reserve.exists():
            self._reserve.unlink()
            durable.sync_filesystem(self.mount)
        return held

    def keep_reserve(self, size: int) -> None:
        """Holds space for the next download, unless that would take the last of it. This writes no data."""
        missing = size - self._reserved()
        if self.persistent and missing and 2 * missing < shutil.disk_usage(self.mount).free:
            with self._reserve.open("ab") as file:
                if missing > 0:
                    os.posix_fallocate(file.fileno(), 0, size)
                else:
                    file.truncate(size)

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        """An empty folder, for the time of the block."""
        self.drop_scratch()
        (self.mount / "scratch").mkdir(0o700)
        try:
            yield self.mount / "scratch"
        finally:
            self.drop_scratch()

    def drop_scratch(self) -> None:
        if (self.mount / "scratch").exists():
            shutil.rmtree(self.mount / "scratch")

    def _trial_etc(self, number: int) -> Path:
        return self.mount / initrd.ETC / f"{initrd.ETC_TRIAL}{number}"

    def label_etc(self, number: int, version: str) -> None:
        """Notes whose changes a trial's are, for the case that they are set aside."""
        if (trial := self._trial_etc(number)).exists():
            (trial / initrd.ETC_VERSION).write_text(f"{version}\n")

    def adopt_etc(self, number: int) -> None:
        """Makes the /etc changes of a committed trial the device's own."""
        if (trial := self._trial_etc(number)).exists():
            durable.rename(trial, trial.with_name(initrd.ETC_NEXT))

    def etc_changes(self, number: int) -> Path:
        """The folder whose `upper` is, or will be, on top of this deployment's /etc."""
        trial = self._trial_etc(number)
        folders = [trial, trial.with_name(initrd.ETC_NEXT), trial.with_name(initrd.ETC_CURRENT)]
        return next(filter(Path.exists, folders), folders[-1])
