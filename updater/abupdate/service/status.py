"""What is installed, and what happens at the next boot."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from abupdate import log
from abupdate.boot.deployment import Deployment, DeploymentState
from abupdate.device.backup import record as backups
from abupdate.device.lifecycle import reset
from abupdate.device.record import in_use
from abupdate.device.record.device import Device
from abupdate.device.record.history import Event
from abupdate.device.record.outcome import Result
from abupdate.device.record.state import Failure
from abupdate.device.record.this_boot import ThisBoot
from abupdate.device.storage import scrub
from abupdate.device.userdata import saved
from abupdate.disk import layout
from abupdate.release import record
from abupdate.service import locks, push, tunnel

if TYPE_CHECKING:
    from abupdate.release.live import Switch

_VERDICTS = {Event.COMMITTED, Event.FAILED, Event.REJECTED, Event.ROLLED_BACK, Event.RECALLED, Event.UNSTAGED}


def _state_of(device: Device, deployment: Deployment) -> str:
    if deployment.state is DeploymentState.DEMOTED or (
        device.state.rejection(deployment.id) and deployment != device.default
    ):
        return "rejected"
    if deployment.committed:
        return "committed"
    return "trial" if deployment == device.running else "staged"


def _failure(failure: Failure) -> dict[str, Any]:
    return {"version": failure.version, "id": failure.id, "reason": failure.reason}


def _boot_set(device: Device) -> dict[str, Any] | None:
    sets, slots = device.state.boot_sets, device.loader.slots
    with log.ignoring("reading config.txt"):
        if slots.are_used():
            active = slots.active()
            return {
                "id": active.id or None,
                "slot": active.name or None,
                "booted_slot": slots.booted() or None,
                "trial": sets.trial and {"id": sets.trial.id, "slot": sets.trial.slot},
                "problem": sets.reason or None,
            }
    return None


def _warnings_of_boot(device: Device) -> list[str]:
    if not device.boot:
        return []
    eeprom = None if device.state.boot_sets.tryboot_works else device.loader.slots.eeprom_warning()
    return [*device.boot.warnings().values(), *filter(None, [eeprom])]


def _set_aside(device: Device) -> list[dict[str, Any]]:
    with log.ignoring("listing what is set aside", OSError):
        return [item.describe(device.data.records) for item in saved.set_aside(device.data.records)]
    return []


def _resets(device: Device) -> bool:
    with log.ignoring("looking for a request to reset", OSError):
        return reset.is_pending(device)
    return False


def _id(device: Device) -> str | None:
    with log.ignoring("reading the device's ID", OSError, ValueError):
        return device.id or None
    return None


def _report(device: Device) -> dict[str, Any] | None:
    if not (note := device.boot and device.config.report_to and device.boot.delivery):
        return None
    return {"time": note.time, "error": note.error or None}


def _recall(device: Device) -> dict[str, Any] | None:
    """None also once the device has gone back."""
    under_way, pending, problem = device.state.recall, device.pending, device.recall_obstacle
    if under_way and pending and pending.number == under_way.target and not pending.committed:
        return {"to": pending.version, "with_data": under_way.with_data, "problem": None}
    return {"to": None, "with_data": None, "problem": problem} if problem else None


def _offer(device: Device) -> dict[str, Any] | None:
    """Until the device runs another release, or has rejected this one."""
    offer, running = device.boot and device.boot.offer, device.running
    if not offer or offer.running != running.number or offer.id == running.id:
        return None
    if device.state.rejection(offer.id):
        return None
    return {"version": offer.version, "id": offer.id, "notes": offer.notes}


def _last_result(boot: ThisBoot) -> dict[str, Any] | None:
    """An update that was killed has left the note with which it began."""
    if not (ending := boot.ending):
        return None
    if ending.is_open and (locks.for_updates(boot).is_held() or boot.ending != ending):
        return None
    return {name: value for name, value in asdict(ending).items() if name != "is_open"}


def _last_change(device: Device) -> dict[str, Any] | None:
    """The last verdict in the history. The commit of the way back belongs to its recall."""
    verdicts = [entry for entry in device.state.history if entry.event in _VERDICTS]
    if [entry.event for entry in verdicts[-2:]] == [Event.RECALLED, Event.COMMITTED]:
        verdicts.pop()
    return asdict(verdicts[-1]) if verdicts else None


def switch(device: Device) -> "Switch | None":
    """Whether the staged release could start without a reboot."""
    if not device.staged:
        return None
    from abupdate.device.lifecycle import live

    return live.examine(device)


def booted(device: Device) -> Deployment:
    return next(iter(in_use.deployments(device.boot)), device.running)


def backup(device: Device) -> dict[str, Any] | None:
    if not device.config.backup_to:
        return None
    last = backups.load(device)
    return {
        "time": last.time,
        "overdue_at": backups.overdue_at(device, last),
        "error": last.error or None,
        "restore_pending": (device.state_folder / layout.BACKUP_RESTORE).exists(),
    }


def warnings(device: Device) -> list[str]:
    stays = f"release {device.default.version} is recalled, and stays: {device.recall_obstacle}"
    return [*[stays] * bool(device.recall_obstacle), *_warnings_of_boot(device), *device.ignored_settings]


def status(device: Device) -> dict[str, Any]:
    """It is needed most when the card fails, so it does without the state and data partitions."""
    # Before the rest, which is then no older than the end of an activation.
    activating = bool(device.boot and locks.for_activation(device.boot).is_held())
    state, running, armed = device.state, device.running, device.armed
    upcoming = armed or device.default
    # A trial is followed by the default too, but a reboot would end it, not finish it.
    reboot = upcoming != running and (bool(armed) or _state_of(device, running) != "trial")
    reboot = reboot or device.restores_data
    deployment = device.pending
    trial = None
    if state.trial and deployment and not deployment.committed:
        trial = {"version": deployment.version, "try": state.trial.tries, "tries": device.config.tries}
        trial["armed"] = armed == deployment
    target = device.default if running != device.default else device.rollback_target
    return {
        "result": (Result.REBOOT_NEEDED if reboot else Result.NOTHING_TO_DO).value,
        "device_id": _id(device),
        "compatible": running.compatible,
        "strategy": device.strategy.name,
        "running": running.version if device.boot else None,
        "booted": booted(device).version if device.boot else None,
        "locally_changed": running.local,
        "development": record.is_development(device.tree(running)),
        "default": device.default.version,
        "next_boot": upcoming.version,
        "rollback_to": target and target.version,
        "health": device.boot and device.boot.health,
        "trial": trial,
        "live": (found := switch(device)) and found.as_json(),
        "recall": _recall(device),
        "boot_set": _boot_set(device),
        "releases": [
            {
                "version": deployment.version,
                "id": deployment.id,
                "install": deployment.number,
                "local": deployment.local,
                "state": _state_of(device, deployment),
            }
            for deployment in device.deployments
        ],
        "rejected": [_failure(failure) for failure in state.rejected],
        "fallback": state.fallback and {**_failure(state.fallback), "log": state.fallback.log},
        "set_aside": _set_aside(device),
        "restores_data": device.restores_data,
        "factory_reset": _resets(device),
        "scrub": scrub.last(device),
        "disk_errors": scrub.counters(device),
        "last_check": device.boot and device.boot.last_check,
        "offer": _offer(device),
        "last_result": device.boot and _last_result(device.boot),
        "last_change": _last_change(device),
        "activating": activating,
        "rebooting": bool(device.boot and device.boot.is_rebooting),
        "report": _report(device),
        "backup": backup(device),
        "tunnel": device.boot and tunnel.status(device.boot),
        "operation": device.boot and locks.operation(device.boot),
        "waiting": device.boot and device.boot.waiting,
        "reboot_hold": device.boot.reboot_hold if device.boot else 0,
        "pushed": push.paths(device.boot) if device.boot else [],
        "warnings": warnings(device),
    }
