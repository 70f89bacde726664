"""The updater's part of the data partition: downloads, and the /etc changes of a trial."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from abupdate import durable
from abupdate.device.record.records import Records
from abupdate.disk import initrd, walking
from abupdate.disk.reserve import Reserve
from abupdate.errors import Code, Error
from abupdate.process import run
from abupdate.progress import format_size

# Btrfs needs room for metadata beside the bytes themselves.
_SLACK = 4 * 1024**2
# For the snapshots, renames and small files of a boot, whatever DownloadReserve= is.
# With 8 MiB of metadata, Btrfs refuses to exchange a folder with a subvolume.
_METADATA_RESERVE, _LEAST_RESERVE = 16 * 1024**2, 4 * 1024**2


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
    def reserve(self) -> Reserve:
        return Reserve(self.mount)

    def unpack_identity(self, folder: Path) -> None:
        """Fills a stand-in for the state partition, as the initrd does."""
        if (copy := self.mount / initrd.IDENTITY_COPY).exists():
            run("tar", "--extract", "--numeric-owner", "--file", copy, "--directory", folder)

    def spool(self, release_id: str) -> Path:
        return self.mount / "downloads" / release_id

    def drop_downloads(self, *, but: str = "") -> None:
        for folder in self.mount.glob("downloads/*"):
            if folder.name != but:
                walking.remove(folder)

    def lack_of_space(self, size: int) -> Error | None:
        """For a download, which may use the reserve."""
        free = shutil.disk_usage(self.mount).free + self.reserve.size
        if not size or size + _SLACK <= free:
            return None
        return Error(
            f"too little space on the data partition: {format_size(size + _SLACK)} needed "
            f"for the download, {format_size(free)} free",
            hint="Free some under /var, or install the release at once.",
            code=Code.NO_SPACE,
        )

    def make_room(self, size: int) -> None:
        """Gives up as much of the reserve as a download needs."""
        if size:
            self.reserve.make_free(size + _SLACK)

    def keep_reserve(self, size: int) -> None:
        if self.persistent:
            self.reserve.take(max(size, _LEAST_RESERVE), _METADATA_RESERVE)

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
        walking.remove(self.mount / "scratch")

    def _trial_etc(self, number: int) -> Path:
        return self.mount / initrd.ETC / f"{initrd.ETC_TRIAL}{number}"

    def etc_trials(self) -> list[int]:
        names = (path.name.removeprefix(initrd.ETC_TRIAL) for path in self.mount.glob(f"{initrd.ETC}/*"))
        return [int(name) for name in names if name.isdecimal()]

    def label_etc(self, number: int, version: str) -> None:
        """Notes whose changes a trial's are, for the case that they are set aside."""
        if (trial := self._trial_etc(number)).exists():
            (trial / initrd.ETC_VERSION).write_text(f"{version}\n")

    def fork_etc(self, number: int, change: Callable[[Path], None] = lambda snapshot: None) -> None:
        """Makes the changes that are mounted those of a trial. After its fallback, a snapshot serves."""
        trial = self._trial_etc(number)
        current, adopted = trial.with_name(initrd.ETC_CURRENT), trial.with_name(initrd.ETC_NEXT)
        if adopted.exists():
            walking.remove(current)
            adopted.rename(current)
        walking.snapshot(current, trial)
        change(trial)
        run("mv", "-T", "--exchange", "--", trial, current)

    def adopt_etc(self, number: int) -> None:
        """Makes the /etc changes of a committed trial the device's own."""
        if (trial := self._trial_etc(number)).exists():
            self.reserve.lend(lambda: durable.rename(trial, trial.with_name(initrd.ETC_NEXT)))

    def etc_changes(self, number: int) -> Path:
        """The folder whose `upper` is, or will be, on top of this deployment's /etc."""
        trial = self._trial_etc(number)
        folders = [trial, trial.with_name(initrd.ETC_NEXT), trial.with_name(initrd.ETC_CURRENT)]
        return next(filter(Path.exists, folders), folders[-1])
