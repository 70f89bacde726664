"""What abupdate-checks.service runs: the maker's executables, and then the check that the server answers."""

from abupdate.device.lifecycle import dropins, health
from abupdate.device.record import state
from abupdate.device.record.this_boot import ThisBoot


def run(boot: ThisBoot) -> None:
    health.run_executables(dropins.folders(boot.root, "health.d"), boot.check_note)
    if not boot.resets_on_failure:
        return
    stored = state.load(boot)
    if any(trial and trial.needs_server for trial in (stored.trial, stored.boot_sets.trial)):
        from abupdate.fleet import server  # only now, since most boots need no network

        server.require_in_trial(boot)
