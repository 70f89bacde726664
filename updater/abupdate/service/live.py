"""A trial without a reboot. It runs in a unit of its own, since it may stop whoever has asked for it."""

from abupdate import log, progress
from abupdate.device.etc import origins
from abupdate.device.lifecycle import live, trial
from abupdate.device.lifecycle.health import Unhealthy
from abupdate.device.record.this_boot import housekeeping
from abupdate.device.userdata import live as data
from abupdate.errors import Error, explain
from abupdate.release.live import Switch
from abupdate.service import locks, supervisor
from abupdate.service.access import Access, Attached


def run(access: Access) -> None:
    """abupdate-live.service. If it ends while the trial is open, systemd resets the device."""
    boot = access.boot
    with locks.for_supervisor(boot).taken(wait=True):
        try:
            _supervise(access)
        finally:
            if not boot.resets_on_failure:
                with (
                    housekeeping("noting what the changes to /etc cover"),
                    access.writing("activate", quietly=True) as device,
                    device.locked(),
                ):
                    origins.note_release(device)
                supervisor.after_verdict(access)


def _supervise(access: Access) -> None:
    boot, units = access.boot, None
    try:
        # An update that is under way has planned with the running release.
        with (updates := locks.for_updates(boot)).taken(wait=True):
            updates.write({})
            with access.writing("activate", quietly=True) as device, device.changing():
                if (switch := live.examine(device)) and not switch.obstacle:
                    units = _switch(device, switch)
    except (Error, OSError) as error:
        if boot.resets_on_failure:
            supervisor.fail(
                access, Unhealthy(f"it could not be started live: {explain(error)}", [], final=False)
            )
        raise
    finally:
        boot.head_for_trial(False)
    access.systemd.notify("READY=1")
    if units is not None:
        supervisor.judge(access, device.config, units)


def _switch(device: Attached, switch: Switch) -> list[str] | None:
    """Returns the units to start, or None if the old release is back. Between `stop` and that, all counts."""
    boot, systemd, old, new = device.access.boot, device.access.systemd, device.running, device.staged
    assert new
    progress.say(f"The update to release {new.version} {switch}")
    stopping, starting = systemd.survey(switch.units)
    staying = [unit for unit in systemd.applications() if unit not in stopping]
    trial.begin_live(device)
    device.data.fork_etc(new.number)
    device.data.label_etc(new.number, new.version)
    boot.forget_health()
    systemd.rewind_checks()
    store, frozen = device.data.records, lambda: systemd.frozen(staying, boot.frozen_note("live"))
    try:
        with data.saving(store, device.tree(new), new.number, new.version, frozen):
            systemd.stop(stopping)
    except (Error, OSError) as error:
        if new.number in store.open_trials():
            raise
        log.causes(error)
        for unit in stopping:
            systemd.start(unit)
        boot.mark_healthy()
        trial.call_off_live(device, str(explain(error)))
        return None
    live.mount(device, old, switch.mounts, staying)
    if switch.changes_units:
        systemd.reload()
    return [unit for unit in starting if unit not in switch.removed]
