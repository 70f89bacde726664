"""The steps that a device's initrd and systemd units run."""

import sys
from argparse import Namespace

from abupdate import progress
from abupdate.device.record.this_boot import ThisBoot


def boot(args: Namespace) -> None:
    _STEPS[args.step](ThisBoot(args.runtime))


def _supervise(boot: ThisBoot) -> None:
    from abupdate.device.lifecycle import supervisor
    from abupdate.fleet import unattended

    try:
        supervisor.supervise(boot)
    finally:
        if not boot.resets_on_failure:
            unattended.after_verdict(boot)


def _run_checks(boot: ThisBoot) -> None:
    from abupdate.device.lifecycle import health
    from abupdate.fleet import checks, proxies

    proxies.adopt_exported(boot.root)
    try:
        checks.run(boot)
    except health.TryAgain as unsure:
        progress.say(str(unsure))
        raise SystemExit(health.TRY_AGAIN) from None


def _explain_reset(boot: ThisBoot) -> None:
    from abupdate.device.lifecycle import supervisor

    supervisor.explain_reset(boot)


def _check_release(_: ThisBoot) -> None:
    from abupdate.fleet import selfcheck

    selfcheck.check_built_tree()


def _set_up(boot: ThisBoot) -> None:
    from abupdate.device.setup.apply import set_up_if_allowed

    set_up_if_allowed(boot)


def _settle_data(boot: ThisBoot) -> None:
    from abupdate.device.userdata import restore

    restore.restore_and_save(boot)


def _settle_etc(boot: ThisBoot) -> None:
    from abupdate.device.etc import changes

    changes.follow_release(boot)


def _populate(boot: ThisBoot) -> None:
    from abupdate.device.userdata.populate import populate

    populate(boot)


def _scrub(boot: ThisBoot) -> None:
    from abupdate.device import checkup
    from abupdate.service import metrics

    checkup.run(boot)
    metrics.renew(boot)


def _api(boot: ThisBoot) -> None:
    from abupdate.api import server
    from abupdate.fleet import proxies

    proxies.adopt_exported(boot.root)
    server.serve(boot, server.from_systemd())


def _receive_push(boot: ThisBoot) -> None:
    from abupdate.fleet import push

    push.receive(boot, sys.stdin, sys.stdout)


_STEPS = {
    "api": _api,
    "receive-push": _receive_push,
    "supervise": _supervise,
    "run-checks": _run_checks,
    "explain-reset": _explain_reset,
    "check-release": _check_release,
    "set-up": _set_up,
    "settle-data": _settle_data,
    "settle-etc": _settle_etc,
    "populate": _populate,
    "scrub": _scrub,
}
