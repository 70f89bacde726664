"""Making a subvolume of a folder where there is no room for a second list of its files.

The folder is moved, by way of a snapshot, so each step frees about as much as it takes. Meanwhile it is
not in its place. The job therefore looks like a trial's record of a later format: an earlier release that
boots after a power cut leaves the partition alone, and any other finishes the job.
"""

import json
import os
from pathlib import Path

from abupdate import durable
from abupdate.device.record.records import ABOUT, Records
from abupdate.device.userdata import copying
from abupdate.disk import btrfs, walking
from abupdate.disk.reserve import Reserve

_JOB, _DRAFT, _SUBVOLUME = "0", "conversion", "subvolume"  # no deployment has that number
_PER_NAME = 200  # bytes of metadata, beside twice its length, while a name is listed in two folders


def convert(store: Records, folder: Path) -> None:
    """If it lacks room, it raises before it has touched the folder."""
    live = store.mount / folder
    (draft := store.trials / _DRAFT).mkdir(0o700)
    with copying.removed_on_failure(draft):
        inside = copying.lift(draft / _SUBVOLUME, copying.copy_within(live, draft / _SUBVOLUME))
        (draft / ABOUT).write_text(json.dumps({"format": 2, "folder": str(folder), "inside": inside.name}))
        durable.sync_filesystem(store.mount)
        with Reserve(store.mount).holding(sum(_PER_NAME + 2 * len(name) for name in os.listdir(live))):
            draft.rename(store.trials / _JOB)
    finish(store)


def finish(store: Records) -> None:
    walking.remove(store.trials / _DRAFT)
    if not (job := store.trials / _JOB).exists():
        return
    if (subvolume := job / _SUBVOLUME).exists():
        about = json.loads((job / ABOUT).read_bytes())
        walking.remove(live := store.mount / about["folder"])
        btrfs.reclaim(store.mount)
        if (inside := subvolume / about["inside"]).exists():
            copying.empty_into_parent(inside)
        walking.rename(subvolume, live)
    walking.remove(job)
