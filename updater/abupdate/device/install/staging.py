"""Writing a release to the device: the tree, then the boot files, and the entry last."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from abupdate.boot import entries
from abupdate.boot.entries import BootEntry
from abupdate.device import state
from abupdate.device.install.plan import ChunkSource, Plan, lack_of_space
from abupdate.device.lifecycle import upkeep
from abupdate.device.model import Device
from abupdate.disk.layout import MANIFEST
from abupdate.errors import Error
from abupdate.tree.writer import write_tree


def make_room(device: Device, plan: Plan) -> None:
    """Raises unless the release fits. A rejected release gives way to it, a staged one does not."""
    state.check_writable(device.state_folder)
    upkeep.clean(device)
    if lack_of_space(device, plan) and not device.pending:
        upkeep.clean(device, keep_uncommitted=False)
    if error := lack_of_space(device, plan):
        raise error


def stage(device: Device, content: ChunkSource, plan: Plan) -> BootEntry:
    release = content.manifest
    entry = entries.for_release(
        release,
        content.id,
        lambda file: plan.chunk_index.chunk(file.hashes[:32]) or content.chunk(file.hashes[:32]),
        install=max(entry.install for entry in device.esp.entries()) + 1,
        partition=device.strategy.target(),
        board=device.board,
    )
    upkeep.clean(device, keep_uncommitted=False, give_up=device.strategy.overwrites)
    try:
        with (
            ThreadPoolExecutor() as meanwhile,
            device.strategy.stage(entry.install, device.running.install if plan.sharing else None) as draft,
        ):
            lacking = meanwhile.submit(device.esp.lacking, upkeep.boot_files(entry, release))
            write_tree(
                draft.tree,
                release.entries,
                old=plan.old,
                chunk_index=plan.chunk_index,
                fetch=content.chunk,
                special=dict.fromkeys(release.subvolumes, draft.make_subvolume),
            )
            content.save_manifest(draft.folder / MANIFEST)
        device.esp.copy(lacking.result(), device.tree(entry))
        return device.esp.add(entry)
    except (Error, OSError):
        with suppress(Error, OSError):
            upkeep.prepare(device)
            upkeep.clean(device, keep_uncommitted=False)
        raise
