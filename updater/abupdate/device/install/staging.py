"""Writing a release to the device: the tree, then the boot files, and the entry last."""

from collections.abc import Collection
from contextlib import AbstractContextManager, nullcontext

from abupdate import log, progress
from abupdate.boot.deployment import Deployment
from abupdate.device.install.plan import ChunkSource, Plan, lack_of_space
from abupdate.device.lifecycle import trial
from abupdate.device.lifecycle.cleanup import collect_garbage
from abupdate.device.record import history, state
from abupdate.device.record.device import Device
from abupdate.disk.layout import MANIFEST
from abupdate.errors import Error
from abupdate.tree.listing import Entry
from abupdate.tree.writer import write_tree


def present(device: Device, release_id: str) -> Deployment | None:
    """This release, if it is staged already or was rejected, and is still whole."""
    for deployment in device.deployments:
        is_recall = (recall := device.state.recall) and recall.target == deployment.number
        if deployment.id == release_id and deployment.uncommitted and not is_recall:
            with log.ignoring("reading the staged release"):
                device.manifest(deployment)
                if device.tree(deployment).is_dir():
                    return deployment
    return None


def dispensable(device: Device, plan: Plan) -> list[Deployment]:
    """What is removed for a release that does not fit, in that order: rejected releases, then the oldest."""
    needed = [device.running, device.default, device.rollback_target, device.pending]
    older = device.committed[1 if device.rollback_target else 2 :]
    # The plan may take files from an earlier deployment of the same release.
    older = [deployment for deployment in older if deployment.version != plan.release.version]
    rejected = [deployment for deployment in device.deployments if not deployment.committed]
    return [deployment for deployment in (*rejected, *reversed(older)) if deployment not in needed]


def make_room(device: Device, plan: Plan) -> None:
    """Raises unless the release fits."""
    state.check_writable(device.state_folder, remembers=device.remembers)
    collect_garbage(device)
    candidates = dispensable(device, plan)
    while error := lack_of_space(device, plan):
        if not candidates:
            raise error
        progress.say(f"Removing release {(spare := candidates.pop(0)).version}, to make room")
        collect_garbage(device, give_up=spare.__eq__)


def stage(
    device: Device,
    source: ChunkSource,
    plan: Plan,
    helpers: AbstractContextManager[None] | None = None,
    *,
    unread: Collection[str] = (),
) -> Deployment:
    """`unread` names the files on the boot partition that are taken as they are."""

    def start_of(file: Entry) -> bytes:
        return plan.chunk_index.chunk(file.hashes[:32]) or source.chunk(file.hashes[:32])

    release, strategy = source.manifest, device.strategy
    deployment = Deployment.of(release, source.id, number=device.next_number(), partition=strategy.target())
    entry = device.loader.entries.make(deployment, release, start_of)
    collect_garbage(device, keep_uncommitted=False, give_up=strategy.overwrites)
    try:
        with (
            device.loader.entries.adding(entry, release, lambda: device.tree(deployment), unread),
            strategy.stage(deployment.number, device.running.number if plan.sharing else None) as draft,
            helpers or nullcontext(),
        ):
            write_tree(
                draft.tree,
                release.entries,
                old=plan.old,
                chunk_index=plan.chunk_index,
                fetch=source.chunk,
                special=dict.fromkeys(release.subvolumes, draft.make_subvolume),
                unsure=plan.nested if draft.is_as_installed else None,
            )
            source.save_manifest(draft.folder / MANIFEST)
    except (Error, OSError):
        with log.ignoring("removing a half-staged release"):
            trial.recover(device)
            collect_garbage(device, keep_uncommitted=False)
        raise
    history.record(device.state, history.Event.STAGED, deployment)
    return deployment
