"""The updater's part of the data partition: downloads, and the /etc changes of a trial."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from abupdate import durable
from abupdate.errors import Error
from abupdate.progress import amount

# Btrfs needs room for metadata beside the bytes themselves.
_SLACK = 4 * 1024**2


class Data(NamedTuple):
    mount: Path
    persistent: bool  # otherwise the partition is unusable, and `mount` stands in for it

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
                f"too little space on the data partition: {amount(size + _SLACK)} needed for the download, "
                f"{amount(free + self._reserved())} free",
                hint="Free some under /var, or apply the bundle from a file.",
            )
        if not dry_run:
            self._reserve.unlink()
            durable.sync_filesystem(self.mount)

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

    def adopt_etc(self, install: int) -> None:
        """Makes the /etc changes of a committed trial the device's own. The initrd knows these names too."""
        trial = self.mount / "etc" / f"trial-{install}"
        if trial.exists():
            durable.rename(trial, trial.with_name("next"))

    def local_change(self, path: str) -> Path:
        """Where the local version of a file below /etc lies, if there is one."""
        changes = self.mount / "etc" / ("next" if (self.mount / "etc/next").exists() else "current")
        return changes / "upper" / Path(path).relative_to("etc")
