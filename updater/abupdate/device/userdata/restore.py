"""Restoring the folders of a failed trial, and saving those of a new one. The initrd runs this.

Btrfs keeps these steps in order, so after a power cut the next boot goes on from what it finds.
If they fail, the boot does without the data partition: no release starts on another's data.
"""

import errno
import os
import shutil
from pathlib import Path

from abupdate import durable, log
from abupdate.boot.deployment import Deployment
from abupdate.boot.loader import BootLoader
from abupdate.device.record import records
from abupdate.device.record.data import Data
from abupdate.device.record.records import AFTER, BEFORE, DRAFT, EARLY, FAILED, TAKEN, WANTED, About, Records
from abupdate.device.record.this_boot import ThisBoot
from abupdate.device.userdata import conversion, copying, declared, recall
from abupdate.disk import btrfs, walking
from abupdate.disk.initrd import LEFT, READ_ONLY_FOLDERS, RECALL, RETURNING, TREE
from abupdate.disk.reserve import Reserve
from abupdate.errors import Code, Error, explain
from abupdate.process import run

_ROOM_FOR_A_TRIAL = 0.1  # of the partition; nothing tells what the new release is going to write


def restore_and_save(boot: ThisBoot) -> None:
    store = Records(boot.data)
    (boot.folder / READ_ONLY_FOLDERS).unlink(missing_ok=True)
    if not boot.data_is_persistent:
        _forbid_writes(boot, declared.places(store.mount, declared.read(boot.release / TREE)))
        return
    store.trials.mkdir(0o700, exist_ok=True)
    walking.remove(store.trials / DRAFT)
    conversion.finish(store)
    _take_back(store)
    _conclude_trials(store, boot)
    _conclude_recalls(store, boot)
    if store.request == boot.number and not boot.resets_on_failure:
        for kept in reversed(store.kept(boot.number)):
            (kept.path / WANTED).touch()
            _restore(store, kept.path.rename(store.trials / str(kept.new)))
    store.set_request(None)
    _copy_what_was_left(store, boot)
    if boot.resets_on_failure:
        _save(store, boot)
    durable.sync_filesystem(store.mount)


def _conclude_trials(store: Records, boot: ThisBoot) -> None:
    """A commit that cannot write to the partition leaves all as a failed trial does. Its entry tells."""
    data = Data(store.mount, persistent=True)
    numbers = {*store.open_trials(), *data.etc_trials()} - (
        set() if boot.resets_on_failure else {boot.number}
    )
    deployments = _deployments(boot) if numbers else []
    for number in sorted(numbers, reverse=True):
        record = store.trials / str(number)
        if recall.is_waiting(record) and number != boot.number:
            continue
        own = next((deployment for deployment in deployments if deployment.number == number), None)
        is_wanted = any((record / name).exists() for name in (WANTED, TAKEN, AFTER))
        if own and not own.uncommitted and not is_wanted:
            data.adopt_etc(number)
            if record.exists():
                earlier = (other.number for other in deployments if other.committed and other.number < number)
                store.commit(next(earlier, 0), number)
        elif record.exists():
            _restore(store, record, failed=bool(own and own.uncommitted) and not (record / WANTED).exists())


def _conclude_recalls(store: Records, boot: ThisBoot) -> None:
    """Unless the earlier release was committed, the recalled one has its own data back."""
    for record in recall.displaced(store):
        source, target = recall.deployments_of(record)
        if target == boot.number and boot.resets_on_failure:
            for kept in store.kept(target):
                (kept.path / LEFT).touch()
            continue
        deployments = _deployments(boot)
        default = deployments[0].number if deployments else boot.number
        if default == source and not any(d.number == target and not d.uncommitted for d in deployments):
            record.rename(store.mount / RETURNING)
            _take_back(store)
        else:
            (record / RECALL).unlink()


def _take_back(store: Records) -> None:
    if not (record := store.mount / RETURNING).exists():
        return
    recall.turn_round(record)
    for folder in _declared_by([record]).folders if not (record / AFTER).exists() else ():
        # Without room, `_take` has left a link into a snapshot. The folder itself has to come back.
        link = record / BEFORE / folder
        if link.is_symlink() and link.resolve().is_relative_to(record.resolve()):
            _replace(link, link.resolve())
    _restore(store, record, failed=True)


def _deployments(boot: ThisBoot) -> list[Deployment]:
    try:
        return BootLoader(boot.partitions, None).entries.deployments()
    except (Error, OSError) as error:
        if boot.resets_on_failure:
            raise
        log.ignored("reading the boot entries", error)  # most likely this is a fallback
        return []


def _save(store: Records, boot: ThisBoot) -> None:
    while is_nearly_full(store) and store.give_up_failed_trial():
        pass
    # The trial of an earlier release must leave no trace in the folders that only a later one declares.
    _, more = _declared_by([kept.path for kept in store.kept() if kept.new > boot.number])
    if not (folders := declared.places(store.mount, [*declared.read(boot.release / TREE), *more])):
        return
    (draft := store.trials / DRAFT).mkdir(0o700)
    saved = _copy_folders(store, boot, folders, draft / BEFORE)
    records.write_about(draft, About(boot.version, saved))
    durable.sync_filesystem(store.mount)
    record = draft.rename(store.trials / str(boot.number))

    # As a subvolume, a folder is saved by one snapshot next time, and set aside by one rename.
    for folder in saved:
        if is_plain_folder(live := store.mount / folder):
            with log.ignoring(f"making a subvolume of /{folder}"):
                _replace(live, record / BEFORE / folder)


def is_nearly_full(store: Records) -> bool:
    usage = shutil.disk_usage(store.mount)
    return usage.free < usage.total * _ROOM_FOR_A_TRIAL


def is_plain_folder(path: Path) -> bool:
    return walking.is_folder(path) and not btrfs.is_subvolume(path)


def _declared_by(kept: list[Path]) -> About:
    """The folders of all these records, with the version of the last."""
    version, folders = "", []
    for record in kept:
        with log.ignoring("reading the list of saved folders"):
            version, more = records.read_about(record)
            folders += more
    return About(version, folders)


def _copy_what_was_left(store: Records, boot: ThisBoot) -> None:
    """After a rollback, a recall or a demotion, this release is about to run on the data of a later one."""
    later = [kept.path for kept in store.kept() if kept.new > boot.number and not (kept.path / LEFT).exists()]
    if not later:
        return
    version, more = _declared_by(later)
    (draft := store.trials / DRAFT).mkdir(0o700)
    folders = declared.places(store.mount, [*declared.read(boot.release / TREE), *more])
    saved = _copy_folders(store, boot, folders, draft / AFTER)
    if saved == folders:
        _set_copy_aside(store, draft, About(version, saved))
        for record in later:
            (record / LEFT).touch()
    else:
        walking.remove(draft)  # the next boot tries again
        _forbid_writes(boot, saved)


def copy_early(store: Records, tree: Path, version: str) -> None:
    """For a rollback, whose target may have an initrd that takes no copy. `tree` is the release to leave."""
    folders = declared.places(store.mount, declared.read(tree))

    def copy() -> None:
        walking.remove(draft := store.trials / DRAFT)
        store.trials.mkdir(0o700, exist_ok=True)
        draft.mkdir(0o700)
        with copying.removed_on_failure(draft):
            (draft / EARLY).touch()
            for folder in folders:
                if os.path.lexists(store.mount / folder):
                    copying.copy(store.mount / folder, draft / AFTER / folder)
            _set_copy_aside(store, draft, About(version, folders))

    if folders:
        Reserve(store.mount).lend(copy)


def _set_copy_aside(store: Records, draft: Path, about: About) -> None:
    if any(os.path.lexists(draft / AFTER / folder) for folder in about.folders):
        records.write_about(draft, about)
        durable.sync_filesystem(store.mount)
        store.set_aside(draft, replaces_early=not (draft / EARLY).exists())
    else:
        walking.remove(draft)


def _copy_folders(store: Records, boot: ThisBoot, folders: list[Path], target: Path) -> list[Path]:
    """Returns those that there was room for. The others are read-only in this boot."""
    target.mkdir()
    copied = [folder for folder in folders if _copy_making_room(store, folder, target / folder)]
    if unsaved := [folder for folder in folders if folder not in copied]:
        names = ", ".join(f"/{folder}" for folder in unsaved)
        boot.warn("trial-data", f"there is no room to save {names}; in this boot, that is read-only")
        _forbid_writes(boot, unsaved)
    return copied


def _copy_making_room(store: Records, folder: Path, target: Path) -> bool:
    live, convert = store.mount / folder, False
    while os.path.lexists(live):
        try:
            if convert:
                conversion.convert(store, folder)
            copying.copy(live, target)
            break
        except (Error, OSError) as error:
            if os.strerror(errno.ENOSPC) not in str(error):  # it may come from a program
                raise
            log.ignored(f"saving /{folder}", error)
        walking.remove(target)
        # What loses nothing comes first: the reserve, then moving the folder, and then the failed trials.
        if Reserve(store.mount).give_up():
            continue
        has_more = (not convert and is_plain_folder(live)) or store.give_up_failed_trial()
        conversion.finish(store)
        if not has_more:
            return False
        convert = is_plain_folder(live)
    return True


def _forbid_writes(boot: ThisBoot, folders: list[Path]) -> None:
    """The initrd mounts them read-only. A link is left out, since what it leads to is listed too."""
    with (boot.folder / READ_ONLY_FOLDERS).open("ab") as listing:
        for folder in folders:
            if not (path := boot.data / folder).is_symlink():
                if not path.exists():
                    # systemd refuses a /var/lib/private that others can enter.
                    path.parent.mkdir(0o700 if path.parent.name == "private" else 0o755, True, True)
                    path.mkdir()
                listing.write(bytes(folder) + b"\n")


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


def _restore(store: Records, record: Path, *, failed: bool = False) -> None:
    try:
        folders = records.read_about(record).folders
    except (Error, OSError) as error:
        if explain(error).code is Code.UNSUPPORTED_FORMAT:
            raise
        log.ignored("reading the list of saved folders", error)
        folders = records.rebuild_about(record).folders
    if not (record / AFTER).exists():
        (taken := record / TAKEN).mkdir(exist_ok=True)
        for folder in folders:
            # The trial may have put a link on the way, which must not be followed.
            place = declared.reach(store.mount, folder)
            walking.remove(_spare(store.mount / place))
            _take(store.mount / place, taken / place, record)
        taken.rename(record / AFTER)
    for folder in folders:
        _move(record / BEFORE / folder, store.mount / folder, _spare(store.mount / folder))
    walking.remove(record / BEFORE)
    if failed:
        (record / FAILED).touch()
    store.set_aside(record, replaces_early=(record / WANTED).exists())


def _take(live: Path, target: Path, record: Path) -> None:
    try:
        _move(live, target, record / DRAFT)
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
