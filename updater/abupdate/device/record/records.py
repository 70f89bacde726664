"""Where the saved folders lie on the data partition, from a trial's start until someone deletes them."""

import json
import os
import re
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from abupdate import durable, log, progress
from abupdate.disk import btrfs, initrd, walking
from abupdate.disk.reserve import Reserve
from abupdate.errors import Code, Error

FORMAT = 1
ABOUT = "about.json"
BEFORE, AFTER = "before", "after"  # in a record: the folders at the start of the trial, and at its end
TAKEN = "taken"  # what becomes AFTER
DRAFT = "draft"  # of a record
# Empty files in a record.
WANTED = "wanted"  # a rollback has asked for its folders, though its trial was committed
FAILED = "failed-trial"  # it holds nothing that a committed release wrote
EARLY = "early"  # it was taken while its release still ran, and a later copy may replace it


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


def rebuild_about(record: Path) -> About:
    """From what was saved, for a record whose list is lost. Plain folders only lead to the saved ones."""
    found, pending = [], [record / BEFORE]
    while pending:
        path = pending.pop()
        if walking.is_folder(path) and not btrfs.is_subvolume(path):
            pending += path.iterdir()
        elif os.path.lexists(path):
            found.append(path.relative_to(record / BEFORE))
    walking.remove(record / ABOUT)
    write_about(record, about := About("", sorted(path for path in found if path.parts)))
    return about


def _same_release(one: Path, other: Path) -> bool:
    with log.ignoring("comparing two records"):
        return read_about(one).version == read_about(other).version
    return False


class Kept(NamedTuple):
    """The folders as the deployment `old` left them, before the trial of `new`, which was committed."""

    old: int
    new: int
    path: Path


class Records:
    def __init__(self, mount: Path) -> None:
        self.mount = mount
        self.trials, self.aside = mount / initrd.TRIALS, mount / initrd.SET_ASIDE
        self._kept, self._trash = mount / initrd.KEPT, mount / "trash"
        self._request = mount / initrd.RESTORE_REQUEST

    def kept(self, since: int = 0) -> list[Kept]:
        names = (re.fullmatch(r"(\d+)-(\d+)", path.name) for path in self._kept.glob("*"))
        found = (Kept(int(name[1]), int(name[2]), self._kept / name[0]) for name in names if name)
        return sorted(kept for kept in found if kept.old >= since)

    def open_trials(self) -> list[int]:
        return sorted(int(path.name) for path in self.trials.glob("*/") if re.fullmatch("[0-9]+", path.name))

    def highest_number(self) -> int:
        """Of the deployments that a record is about."""
        with log.ignoring("listing the saved data"):
            return max([0, *(kept.new for kept in self.kept()), *self.open_trials()])
        return 0

    def commit(self, old: int, new: int) -> None:
        """Comes after the commit point. What was kept for releases that were rolled back from goes."""
        record, place = self.trials / str(new), self._kept / f"{old}-{new}"
        if record.exists():
            if place.exists():
                # A demoted release has had a second trial, on data that it had migrated. Or else
                # the first release has given the number out twice.
                self._move(record if _same_release(record, place) else place, self._fresh_trash())
            if record.exists():
                self._move(record, place)
            (place / initrd.LEFT).unlink(missing_ok=True)
            durable.sync_filesystem(self.mount)
        self.discard(*(kept.path for kept in self.kept(old) if kept.new != new))

    def retain(self, numbers: Collection[int]) -> None:
        self.discard(*(kept.path for kept in self.kept() if not any(n <= kept.old for n in numbers)))

    def discard(self, *records: Path) -> None:
        """Half of a record would be taken for a whole one whose folders did not exist."""
        for record in records:
            self._move(record, self._fresh_trash())
        Reserve(self.mount).lend(lambda: walking.remove(self._trash))

    def _fresh_trash(self) -> Path:
        return self._trash / os.urandom(8).hex()

    def _move(self, record: Path, place: Path) -> None:
        def move() -> None:
            if not walking.is_folder(place.parent):
                walking.remove(place.parent)
                place.parent.mkdir(0o700)
            walking.rename(record, place)

        Reserve(self.mount).lend(move)

    def _set_aside_so_far(self) -> dict[int, Path]:
        """By number, the oldest first."""
        names = (re.fullmatch("data-([0-9]+)", path.name) for path in self.aside.glob("*"))
        return dict(sorted((int(name[1]), self.aside / name[0]) for name in names if name))

    def set_aside(self, record: Path, *, replaces_early: bool = False) -> None:
        earlier = self._set_aside_so_far()
        last = max(earlier, default=0)
        self._move(record, place := self.aside / f"data-{last + 1}")
        if (
            replaces_early
            and last
            and (earlier[last] / EARLY).exists()
            and _same_release(earlier[last], place)
        ):
            self.discard(earlier[last])

    def give_up_failed_trial(self) -> bool:
        """Frees the room of the oldest, for an update. Returns whether there was one."""
        for record in self._set_aside_so_far().values():
            if (record / FAILED).exists():
                progress.say(f"Deleting {record.name}, which a failed trial wrote, to make room")
                self.discard(record)
                btrfs.reclaim(self.mount)
                return True
        return False

    @property
    def request(self) -> int | None:
        """The deployment that is to have its data back, if it is the next to boot."""
        with log.ignoring("reading the request for old data", OSError, ValueError):
            return int(self._request.read_bytes()) if self._request.exists() else None
        return None

    def set_request(self, number: int | None) -> None:
        if number is not None:
            Reserve(self.mount).lend(lambda: durable.write(self._request, b"%d\n" % number))
        elif self._request.exists():
            walking.remove(self._request)
        else:
            return
        durable.sync_filesystem(self.mount)
