"""Where the saved folders lie on the data partition, from a trial's start until someone deletes them."""

import json
import re
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from abupdate import durable
from abupdate.device.storage import btrfs
from abupdate.disk import initrd
from abupdate.errors import Code, Error

FORMAT = 1
ABOUT = "about.json"
BEFORE, AFTER = "before", "after"  # in a record: the folders at the start of the trial, and at its end


class About(NamedTuple):
    version: str  # of the release that was on trial
    folders: list[Path]


def write_about(record: Path, about: About) -> None:
    values = {"format": FORMAT, "version": about.version, "folders": list(map(str, about.folders))}
    (record / ABOUT).write_text(json.dumps(values))


def read_about(record: Path) -> About:
    try:
        values = json.loads((record / ABOUT).read_bytes())
        if values["format"] != FORMAT:
            raise Error(
                f"{record} has format {values['format']}",
                hint="It needs a newer abupdate.",
                code=Code.UNSUPPORTED_FORMAT,
            )
        return About(values["version"], list(map(Path, values["folders"])))
    except (ValueError, KeyError, TypeError) as error:
        raise Error(f"{record / ABOUT} is damaged: {error}", code=Code.DATA_UNAVAILABLE) from None


class Kept(NamedTuple):
    """The folders as the deployment `old` left them, before the trial of `new`, which was committed."""

    old: int
    new: int
    path: Path


class Records:
    def __init__(self, mount: Path) -> None:
        self.mount = mount
        self.trials, self.aside = mount / initrd.TRIALS, mount / initrd.SET_ASIDE
        self._kept, self._trash = mount / "kept", mount / "trash"
        self._request = mount / initrd.RESTORE_REQUEST

    def kept(self, since: int = 0) -> list[Kept]:
        names = (re.fullmatch(r"(\d+)-(\d+)", path.name) for path in self._kept.glob("*"))
        found = (Kept(int(name[1]), int(name[2]), self._kept / name[0]) for name in names if name)
        return sorted(kept for kept in found if kept.old >= since)

    def highest_number(self) -> int:
        """Of the deployments that a record is about."""
        names = (path.name for path in self.trials.glob("[0-9]*"))
        return max([0, *(kept.new for kept in self.kept()), *map(int, names)])

    def commit(self, old: int, new: int) -> None:
        """Comes after the commit point. What was kept for releases that were rolled back from goes."""
        for kept in self.kept(old):
            if kept.new != new:
                self.discard(kept.path)
        if (record := self.trials / str(new)).exists():
            self._kept.mkdir(exist_ok=True)
            record.rename(self._kept / f"{old}-{new}")
            durable.sync_filesystem(self.mount)

    def retain(self, numbers: Collection[int]) -> None:
        for kept in self.kept():
            if not any(number <= kept.old for number in numbers):
                self.discard(kept.path)
        self.discard(self._trash)

    def discard(self, record: Path) -> None:
        """Half of a record would be taken for a whole one whose folders did not exist."""
        if self._trash.exists():
            btrfs.remove(self._trash)
        if record.exists():
            btrfs.remove(record.rename(self._trash))

    def set_aside(self, record: Path) -> None:
        self.aside.mkdir(exist_ok=True)
        taken = {path.name for path in self.aside.iterdir()}
        number = next(n for n in range(1, len(taken) + 2) if f"data-{n}" not in taken)
        record.rename(self.aside / f"data-{number}")

    @property
    def request(self) -> int | None:
        """The deployment that is to have its data back, if it is the next to boot."""
        text = self._request.read_text(errors="replace").strip() if self._request.exists() else ""
        return int(text) if text.isdecimal() else None

    def set_request(self, number: int | None) -> None:
        if number is not None:
            durable.write(self._request, b"%d\n" % number)
        elif self._request.exists():
            self._request.unlink()
        else:
            return
        durable.sync_filesystem(self.mount)
