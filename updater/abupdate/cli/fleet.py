"""The steps of unattended updating, which systemd runs."""

from argparse import Namespace

from abupdate.device.record.this_boot import ThisBoot
from abupdate.fleet import proxies


def auto(_: Namespace) -> None:
    from abupdate.fleet import unattended
    from abupdate.service import metrics

    proxies.adopt_exported(ThisBoot().root)
    try:
        unattended.run(ThisBoot())
    finally:
        metrics.renew(ThisBoot())


def run_hooks(_: Namespace) -> None:
    from abupdate.device.lifecycle import hooks

    proxies.adopt_exported(ThisBoot().root)
    hooks.run_queued(ThisBoot())


def from_usb(args: Namespace) -> None:
    from abupdate.sources import usb

    proxies.adopt_exported(ThisBoot().root)
    usb.on_insertion(ThisBoot(), args.partition)
