"""Saving the declared folders while the system runs, for a live trial. The initrd restores them."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from itertools import islice
from pathlib import Path

from abupdate import durable
from abupdate.device.record import records
from abupdate.device.record.records import BEFORE, DRAFT, About, Records
from abupdate.device.userdata import copying, declared, restore
from abupdate.disk import walking

# A folder that is no subvolume yet is cloned file by file, while the application is down.
MOST_FILES = 2000


def obstacle(store: Records, tree: Path) -> str:
    if store.open_trials() or store.request is not None:
        return "the data of an earlier trial or rollback is not settled"
    folders = declared.places(store.mount, declared.read(tree))
    if folders and restore.is_nearly_full(store):
        return "the data partition is nearly full"
    for folder in folders:
        names = (name for _, *lists in os.walk(store.mount / folder) for both in lists for name in both)
        if restore.is_plain_folder(store.mount / folder) and any(islice(names, MOST_FILES, None)):
            return f"/{folder} is too large for its first snapshot"
    return ""


@contextmanager
def saving(
    store: Records, tree: Path, number: int, version: str, frozen: Callable[[], AbstractContextManager[None]]
) -> Iterator[None]:
    """The block stops the application. All that can be is done before it, and the snapshots follow it."""
    folders, draft = declared.places(store.mount, declared.read(tree)), store.trials / DRAFT
    if not folders:
        durable.sync_filesystem(store.mount)
        yield
        return
    store.trials.mkdir(0o700, exist_ok=True)
    walking.remove(draft)
    with copying.removed_on_failure(draft):
        draft.mkdir(0o700)
        (draft / BEFORE).mkdir()
        records.write_about(draft, About(version, folders))
        durable.sync_filesystem(store.mount)
        yield
        with frozen():
            for folder in folders:
                if os.path.lexists(store.mount / folder):
                    copying.copy(store.mount / folder, draft / BEFORE / folder)
        draft.rename(store.trials / str(number))
    durable.sync_filesystem(store.mount)
