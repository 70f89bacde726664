"""Staging a release and arming its trial."""

from contextlib import suppress

from abupdate.device import plan as planning
from abupdate.device import staging, trial, upkeep
from abupdate.device.model import Device
from abupdate.device.outcome import Outcome, Result
from abupdate.device.plan import Plan
from abupdate.disk.entries import BootEntry, Standing
from abupdate.errors import Error
from abupdate.progress import amount
from abupdate.release import keys
from abupdate.release.bundle import Bundle, open_bundle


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
            entry = staging.stage(device, bundle, plan)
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
    staging.make_room(device, plan)
    blocks = bundle.lacking(plan.lacking(bundle.manifest))
    if bundle.source.remote:
        device.data.make_room(sum(block.size for block in blocks))
    bundle.fetch(blocks)
    return plan


def _preview(device: Device, bundle: Bundle) -> Outcome:
    version = bundle.header.version
    figures = {"bytes_to_fetch": 0, "space_needed": 0}
    if not _already_staged(device, bundle):
        plan = planning.make(device, bundle)
        if error := planning.lack_of_space(device, plan):
            raise error
        download = sum(block.size for block in bundle.lacking(plan.lacking(bundle.manifest)))
        if bundle.source.remote:
            device.data.make_room(download, dry_run=True)
        figures = {"bytes_to_fetch": bundle.size - bundle.header.size + bundle.header.blocks + download}
        figures["space_needed"] = plan.space
    fetch, write = map(amount, figures.values())
    message = f"Release {version} can be installed: {fetch} to fetch, at most {write} of space."
    return Outcome(Result.UPDATE_AVAILABLE, version, message, figures)
