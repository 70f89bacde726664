"""Staging a release and arming its trial."""

from contextlib import suppress

from abupdate.device import plan as planning
from abupdate.device import trial, upkeep
from abupdate.device.model import Device
from abupdate.device.outcome import Outcome, Result
from abupdate.device.plan import Plan
from abupdate.device.strategy import MANIFEST, TREE
from abupdate.disk import entries
from abupdate.disk.entries import BootEntry, Standing
from abupdate.errors import Error
from abupdate.progress import amount
from abupdate.release import keys
from abupdate.release.bundle import Bundle, open_bundle
from abupdate.release.writer import write_tree


def apply(
    device: Device, source: str, *, retry: bool = False, allow_downgrade: bool = False, dry_run: bool = False
) -> Outcome:
    _ = device.config  # a bad file is reported before anything else happens
    with open_bundle(source, keys.trusted_by(device.tree(device.running))) as bundle:
        version = bundle.header.version
        if bundle.header.id == device.running.id:
            return Outcome(Result.NOTHING_TO_DO, version, f"Release {version} is running already.")
        if not dry_run:
            upkeep.prepare(device)
        planning.admit(device, bundle.header, retry=retry, allow_downgrade=allow_downgrade)
        if dry_run:
            return _preview(device, bundle)

        if entry := _already_staged(device, bundle):
            upkeep.ensure_boot_files(device, entry)
        else:
            plan = _fetch(device, bundle)
            entry = _stage(device, bundle, plan)
    trial.arm(device, entry)
    device.data.drop_downloads()
    with suppress(OSError):
        device.data.keep_reserve(device.config.download_reserve)
    return Outcome(Result.REBOOT_NEEDED, version, f"Release {version} is staged. Reboot to start its trial.")


def _already_staged(device: Device, bundle: Bundle) -> BootEntry | None:
    for entry in device.esp.entries():
        if entry.id == bundle.header.id and entry.standing is Standing.UNCOMMITTED:
            with suppress(Error, OSError):
                upkeep.manifest_of(device, entry)
                if device.tree(entry).is_dir():
                    return entry
    return None


def _fetch(device: Device, bundle: Bundle) -> Plan:
    """Gets and verifies all that the release needs, once it is clear that it fits."""
    header = bundle.header
    if bundle.source.remote:
        device.data.drop_downloads(but=header.id)
        device.data.make_room(header.manifest.size + header.index.size)
        bundle.spool = device.data.spool(header.id)
    plan = planning.make(device, bundle)
    upkeep.clean(device)
    if planning.lack_of_space(device, plan) and not device.state.trial:
        upkeep.clean(device, keep_uncommitted=False)
    if error := planning.lack_of_space(device, plan):
        raise error
    if bundle.source.remote:
        device.data.make_room(plan.download)
    bundle.fetch(plan.blocks)
    return plan


def _stage(device: Device, bundle: Bundle, plan: Plan) -> BootEntry:
    """Writes the tree, then the boot files, and the entry last."""
    install = max(device.strategy.installs() | {entry.install for entry in device.esp.entries()}) + 1
    entry = entries.for_release(
        bundle.manifest,
        bundle.header.id,
        lambda file: plan.stock.chunk(file.hashes[:32]) or bundle.chunk(file.hashes[:32]),
        install=install,
        partition=device.strategy.target(),
    )
    upkeep.clean(device, keep_uncommitted=False)
    try:
        with device.strategy.stage(install, base=device.running.install) as folder:
            write_tree(
                folder / TREE, bundle.manifest.entries, old=plan.old, stock=plan.stock, fetch=bundle.chunk
            )
            bundle.save_manifest(folder / MANIFEST)
        device.esp.provide(plan.boot_files, device.tree(entry))
        return device.esp.add(entry)
    except (Error, OSError):
        with suppress(Error, OSError):
            upkeep.prepare(device)
            upkeep.clean(device, keep_uncommitted=False)
        raise


def _preview(device: Device, bundle: Bundle) -> Outcome:
    version = bundle.header.version
    figures = {"bytes_to_fetch": 0, "space_needed": 0}
    if not _already_staged(device, bundle):
        plan = planning.make(device, bundle)
        if error := planning.lack_of_space(device, plan):
            raise error
        if bundle.source.remote:
            device.data.make_room(plan.download, dry_run=True)
        figures = {"bytes_to_fetch": bundle.size - bundle.header.size + bundle.header.blocks + plan.download}
        figures["space_needed"] = plan.space
    fetch, write = map(amount, figures.values())
    message = f"Release {version} can be installed: {fetch} to fetch, at most {write} of space."
    return Outcome(Result.UPDATE_AVAILABLE, version, message, figures)
