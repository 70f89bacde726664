"""The steps that a device's initrd and systemd units run."""

from argparse import Namespace

from abupdate import process, progress
from abupdate.device.thisboot import ThisBoot


def boot(args: Namespace) -> None:
    globals()["_" + args.step.replace("-", "_")](ThisBoot(args.runtime))


def _supervise(this: ThisBoot) -> None:
    from abupdate.cli import fleet
    from abupdate.device.lifecycle import supervisor

    try:
        supervisor.supervise()
    finally:
        if not this.resets_on_failure:
            fleet.after_verdict(this)


def _run_checks(this: ThisBoot) -> None:
    from abupdate.device import state
    from abupdate.device.lifecycle import health

    try:
        health.run_executables(health.FOLDERS, this.check_note)
    except health.TryAgain as unsure:
        progress.say(str(unsure))
        raise SystemExit(health.TRY_AGAIN) from None
    if this.resets_on_failure and (trial := state.load(this.folder / "state").trial) and trial.needs_server:
        from abupdate.fleet import server

        server.require_in_trial(this)


def _explain_reset(_: ThisBoot) -> None:
    from abupdate.device.lifecycle import supervisor

    supervisor.explain_reset()


def _check_release(_: ThisBoot) -> None:
    from abupdate.device.lifecycle import selfcheck

    selfcheck.check_built_tree()


def _set_up(this: ThisBoot) -> None:
    from abupdate.device import attach
    from abupdate.device.setup.apply import set_up

    with attach.running(write=False) as device:
        assert device.root
        if device.config.setup_file:
            try:
                set_up(this, device.root)
            finally:
                process.run("hostname", "--file", "/etc/hostname")


def _settle_data(this: ThisBoot) -> None:
    from abupdate.device.userdata import restore

    restore.settle(this)


def _settle_etc(this: ThisBoot) -> None:
    from abupdate.device.data import Data
    from abupdate.device.etc import changes

    changes.settle(this, Data(this.folder / "data", persistent=True).etc_changes(this.install))


def _scrub(this: ThisBoot) -> None:
    from abupdate.cli import fleet
    from abupdate.device import attach, scrub

    # An update waits for the system partitions, since it may add and remove devices, but not for the data.
    with attach.running(write=True, wait=True, runtime=this.folder) as device:
        results = scrub.scrub_systems(device)
    results |= {name: scrub.scrub(mount, repair=True) for name, mount in scrub.other_mounts(device)}
    scrub.save(device.state_folder, results)
    fleet.renew_metrics(this)
