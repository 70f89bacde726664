"""Leaving a release on request."""

from abupdate.boot.deployment import Deployment
from abupdate.device.lifecycle import cleanup, trial
from abupdate.device.record.device import Device
from abupdate.device.record.outcome import Outcome, Result
from abupdate.device.record.this_boot import housekeeping
from abupdate.errors import Code, Error


def rollback(device: Device, version: str | None = None, *, with_data: bool = False) -> Outcome:
    pending = device.pending
    target = _previous(device) if version is None else _named(device, version)
    leaving = device.default if target != device.default else None
    if leaving:
        _check_bootable(device, target)
    # A trial's data falls back in any case.
    if with_data and (leaving or version is not None or not _is_trial_left(device)):
        _ask_for_data(device, target)
    elif leaving:
        with housekeeping("withdrawing the request for old data", device.boot):
            device.data.records.set_request(None)
    trial.roll_back(device, target)

    if device.running != device.default or (leaving and not device.boot) or device.restores_data:
        data = ", with its data as it left it" if device.restores_data else ""
        message = f"Release {target.version} starts at the next boot{data}."
        return Outcome(Result.REBOOT_NEEDED, target.version, message)
    if left := leaving or pending:
        return Outcome(
            Result.DONE, target.version, f"Release {left.version} is rejected; {target.version} stays."
        )
    return Outcome(Result.NOTHING_TO_DO, target.version, f"Release {target.version} is the default already.")


def unstage(device: Device, reason: str, *, keep: bool = False) -> None:
    """Calls off the staged release's trial, without a verdict. With `keep`, the release stays on the disk."""
    trial.disarm(device, reason)
    if not keep:
        cleanup.collect_garbage(device, keep_uncommitted=False)


def _previous(device: Device) -> Deployment:
    if device.pending or device.running != device.default or device.restores_data:
        return device.default
    if not (previous := device.rollback_target):
        raise Error(
            "there is no earlier release to roll back to",
            hint="Apply one with --allow-downgrade.",
            code=Code.NOT_FOUND,
        )
    return previous


def _is_trial_left(device: Device) -> bool:
    return bool(device.pending) or not device.running.committed


def _ask_for_data(device: Device, target: Deployment) -> None:
    """Comes before the commit point. Should the power fail in between, the next boot drops the request."""
    device.data.require()
    if not device.data.records.kept(target.number):
        raise Error(
            f"no data is kept from release {target.version}",
            hint="Roll back without --with-data.",
            code=Code.NOT_FOUND,
        )
    device.data.records.set_request(target.number)


def _named(device: Device, version: str) -> Deployment:
    for deployment in device.committed:
        if deployment.version == version:
            return deployment
    versions = ", ".join(deployment.version for deployment in device.committed)
    raise Error(
        f"no committed release has the version {version!r}",
        hint=f"Name the one to go to: {versions}.",
        code=Code.NOT_FOUND,
    )


def _check_bootable(device: Device, deployment: Deployment) -> None:
    """A rollback has no trial, so what can be checked is checked now."""
    if not device.tree(deployment).is_dir():
        raise Error(
            f"release {deployment.version} is gone from the disk",
            hint="Apply it with --allow-downgrade.",
            code=Code.DAMAGED_RELEASE,
        )
    device.restore_boot_files(deployment)
