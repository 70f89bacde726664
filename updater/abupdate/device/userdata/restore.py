"""Restoring the folders of a failed trial, and saving those of a new one. The initrd runs this.

Btrfs keeps these steps in order, so after a power cut the next boot goes on from what it finds.
If they fail, the boot does without the data partition: no release starts on another's data.
"""

import os
from pathlib import Path

from abupdate import durable, log
from abupdate.device.data import Data
from abupdate.device.storage import btrfs
from abupdate.device.thisboot import ThisBoot
from abupdate.device.userdata import copying, declared, records
from abupdate.device.userdata.records import AFTER, BEFORE, About, Records
from abupdate.disk.initrd import TREE
from abupdate.errors import Error
from abupdate.process import run

_DRAFT = "draft"


def restore_and_save(boot: ThisBoot) -> None:
    data = Data(boot.data, persistent=True)
    try:
        _restore_and_save(boot, data.records)
    except (Error, OSError) as error:
        # The trial may have failed by filling the disk.
        if not data.give_up_reserve():
            raise
        log.ignored("the first attempt at the trial's data", error)
        _restore_and_save(boot, data.records)


def _restore_and_save(boot: ThisBoot, store: Records) -> None:
    on_trial = boot.resets_on_failure
    store.trials.mkdir(0o700, exist_ok=True)
    copying.remove(store.trials / _DRAFT)
    if store.request == boot.number and not on_trial:
        for kept in store.kept(boot.number):
            kept.path.rename(store.trials / str(kept.new))
    store.set_request(None)
    for number in sorted((int(record.name) for record in store.trials.glob("[0-9]*")), reverse=True):
        if on_trial or number != boot.number:
            _restore(store, store.trials / str(number))
    if on_trial and (folders := declared.read(boot.release / TREE)):
        _save(store, boot.number, About(boot.version, declared.places(store.mount, folders)))
    durable.sync_filesystem(store.mount)


def _save(store: Records, number: int, about: About) -> None:
    (draft := store.trials / _DRAFT).mkdir(0o700)
    (draft / BEFORE).mkdir()
    records.write_about(draft, about)
    for folder in about.folders:
        if os.path.lexists(store.mount / folder):
            copying.copy(store.mount / folder, draft / BEFORE / folder)
    durable.sync_filesystem(store.mount)
    record = draft.rename(store.trials / str(number))

    # As a subvolume, a folder is saved by one snapshot next time, and set aside by one rename.
    for folder in about.folders:
        live = store.mount / folder
        if copying.is_folder(live) and not btrfs.is_subvolume(live):
            copying.remove(spare := _spare(live))
            copying.copy(record / BEFORE / folder, spare)
            run("mv", "-T", "--exchange", "--", spare, live)
            copying.remove(spare)


def _spare(live: Path) -> Path:
    return live.with_name(".abupdate-spare")


def _restore(store: Records, record: Path) -> None:
    folders = records.read_about(record).folders
    if not (record / AFTER).exists():
        (taken := record / "taken").mkdir(exist_ok=True)
        for folder in folders:
            # The trial may have put a link on the way, which must not be followed.
            place = declared.reach(store.mount, folder)
            copying.remove(_spare(store.mount / place))
            _move(store.mount / place, taken / place, record / _DRAFT)
        taken.rename(record / AFTER)
    for folder in folders:
        _move(record / BEFORE / folder, store.mount / folder, _spare(store.mount / folder))
    copying.remove(record / BEFORE)
    store.set_aside(record)


def _move(source: Path, target: Path, draft: Path) -> None:
    """Only a subvolume can be renamed from one subvolume into another."""
    if not os.path.lexists(source):
        return
    if not os.path.lexists(target):
        target.parent.mkdir(parents=True, exist_ok=True)
        if btrfs.is_subvolume(source):
            source.rename(target)
            return
        copying.remove(draft)
        copying.copy(source, draft)
        durable.sync_filesystem(draft.parent)
        draft.rename(target)
    copying.remove(source)
