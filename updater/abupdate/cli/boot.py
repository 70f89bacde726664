"""The hidden verb, whose steps a device's initrd and its systemd units run."""

import os
import sys
from argparse import Namespace
from importlib import import_module

from abupdate import progress
from abupdate.device.record.this_boot import ThisBoot
from abupdate.errors import Code, Error

# In the initrd nothing else runs yet, and the device is not whole.
_IN_INITRD = {
    "settle-data": "device.userdata.restore:restore_and_save",
    "settle-etc": "device.etc.changes:follow_release",
    "forget-owner": "device.lifecycle.reset:forget_owner",
    "populate": "device.userdata.populate:populate",
}
# Each with who is said to have started it.
_IN_UNITS = {
    "supervise": ("service.supervisor:run", "supervisor"),
    "live": ("service.live:run", "supervisor"),
    "run-checks": ("service.supervisor:run_checks", "supervisor"),
    "explain-reset": ("service.supervisor:explain_reset", "supervisor"),
    "run-hooks": ("service.supervisor:tell_hooks", "supervisor"),
    "set-up": ("service.operations:set_up", "system"),
    "backup": ("service.backup:run", "timer"),
    "restore": ("service.backup:run_restore", "system"),
    "requests": ("service.requests:run", "timer"),
    "after-requests": ("service.requests:clean_up", "timer"),
    "scrub": ("service.scrub:run", "timer"),
    "timer": ("service.timer:run", "timer"),
    "report": ("service.report:run", "timer"),
    "report-reboot": ("service.report:at_shutdown", "system"),
    "check-boot-files": ("service.boot_files:at_shutdown", "system"),
    "usb": ("service.timer:take_stick", "usb"),
    "api": ("api.server:run", "api"),
}
_ON_THE_NETWORK = (
    "run-checks",
    "run-hooks",
    "timer",
    "report",
    "report-reboot",
    "usb",
    "api",
    "backup",
    "restore",
    "requests",
)


def _call(name: str, *arguments: object) -> None:
    module, _, function = name.partition(":")
    getattr(import_module(f"abupdate.{module}"), function)(*arguments)


def boot(args: Namespace) -> None:
    this_boot, step = ThisBoot(args.runtime), args.step
    if step in _IN_INITRD:
        return _call(_IN_INITRD[step], this_boot)
    if step == "check-release":
        return _call("service.supervisor:check_built_tree")

    from abupdate.device.lifecycle.health import TryAgain
    from abupdate.service.access import Access

    if step == "receive-push":
        with Access(this_boot).reading() as device:
            return _call("service.push:receive", device, sys.stdin, sys.stdout)
    if step in _ON_THE_NETWORK:
        _call("sources.network:adopt_proxies", this_boot.root)
    name, caller = _IN_UNITS[step]
    try:
        return _call(name, Access(this_boot, caller), *filter(None, [args.partition]))
    except Error as error:
        if not isinstance(error, TryAgain) and (step, error.code) != ("scrub", Code.BUSY):
            raise
        progress.say(str(error))
        raise SystemExit(os.EX_TEMPFAIL) from None
