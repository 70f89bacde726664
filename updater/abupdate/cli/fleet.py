"""The steps of unattended updating, which systemd runs."""

from argparse import Namespace

from abupdate.device.thisboot import ThisBoot


def auto(_: Namespace) -> None:
    from abupdate.fleet import metrics, unattended

    try:
        unattended.run(ThisBoot())
    finally:
        metrics.renew(ThisBoot())


def run_hooks(_: Namespace) -> None:
    from abupdate.device import hooks

    hooks.run_queued(ThisBoot())


def from_usb(args: Namespace) -> None:
    from abupdate.fleet import usb

    usb.on_insertion(ThisBoot(), args.partition)
