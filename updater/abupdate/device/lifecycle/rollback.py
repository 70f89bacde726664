"""Leaving a release on request."""

from abupdate.boot.entries import BootEntry
from abupdate.device.lifecycle import upkeep
from abupdate.device.model import Device
from abupdate.device.outcome import Outcome, Result
from abupdate.device.state import Failure
from abupdate.errors import Code, Error

_REASON = "it was rolled back on request"


def rollback(device: Device, version: str | None = None, *, with_data: bool = False) -> Outcome:
    _ = device.config  # a bad file is reported before anything else happens
    upkeep.prepare(device)
    pending = device.pending
    if version is not None:
        target = _named(device, version)
    elif pending or device.running != device.default or device.restores_data:
        target = device.default
    elif not (previous := device.rollback_target):
        raise Error(
            "there is no earlier release to roll back to",
            hint="Apply one with --allow-downgrade.",
            code=Code.NOT_FOUND,
        )
    else:
        target = previous

    leaving = device.default if target != device.default else None
    if leaving:
        _check_bootable(device, target)
    # A trial's data falls back in any case.
    if with_data and (leaving or version is not None or not _is_trial_left(device)):
        _ask_for_data(device, target)
    elif leaving:
        device.data.records.ask(None)
    device.one_shot.set(None)
    # Rejections come first, so that no power cut leaves a release open to being installed again unasked.
    for entry in filter(None, (pending, leaving)):
        device.state.reject(Failure(entry.version, entry.id, _REASON))
    if leaving:
        device.state.forgive(target.id)
    device.save_state()
    if leaving:
        device.esp.make_default(target)

    if device.running != device.default or (leaving and not device.boot) or device.restores_data:
        data = ", with its data as it left it" * device.restores_data
        message = f"Release {target.version} starts at the next boot{data}."
        return Outcome(Result.REBOOT_NEEDED, target.version, message)
    if left := leaving or pending:
        return Outcome(
            Result.DONE, target.version, f"Release {left.version} is rejected; {target.version} stays."
        )
    return Outcome(Result.NOTHING_TO_DO, target.version, f"Release {target.version} is the default already.")


def _is_trial_left(device: Device) -> bool:
    return bool(device.pending) or not device.running.committed


def _ask_for_data(device: Device, target: BootEntry) -> None:
    """Comes before the commit point. Should the power fail in between, the next boot drops the request."""
    device.data.require()
    if not device.data.records.kept(target.install):
        raise Error(
            f"no data is kept from release {target.version}",
            hint="Roll back without --with-data.",
            code=Code.NOT_FOUND,
        )
    device.data.records.ask(target.install)


def _named(device: Device, version: str) -> BootEntry:
    for entry in device.committed:
        if entry.version == version:
            return entry
    versions = ", ".join(entry.version for entry in device.committed)
    raise Error(
        f"no committed release has the version {version!r}",
        hint=f"Name the one to go to: {versions}.",
        code=Code.NOT_FOUND,
    )


def _check_bootable(device: Device, entry: BootEntry) -> None:
    """A rollback has no trial, so what can be checked is checked now."""
    if not device.tree(entry).is_dir():
        raise Error(
            f"release {entry.version} is gone from the disk",
            hint="Apply it with --allow-downgrade.",
            code=Code.DAMAGED_RELEASE,
        )
    upkeep.ensure_boot_files(device, entry)
