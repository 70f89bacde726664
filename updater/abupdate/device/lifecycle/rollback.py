"""Leaving a release on request."""

from abupdate.boot.deployment import Deployment
from abupdate.device.lifecycle import cleanup, trial
from abupdate.device.record.device import Device
from abupdate.device.record.outcome import Outcome, Result
from abupdate.device.record.this_boot import housekeeping
from abupdate.device.userdata import restore
from abupdate.errors import Code, Error


def rollback(
    device: Device, version: str | None = None, *, with_data: bool = False, keep_data: bool = False
) -> Outcome:
    """`with_data` restores the declared folders as the target left them, and `keep_data` leaves today's."""
    if with_data and keep_data:
        raise Error("--with-data and --keep-data exclude each other", code=Code.INVALID_ARGUMENT)
    pending, was_restoring = device.pending, device.restores_data
    target = _previous(device, with_data=with_data) if version is None else _named(device, version)
    leaving = device.default if target != device.default else None
    if leaving:
        check_bootable(device, target)
    request = device.data.records.request
    _choose_data(device, target, is_named=version is not None, with_data=with_data, keep_data=keep_data)
    try:
        trial.roll_back(device, target)
    except (Error, OSError):
        with housekeeping("withdrawing the request for old data", device.boot):
            if device.default != target:
                device.data.records.set_request(request)
        raise

    if device.running != device.default or (leaving and not device.boot) or device.restores_data:
        data = ", with its data as it left it" if device.restores_data else ""
        message = f"Release {target.version} starts at the next boot{data}."
        return Outcome(Result.REBOOT_NEEDED, target.version, message)
    if left := leaving or pending:
        return Outcome(
            Result.DONE, target.version, f"Release {left.version} is rejected; {target.version} stays."
        )
    if was_restoring:
        return Outcome(Result.DONE, target.version, f"Release {target.version} stays, with today's data.")
    return Outcome(Result.NOTHING_TO_DO, target.version, f"Release {target.version} is the default already.")


def unstage(device: Device, reason: str, *, keep: bool = False) -> None:
    """Calls off the staged release's trial, without a verdict. With `keep`, the release stays on the disk."""
    trial.disarm(device, reason)
    if not keep:
        cleanup.collect_garbage(device, keep_uncommitted=False)


def _previous(device: Device, *, with_data: bool) -> Deployment:
    if device.pending or device.running != device.default or device.restores_data:
        return device.default
    if with_data and device.data.records.kept(device.default.number):
        return device.default  # it runs on a later release's data, so this is a change of mind
    if not (previous := device.rollback_target):
        raise Error(
            "there is no earlier release to roll back to",
            hint="Apply one with --allow-downgrade.",
            code=Code.NOT_FOUND,
        )
    return previous


def _choose_data(
    device: Device, target: Deployment, *, is_named: bool, with_data: bool, keep_data: bool
) -> None:
    store, pending, is_leaving = device.data.records, device.pending, target != device.default
    older = [kept.new for kept in store.kept(target.number)]
    # A release that was demoted has written to the data before its present trial.
    leaves_written_data = is_leaving or bool(pending and pending.number in older)
    # Any other trial's data falls back in any case.
    only_ends_trial = (
        not leaves_written_data and not is_named and bool(pending or not device.running.committed)
    )
    if with_data:
        if not only_ends_trial:
            _ask_for_data(device, target)
        return
    if older and leaves_written_data and not keep_data:
        raise Error(
            f"a later release may have changed the data, and there is a copy as {target.version} left it",
            hint="Add --with-data to go back to that copy, or --keep-data to go on with today's data.",
            code=Code.NOT_CONFIRMED,
        )
    if is_leaving or (keep_data and device.restores_data):
        with housekeeping("withdrawing the request for old data", device.boot):
            store.set_request(None)
        with housekeeping("keeping a copy of today's data", device.boot):
            # A trial's folders are restored first, so there only the next boot can take the copy.
            if device.data.persistent and device.running != target and not store.open_trials():
                restore.copy_early(store, device.tree(device.running), device.running.version)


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


def check_bootable(device: Device, deployment: Deployment) -> None:
    """A rollback has no trial, so what can be checked is checked now."""
    if not device.tree(deployment).is_dir():
        raise Error(
            f"release {deployment.version} is gone from the disk",
            hint="Apply it with --allow-downgrade.",
            code=Code.DAMAGED_RELEASE,
        )
    device.restore_boot_files(deployment)
