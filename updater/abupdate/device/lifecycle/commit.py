"""Accepting a release, after its health checks or on request."""

from abupdate import log
from abupdate.device.lifecycle import boot_sets, cleanup, trial
from abupdate.device.record.device import Device
from abupdate.device.record.outcome import Outcome, Result
from abupdate.errors import Code, Error


def commit(device: Device, *, force: bool = False) -> Outcome:
    if not (pending := device.pending):
        return _nothing_to_commit(device)
    if device.boot and pending != device.running:
        raise Error(
            f"release {pending.version} is staged, and has not booted yet",
            hint="Reboot to start its trial.",
            code=Code.REBOOT_FIRST,
        )
    _refuse_void_trial(device, pending.version)
    if not force:
        _require_healthy(device, pending.version)
    needs_server = trial.needs_server(device)
    trial.commit(device)
    _refuse_void_trial(device, pending.version)
    cleanup.clean_or_warn(device)
    offer_set_a_trial(device, needs_server=needs_server)
    return Outcome(Result.DONE, pending.version, f"Release {pending.version} is committed.")


def _refuse_void_trial(device: Device, version: str) -> None:
    if trial.awaits_another(device):
        raise Error(
            f"release {version} is not committed, since {device.state.boot_sets.reason}",
            hint="Reboot to start its trial on the active boot set.",
            code=Code.REBOOT_FIRST,
        )


def offer_set_a_trial(device: Device, *, needs_server: bool) -> None:
    """For a release that was committed on another boot set than its own."""
    with log.ignoring("arming the trial of a boot set"):
        if device.boot and boot_sets.is_due(device):
            trial.arm_set(device, needs_server=needs_server)


def _nothing_to_commit(device: Device) -> Outcome:
    running = device.running
    if not running.committed and (rejection := device.state.rejection(running.id)):
        raise Error(
            f"release {running.version} was rejected: {rejection.reason}",
            hint="Reboot to leave it.",
            code=Code.REJECTED,
        )
    cleanup.clean_or_warn(device)
    return Outcome(Result.NOTHING_TO_DO, running.version, f"Release {running.version} is committed already.")


def _require_healthy(device: Device, version: str) -> None:
    current = device.state.trial
    assert current
    if current.failure:
        raise Error(
            f"release {version} failed: {current.failure.reason}",
            hint="Reboot to leave it.",
            code=Code.UNHEALTHY,
        )
    if not (current.healthy or (device.boot and device.boot.health == "passed")):
        raise Error(
            f"release {version} has not passed its health checks",
            hint="Let it boot and pass them, or use --force to commit it unproven.",
            code=Code.UNHEALTHY,
        )
