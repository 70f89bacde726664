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


def add_to_request(sub: argparse.ArgumentParser) -> None:
    sub.add_argument("devices", metavar="DEVICE", help="its ID, or several with commas between them")
    kinds = "what to ask; 'fetch' gets the logs asked for earlier, and 'cancel' takes your requests back"
    sub.add_argument("kind", choices=("logs", "secret", "shell", "fetch", "cancel"), help=kinds)
    sub.add_argument("--to", required=True, metavar="DIR|URL", help="the channels' folder, as for publish")
    sub.add_argument("--key", required=True, help="your private key: its file, env:NAME or exec:COMMAND")
    add_inputs(sub, required=False)
    wait = "wait for the answer, at most so long; default: %(const)s"
    sub.add_argument("--wait", type=_duration, nargs="?", const="8h", metavar="TIME", help=wait)
    output = "for the logs, each as ID.tar.gz; default: the current folder"
    sub.add_argument("-o", "--output", type=Path, default=Path(), metavar="DIR", help=output)
    file = "a secret: its path on the state partition, and the file to put there; may be repeated"
    sub.add_argument("--file", action="append", default=[], metavar="PATH=FILE", help=file)
    column = "a secret: take each device's from the sheet's column for this path; may be repeated"
    sub.add_argument("--column", action="append", default=[], metavar="PATH", help=column)
    sub.add_argument(
        "--tunnel", default="", metavar="USER@HOST[:PORT]", help="a shell: where the device logs in"
    )
    sub.add_argument("--tunnel-key", type=Path, metavar="KEY.pub", help="that host's public SSH key")
    sub.add_argument(
        "--via", default="", metavar="HOST", help="that host, as your ssh takes it; default: HOST"
    )
    lasts = "how long the tunnel stays open, at most a day; default: %(default)s"
    sub.add_argument("--for", dest="lasts", type=_duration, default="1h", metavar="TIME", help=lasts)
    sub.add_argument("--command", metavar="TEXT", help="run this on the device, in place of a shell")
    sub.add_argument("--ssh-config", type=Path, metavar="FILE", help="ssh's settings, in place of your own")
