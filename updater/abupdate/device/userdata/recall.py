"""Giving the trial of an earlier release its own data, for a recall.

That release's initrd may be an old one. Each of them restores a record that it finds among the trials, and
sets the live folders aside, so the recalled release leaves such a record. It is marked, so that the recalled
release's initrd leaves it alone, and can take its own data back if the trial fails.
"""

import os
from collections.abc import Iterator
from pathlib import Path

from abupdate import durable, log
from abupdate.device.record import records
from abupdate.device.record.records import AFTER, BEFORE, TAKEN, WANTED, About, Records
from abupdate.device.userdata import copying
from abupdate.disk import walking
from abupdate.disk.initrd import RECALL, RETURNING
from abupdate.disk.reserve import Reserve


def prepare(store: Records, *, source: int, target: int, version: str) -> None:
    """From copies, since a further try needs the data again. `version` is the recalled one."""
    kept, record, draft = store.kept(target), store.trials / str(target), store.trials / records.DRAFT

    def make() -> None:
        walking.remove(draft)
        store.trials.mkdir(0o700, exist_ok=True)
        draft.mkdir(0o700)
        with copying.removed_on_failure(draft):
            folders: list[Path] = []
            for _, _, path in kept:  # the earliest copy of a folder is the one that the target left
                for folder in records.read_about(path).folders:
                    if not any(folder.is_relative_to(had) or had.is_relative_to(folder) for had in folders):
                        folders.append(folder)
                        if os.path.lexists(path / BEFORE / folder):
                            copying.copy(path / BEFORE / folder, draft / BEFORE / folder)
            records.write_about(draft, About(version, folders))
            (draft / WANTED).touch()
            (draft / RECALL).write_text(f"{source} {target}\n")
            durable.sync_filesystem(store.mount)
            draft.rename(record)
        durable.sync_filesystem(store.mount)

    if kept and not record.exists():
        Reserve(store.mount).lend(make)


def is_waiting(record: Path) -> bool:
    """Whether it is a recall's record, and no initrd has begun with it."""
    return (record / RECALL).exists() and not any((record / name).exists() for name in (TAKEN, AFTER))


def withdraw(store: Records, target: int) -> None:
    if is_waiting(record := store.trials / str(target)):
        store.discard(record)
        durable.sync_filesystem(store.mount)


def displaced(store: Records) -> Iterator[Path]:
    """The records that hold what a recalled release wrote, from a trial whose end no initrd has seen."""
    return (mark.parent for mark in sorted(store.aside.glob(f"*/{RECALL}")))


def deployments_of(record: Path) -> tuple[int, int]:
    """The recalled one, and the one that was on trial."""
    with log.ignoring("reading a recall's mark", OSError, ValueError):
        source, target = map(int, (record / RECALL).read_text().split())
        return source, target
    return 0, 0


def is_unfinished(store: Records) -> bool:
    return any(displaced(store)) or (store.mount / RETURNING).exists()


def turn_round(record: Path) -> None:
    """Makes what was set aside the thing to restore. It can be repeated after a power cut."""
    if not (record / RECALL).exists():
        return
    if (record / AFTER).exists():
        walking.remove(record / BEFORE)
        (record / AFTER).rename(record / BEFORE)
    with log.ignoring("relabelling a record"):  # it is going to hold nothing that the recalled release wrote
        records.write_about(record, About("", records.read_about(record).folders))
    (record / WANTED).unlink(missing_ok=True)
    (record / RECALL).unlink()
