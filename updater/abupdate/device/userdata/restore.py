"""Restoring the folders of a failed trial, and saving those of a new one. The initrd runs this.

Btrfs keeps these steps in order, so after a power cut the next boot goes on from what it finds.
If they fail, the boot does without the data partition: no release starts on another's data.
"""

import errno
import os
from pathlib import Path

from abupdate import durable, log
from abupdate.device.record import records, state
from abupdate.device.record.history import Event
from abupdate.device.record.records import AFTER, BEFORE, About, Records
from abupdate.device.record.this_boot import ThisBoot
from abupdate.device.userdata import copying, declared
from abupdate.disk import btrfs, walking
from abupdate.disk.initrd import TREE
from abupdate.errors import Code, Error, explain
from abupdate.process import run

_DRAFT = "draft"


def restore_and_save(boot: ThisBoot) -> None:
    store, on_trial = Records(boot.data), boot.resets_on_failure
    store.trials.mkdir(0o700, exist_ok=True)
    walking.remove(store.trials / _DRAFT)
    if store.request == boot.number and not on_trial:
        for kept in store.kept(boot.number):
            if not (store.trials / str(kept.new)).exists():
                kept.path.rename(store.trials / str(kept.new))
    store.set_request(None)
    for number in reversed(store.open_trials()):
        record = store.trials / str(number)
        if on_trial and _was_committed(boot, record):
            store.discard(record)
        elif on_trial or number != boot.number:
            _restore(store, record)
    if on_trial and (folders := declared.read(boot.release / TREE)):
        _save(store, boot, declared.places(store.mount, folders))
    durable.sync_filesystem(store.mount)


def _was_committed(boot: ThisBoot, record: Path) -> bool:
    """A commit leaves its record here if it cannot write to the partition."""
    events = [event.event for event in state.load(boot).history if str(event.deployment) == record.name]
    return events[-1:] == [Event.COMMITTED]


def _save(store: Records, boot: ThisBoot, folders: list[Path]) -> None:
    (draft := store.trials / _DRAFT).mkdir(0o700)
    (draft / BEFORE).mkdir()
    saved = []
    for folder in folders:
        try:
            if os.path.lexists(store.mount / folder):
                copying.copy(store.mount / folder, draft / BEFORE / folder)
            saved.append(folder)
        except OSError as error:
            if error.errno != errno.ENOSPC:
                raise
            # Otherwise no release could pass its trial until someone frees space.
            boot.warn("trial-data", f"there is no room to save /{folder}, so it cannot fall back this time")
    records.write_about(draft, About(boot.version, saved))
    durable.sync_filesystem(store.mount)
    record = draft.rename(store.trials / str(boot.number))

    # As a subvolume, a folder is saved by one snapshot next time, and set aside by one rename.
    for folder in saved:
        live = store.mount / folder
        if walking.is_folder(live) and not btrfs.is_subvolume(live):
            with log.ignoring(f"making a subvolume of /{folder}"):
                _replace(live, record / BEFORE / folder)


def _replace(live: Path, copy: Path) -> None:
    walking.remove(spare := _spare(live))
    try:
        copying.copy(copy, spare)
        with walking.unprotected(spare, live):
            run("mv", "-T", "--exchange", "--", spare, live)
    finally:
        walking.remove(spare)


def _spare(live: Path) -> Path:
    return live.with_name(".abupdate-spare")


def _restore(store: Records, record: Path) -> None:
    try:
        folders = records.read_about(record).folders
    except (Error, OSError) as error:
        if explain(error).code is Code.UNSUPPORTED_FORMAT:
            raise
        log.ignored("reading the list of saved folders", error)
        folders = records.rebuild_about(record).folders
    if not (record / AFTER).exists():
        (taken := record / "taken").mkdir(exist_ok=True)
        for folder in folders:
            # The trial may have put a link on the way, which must not be followed.
            place = declared.reach(store.mount, folder)
            walking.remove(_spare(store.mount / place))
            _take(store.mount / place, taken / place, record)
        taken.rename(record / AFTER)
    for folder in folders:
        _move(record / BEFORE / folder, store.mount / folder, _spare(store.mount / folder))
    walking.remove(record / BEFORE)
    store.set_aside(record)


def _take(live: Path, target: Path, record: Path) -> None:
    try:
        _move(live, target, record / _DRAFT)
    except OSError as error:
        if error.errno != errno.ENOSPC or os.path.lexists(target):
            raise
        copied = copying.copy_within(live, record / f"snapshot-{os.urandom(4).hex()}")
        target.symlink_to(os.path.relpath(copied, target.parent))
        durable.sync_filesystem(record)
        walking.remove(live)


def _move(source: Path, target: Path, draft: Path) -> None:
    """Only a subvolume can be renamed from one subvolume into another."""
    if not os.path.lexists(source):
        return
    if not os.path.lexists(target):
        with walking.unprotected(target):
            target.parent.mkdir(parents=True, exist_ok=True)
        if btrfs.is_subvolume(source):
            walking.rename(source, target)
            return
        walking.remove(draft)
        copying.copy(source, draft)
        durable.sync_filesystem(draft.parent)
        walking.rename(draft, target)
    walking.remove(source)
