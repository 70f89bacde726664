"""The options of `fleet`, and those that `rollout` shares with it."""

import argparse
from pathlib import Path

from abupdate import parsing


def _duration(text: str) -> int:
    try:
        return parsing.seconds(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"it must be {error}") from None


def add_inputs(sub: argparse.ArgumentParser, *, required: bool = True) -> None:
    """What `fleet.survey.Inputs.of` reads."""
    where = "where the devices' reports lie: a folder, or an s3://, ssh:// or rclone:// URL"
    sub.add_argument("--reports", required=required, metavar="PLACE", help=where)
    for option, text in (
        ("--sheet", "a sheet of 'provision --csv', for its notes and its ledger"),
        ("--ledger", "a ledger, or what 'provision --json' has printed"),
    ):
        text += "; may be repeated"
        sub.add_argument(option, type=Path, action="append", default=[], metavar="FILE", help=text)
    accepted = "the accepted and retired keys; default: fleet-keys.txt, if it exists"
    sub.add_argument("--accepted", type=Path, metavar="FILE", help=accepted)


def add_to(sub: argparse.ArgumentParser) -> None:
    """All options of `fleet`."""
    search = "show only the devices that have all these words in their ID, host name, notes or state"
    sub.add_argument("search", metavar="WORD", nargs="*", help=search)
    add_inputs(sub)
    sub.add_argument("--to", metavar="DIR|URL", help="the channels' folder, as for publish")
    sub.add_argument("--channel", metavar="NAME", help="show only the devices that follow this channel")
    silent = "a device is silent after so long without a report; default: %(default)s"
    sub.add_argument("--silent-after", type=_duration, default="36h", metavar="TIME", help=silent)
    stuck = "a device is stuck when an update has waited so long; default: %(default)s"
    sub.add_argument("--stuck-after", type=_duration, default="8d", metavar="TIME", help=stuck)
    sub.add_argument("--all", action="store_true", help="list every device")
    for option, text in (
        ("--html", "also write one self-contained page"),
        ("--csv", "also write a row for each device"),
        ("--prometheus", "also write gauges, in Prometheus's text format"),
        ("--alert-rules", "also write Prometheus's rules for those gauges"),
    ):
        sub.add_argument(option, type=Path, metavar="FILE", help=f"{text}; - is the standard output")
    for option, text in (
        ("--accept", "give this device a vote in rollouts"),
        ("--retire", "take this device's vote away, and stop missing it"),
    ):
        text += ": its ID, or its key's fingerprint; may be repeated"
        sub.add_argument(option, action="append", default=[], metavar="DEVICE", help=text)
    everyone = "accept all devices that are shown, and about which there is no doubt"
    sub.add_argument("--accept-all", action="store_true", help=everyone)
    sub.add_argument("--yes", action="store_true", help="do not ask before accepting all")
