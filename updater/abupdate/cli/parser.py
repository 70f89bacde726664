"""The verbs and their options."""

import argparse
from contextlib import suppress
from pathlib import Path

from abupdate import __version__, parsing
from abupdate.cli import fleet_options
from abupdate.disk import initrd
from abupdate.disk.layout import SYSTEM_PARTITIONS

_DEBUG = "show each program and request, and the causes of a failure"
_SOURCE = "a bundle's path or URL"
_KEY = "a private key: its file, env:NAME or exec:COMMAND"


class _Manual(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from abupdate.cli import manual

        print(*(manual.man_page if self.dest == "man" else manual.bash_completion)(parser), sep="\n")
        parser.exit()


def _partition_size(text: str) -> tuple[str, int]:
    name, _, size = text.partition("=")
    try:
        return name, parsing.size(size)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form system=3G") from None


def _ports(text: str) -> tuple[int, int]:
    host, _, guest = text.rpartition(":")
    with suppress(ValueError):
        ports = parsing.count(host or guest), parsing.count(guest)
        if all(0 < port < 65536 for port in ports):
            return ports
    raise argparse.ArgumentTypeError(f"{text!r} is not of the form 8080, or 9090:8080")


def _secret(text: str) -> tuple[str, Path]:
    place, _, file = text.partition("=")
    if not file:
        raise argparse.ArgumentTypeError("write it as in app/token:app=token.txt")
    return place, Path(file)


def _duration(text: str) -> int:
    try:
        return parsing.seconds(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"it must be {error}") from None


def _serial(text: str) -> int:
    if not (text.isascii() and text.isdecimal()):
        raise argparse.ArgumentTypeError("it must be a whole number")
    return int(text)


def _percentage(text: str) -> float:
    with suppress(ValueError):
        if 0 <= (share := float(text.removesuffix("%"))) <= 100:
            return share
    raise argparse.ArgumentTypeError(f"{text!r} is not a number from 0 to 100")


def _shares(text: str) -> list[float]:
    shares = [_percentage(part.strip()) for part in text.split(",")]
    if shares[1:] and (shares != sorted(set(shares)) or not shares[0] or len(shares) > 20):
        raise argparse.ArgumentTypeError(
            "write up to 20 rising steps, as in 1,10,50,100, or one share, as in 0.5"
        )
    return shares


def _device_ids(text: str) -> list[str]:
    if not all(names := [name.strip() for name in text.split(",")]):
        raise argparse.ArgumentTypeError("a device ID is empty")
    return names


def _add_apt_sources(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--apt-sources", type=Path, metavar="FILE", help="a sources.list to use in place of Debian's"
    )


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="abupdate",
        description="Builds Debian images for Raspberry Pi appliances, and updates them with fallback.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"abupdate {__version__}")
    parser.add_argument("--man", action=_Manual, nargs=0, help="print the man page")
    parser.add_argument("--completion", action=_Manual, choices=["bash"], help="print the shell's completion")
    parser.add_argument("--debug", action="store_true", help=_DEBUG)
    verbs = parser.add_subparsers(dest="verb", required=True, metavar="VERB")

    def verb(module: str, name: str, summary: str) -> argparse.ArgumentParser:
        sub = verbs.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        sub.set_defaults(handler=f"{module}:{name.replace('-', '_')}")
        sub.add_argument("--json", action="store_true", help="report in JSON")
        sub.add_argument("--debug", action="store_true", default=argparse.SUPPRESS, help=_DEBUG)
        return sub

    def device_verb(
        name: str, summary: str, *, reboot: bool = False, module: str = "device"
    ) -> argparse.ArgumentParser:
        sub = verb(module, name, summary)
        where = sub.add_mutually_exclusive_group()
        where.add_argument("--disk", type=Path, metavar="PATH", help="work on this disk image or card")
        if reboot:
            where.add_argument("--reboot", action="store_true", help="reboot afterwards, if that is needed")
        if name == "apply":
            where.add_argument(
                "--activate", action="store_true", help="start it afterwards, as 'activate' does"
            )
        return sub

    sub = device_verb("apply", "stage a release and arm its trial", reboot=True)
    sub.add_argument("source", metavar="SOURCE", nargs="?", help=f"{_SOURCE}; default: the device's channel")
    either = sub.add_mutually_exclusive_group()
    either.add_argument("--dry-run", action="store_true", help="only say what it would fetch and need")
    either.add_argument("--download-only", action="store_true", help="only fetch it, for a later apply")
    sub.add_argument("--retry", action="store_true", help="take a release that was rejected")
    sub.add_argument(
        "--json-lines", action="store_true", help="report the progress too, one JSON object a line"
    )
    sub.add_argument("--allow-downgrade", action="store_true", help="take an older release")

    verb("device", "activate", "start the staged release now: live if it can, and otherwise by a reboot")
    device_verb("check", "say what the channel offers, and what it costs")
    device_verb("status", "show what is installed, and why the last trial failed")
    sub = device_verb("report", "send the device's report now")
    sub.add_argument("--dry-run", action="store_true", help="only show it")
    device_verb("history", "list what last happened to the releases, and why")

    sub = device_verb(
        "support", "write an archive with the status, the settings and the journals", module="maintenance"
    )
    sub.add_argument("-o", "--output", type=Path, required=True, metavar="FILE", help="the .tar.gz to write")

    sub = device_verb("commit", "accept the release that is on trial")
    sub.add_argument("--force", action="store_true", help="even if it has not passed its health checks")

    device_verb("cancel", "stop the update that is under way, and drop a staged release")
    device_verb("reject", "reject the release that is staged or on trial", reboot=True)

    sub = verb("device", "hold", "keep the device from rebooting by itself for a while")
    how_long = "such as 90s or 2h, at most a day; 0 ends the hold; default: %(default)s"
    sub.add_argument("time", metavar="TIME", type=_duration, nargs="?", default="1h", help=how_long)

    sub = device_verb(
        "rollback", "reject a staged or trial release, or go back from a committed one", reboot=True
    )
    sub.add_argument("version", metavar="VERSION", nargs="?", help="the committed release to go to")
    either = sub.add_mutually_exclusive_group()
    either.add_argument(
        "--with-data", action="store_true", help="restore the declared folders as it left them"
    )
    either.add_argument("--keep-data", action="store_true", help="go on with today's data")

    sub = device_verb("run", "run a command in a copy of the release, and stage the result", reboot=True)
    sub.add_argument("command", metavar="COMMAND", nargs="+", help="after --")

    sub = device_verb(
        "verify", "check a release and its boot files, or repair them", reboot=True, module="maintenance"
    )
    either = sub.add_mutually_exclusive_group()
    either.add_argument("version", metavar="VERSION", nargs="?", help="default: the running release")
    either.add_argument("--repair", metavar="SOURCE", help="repair the running release from its bundle")

    sub = device_verb("etc", "list the local changes to /etc", module="maintenance")
    sub.add_argument("--drop", nargs="+", metavar="PATH", help="have these follow the release again")

    sub = device_verb("data", "list the data that is set aside, or kept for a rollback", module="maintenance")
    either = sub.add_mutually_exclusive_group()
    either.add_argument("--path", metavar="NAME", help="print the folder in which to read it")
    either.add_argument("--delete", nargs="+", metavar="NAME", help="delete it")

    sub = verb("backup", "backup", "back the data up now")
    sub.add_argument("--list", action="store_true", help="only list the backups")

    sub = verb("backup", "restore", "have the next boot put a backup in the data's place, and set that aside")
    either = sub.add_mutually_exclusive_group()
    either.add_argument("backup", metavar="ID", nargs="?", default="", help="default: the latest")
    either.add_argument("--cancel", action="store_true", help="do without the backups of an earlier card")
    sub.add_argument("--reboot", action="store_true", help="reboot afterwards, if that is needed")

    summary = "clear the data, the changes to /etc and the owner's set-up at the next boot"
    sub = device_verb("factory-reset", summary, reboot=True, module="maintenance")
    either = sub.add_mutually_exclusive_group()
    for option, action, text in (
        ("--keep-setup", "store_true", "keep all SSH keys and network settings"),
        ("--forget-setup", "store_false", "remove them also where the card cannot tell the factory's apart"),
    ):
        either.add_argument(option, dest="keep_setup", action=action, default=None, help=text)
    either = sub.add_mutually_exclusive_group()
    either.add_argument("--yes", action="store_true", help="do not ask first")
    either.add_argument("--cancel", action="store_true", help="take the request back")

    sub = verb("release", "keygen", "make a signing key: KEY and KEY.pub")
    sub.add_argument("key", metavar="KEY", type=Path)

    sub = verb("release", "sign", "add a signature to a bundle")
    sub.add_argument("file", metavar="FILE", type=Path)
    sub.add_argument("--key", required=True, help=_KEY)

    trust = "a public key to trust; may be repeated"
    sub = verb("release", "info", "show what a bundle holds")
    sub.add_argument("source", metavar="SOURCE", help=_SOURCE)
    sub.add_argument("--trust", type=Path, action="append", metavar="KEY.pub", help=trust)

    sub = verb("release", "diff", "show the packages and files that differ between two releases")
    sub.add_argument("old", metavar="OLD.abu", help=_SOURCE)
    sub.add_argument("new", metavar="NEW.abu", help=_SOURCE)

    sub = verb("release", "extract", "write a bundle's tree into a new folder")
    sub.add_argument("source", metavar="SOURCE", help=_SOURCE)
    sub.add_argument("folder", metavar="DIR", type=Path)
    sub.add_argument("--trust", type=Path, action="append", required=True, metavar="KEY.pub", help=trust)
    sub.add_argument(
        "--base", type=Path, metavar="OLD_DIR", help="the old tree: a delta needs it, and it saves fetching"
    )

    sub = verb("build", "bundle", "make a signed bundle of a directory tree")
    sub.add_argument("tree", metavar="TREE", type=Path)
    sub.add_argument("-o", "--output", type=Path, required=True, metavar="FILE", help="the file to write")
    sub.add_argument("--key", action="append", required=True, help=f"{_KEY}; may be repeated")
    sub.add_argument("--version", required=True, metavar="V", help="the version of the release")
    sub.add_argument("--compatible", required=True, metavar="NAME", help="the kind of device that it is for")

    sub = verb("build", "delta", "make a signed delta from one full bundle to another")
    sub.add_argument("old", metavar="OLD.abu", type=Path, help="the release that devices run")
    sub.add_argument("new", metavar="NEW.abu", type=Path, help="the release to bring them to")
    sub.add_argument("-o", "--output", type=Path, required=True, metavar="FILE", help="the file to write")
    sub.add_argument("--key", action="append", required=True, help=f"{_KEY}; may be repeated")
    codec = "1 keeps to what every abupdate decodes; default: what the old release's does"
    sub.add_argument("--codec", type=int, choices=(1, 2), help=codec)

    sub = verb("publish", "publish", "put a release into a channel, or change how it is offered there")
    what = "a full bundle, or the version of a published one; with neither, the index is signed anew"
    sub.add_argument("release", metavar="BUNDLE|VERSION", nargs="?", help=what)
    where = "the folder that a web server offers: a path, or an s3://, ssh:// or rclone:// URL"
    sub.add_argument("--to", required=True, metavar="DIR|URL", help=where)
    sub.add_argument("--channel", required=True, metavar="NAME", help="such as stable")
    sub.add_argument("--key", action="append", help=f"{_KEY}; may be repeated; default: the development key")
    earlier = "a key that signed the index before; may be repeated"
    sub.add_argument("--trust", type=Path, action="append", default=[], metavar="KEY.pub", help=earlier)
    either = sub.add_mutually_exclusive_group()
    either.add_argument("--from", dest="origin", metavar="NAME", help="promote it from this channel")
    either.add_argument("--withdraw", action="store_true", help="offer it no more")
    either.add_argument("--recall", action="store_true", help="withdraw it, and have its devices go back")
    either = sub.add_mutually_exclusive_group()
    for option, value, data in (
        ("--keep-data", False, "today's data"),
        ("--with-data", True, "the old data"),
    ):
        either.add_argument(
            option, dest="with_data", action="store_const", const=value, help=f"in a recall, they take {data}"
        )
    abandon = "drop this release from the index, since no device runs it; may be repeated"
    sub.add_argument("--abandon", action="append", default=[], metavar="VERSION", help=abandon)
    sub.add_argument("--reinstate", action="store_true", help="offer it again, though it was withdrawn")
    shares = "offer it to this share of devices, or sign a plan with steps such as 1,10,50,100"
    sub.add_argument("--rollout", type=_shares, metavar="PERCENT", help=shares)
    first = "offer it to these devices before any share; may be repeated"
    sub.add_argument("--first", type=_device_ids, action="extend", default=[], metavar="ID,...", help=first)
    sub.add_argument(
        "--hold", type=_duration, metavar="TIME", help="how long each step holds; default: 2 days"
    )
    tolerated = "how many of a step's devices may fail; default: 3"
    sub.add_argument("--tolerate", dest="tolerance", type=_percentage, metavar="PERCENT", help=tolerated)
    job = "the public key of the job that steers the plan; default: rollout.key.pub"
    sub.add_argument("--job-key", type=Path, metavar="KEY.pub", help=job)
    sub.add_argument("--required", action=argparse.BooleanOptionalAction, help="no device may skip it")
    urgent = "no hook, hold, download limit or Automatic= holds it back"
    sub.add_argument("--urgent", action=argparse.BooleanOptionalAction, help=urgent)
    flashed = "cards have it, so it stays and gets deltas; default: if its build made an image"
    sub.add_argument("--flashed", action=argparse.BooleanOptionalAction, help=flashed)
    notes = "a text file that tells owners what is new; an empty one removes the notes"
    sub.add_argument("--notes", type=Path, metavar="FILE", help=notes)
    sub.add_argument("--dry-run", action="store_true", help="only say what would change for which devices")
    sub.add_argument("--list", action="store_true", help="only show the channel")
    sub.add_argument(
        "--prune", action="store_true", help="delete the bundles, deltas and notes that no index names"
    )
    sub.add_argument("--yes", action="store_true", help="do not ask before deleting")
    at_least = "give the index at least this serial, for devices that have seen a higher one"
    sub.add_argument("--serial", type=_serial, metavar="N", help=at_least)
    sub.add_argument(
        "--deltas",
        type=parsing.count,
        default=3,
        metavar="N",
        help="from the last N releases; default: %(default)s",
    )

    fleet_options.add_to(
        verb("fleet", "fleet", "show what the devices have reported, and which need attention")
    )

    fleet_options.add_to_request(
        verb("request", "request", "ask devices for their logs, or send them a secret, or open a shell")
    )

    sub = verb("rollout", "rollout", "widen or halt a rollout, as the devices' reports call for")
    sub.add_argument("--to", required=True, metavar="DIR|URL", help="the channels' folder, as for publish")
    sub.add_argument("--channel", required=True, metavar="NAME", help="such as stable")
    job = "the job's private key: its file, or env:NAME; default: %(default)s"
    sub.add_argument("--job-key", default="rollout.key", metavar="KEY", help=job)
    fleet_options.add_inputs(sub, required=False)
    either = sub.add_mutually_exclusive_group()
    for order, effect in (
        ("pause", "widen no further; failures still halt it"),
        ("resume", "end a pause"),
        ("finish", "go to the last step now, and stop steering"),
        ("halt", "withdraw the release now"),
    ):
        either.add_argument(f"--{order}", dest="order", action="store_const", const=order, help=effect)
    sub.add_argument("--dry-run", action="store_true", help="only say what it would do, and why")

    sub = verb("build", "init", "start an appliance's project")
    sub.add_argument("folder", metavar="DIR", type=Path, help="its name becomes the kind of device")
    default = "default: the folder's Compose file, or else a static page"
    sub.add_argument("--template", choices=("python", "container", "compose", "kiosk"), help=default)

    sub = verb("build", "build", "build the project in this folder: a disk image and a signed bundle")
    either = sub.add_mutually_exclusive_group()
    either.add_argument(
        "--version", default="", metavar="V", help="default: ImageVersion=, or after the last"
    )
    from_git = "take the version from this tag; without one, make up a version that is later than all tags"
    either.add_argument("--from-git", nargs="?", const="", metavar="TAG", help=from_git)
    sub.add_argument("--compatible", default="", metavar="NAME", help="the kind of device; default: ImageId=")
    sub.add_argument(
        "--strategy", choices=SYSTEM_PARTITIONS, default="", help="default: as before, or snapshot"
    )
    sub.add_argument(
        "--profile", action="append", default=[], metavar="NAME", help="an addition, such as multipath"
    )
    drop = "stop building with a profile that the project remembers; may be repeated"
    sub.add_argument("--drop-profile", action="append", default=[], metavar="NAME", help=drop)
    drop = "let the release take updates from another address than the last, or from none"
    sub.add_argument("--drop-channel", nargs="?", const="", metavar="HASH", help=drop)
    either = sub.add_mutually_exclusive_group()
    either.add_argument("--key", help=f"{_KEY}; default: a development key")
    either.add_argument(
        "--unsigned", action="store_true", help="for devices, but leave the signing to 'sign'"
    )
    further = "a further key that may sign the next releases; may be repeated"
    sub.add_argument("--trust", type=Path, action="append", default=[], metavar="KEY.pub", help=further)
    retire = "have devices stop trusting this key for good: its .pub file or its fingerprint; may be repeated"
    sub.add_argument("--retire", action="append", default=[], metavar="KEY.pub", help=retire)
    sub.add_argument(
        "-o", "--output", type=Path, default=Path("mkosi.output"), metavar="DIR", help="default: %(default)s"
    )
    sub.add_argument(
        "--extra-tree",
        type=Path,
        action="append",
        default=[],
        metavar="DIR",
        help="files to add to the release",
    )
    sub.add_argument(
        "--size",
        type=_partition_size,
        action="append",
        default=[],
        metavar="PARTITION=SIZE",
        help="as in esp=1G",
    )
    sub.add_argument("--no-image", action="store_true", help="make only the bundle")
    versions = sub.add_mutually_exclusive_group()
    versions.add_argument("--refresh", action="store_true", help="take today's versions of all packages")
    versions.add_argument("--locked", action="store_true", help="fail rather than change abupdate.lock")
    sub.add_argument("--vendor", type=Path, metavar="DIR", help="take all inputs from here; implies --locked")
    _add_apt_sources(sub)

    sub = verb("build", "baseline", "put the image that the project's tests start from into shipped/")
    sub.add_argument("--image", default="", metavar="URL", help="an image that has been shipped")
    sub.add_argument("--channel", default="", metavar="URL", help="or else, this channel's last release")
    _add_apt_sources(sub)

    sub = verb("factory", "provision", "give a flashed card its identity, its network and its secrets")
    sub.add_argument(
        "--disk", type=Path, required=True, metavar="PATH", help="the card, or a copy of the image"
    )
    sub.add_argument("--id", metavar="ID", help="its device ID; default: its machine ID")
    sub.add_argument("--hostname", metavar="NAME", help="its host name")
    sub.add_argument("--setup", type=Path, metavar="FILE", help="further settings, written as in setup.txt")
    login = "a file that holds the login with which it stores its reports"
    sub.add_argument("--report-login", type=Path, metavar="FILE", help=login)
    secret = "put this file on its state partition; may be repeated"
    sub.add_argument(
        "--file", type=_secret, action="append", default=[], metavar="PATH[:OWNER]=FILE", help=secret
    )
    sub.add_argument(
        "--csv", type=Path, metavar="FILE", help="take all this from the next free row of a sheet"
    )
    sub.add_argument("--row", metavar="ID", help="take the row with this device ID instead")
    replace = "make it this device's new card, which restores the last backup"
    sub.add_argument("--replace", metavar="ID", help=replace)
    keys = "where the passwords of the backups are kept; default: backup-keys, beside any sheet"
    sub.add_argument("--backup-keys", type=Path, metavar="DIR", help=keys)

    sub = verb("build", "vendor", "save all inputs of the project's build, for one without a network")
    sub.add_argument("folder", metavar="DIR", type=Path)
    sub.add_argument("--compatible", default="", metavar="NAME", help="as for build")
    sub.add_argument("--profile", action="append", default=[], metavar="NAME", help="as for build")
    _add_apt_sources(sub)

    sub = verb(
        "compliance",
        "outdated",
        "list the locked packages that have a newer version; exits with 3 if any has",
    )
    sub.add_argument("--security", action="store_true", help="only those with a security update")
    sub.add_argument("--compatible", default="", metavar="NAME", help="only for this kind of device")
    _add_apt_sources(sub)

    sub = verb("compliance", "sources", "gather a release's licence texts and source packages")
    sub.add_argument("source", metavar="BUNDLE", help=_SOURCE)
    sub.add_argument("folder", metavar="DIR", type=Path)
    sub.add_argument("--licences-only", action="store_true", help="fetch no sources")
    _add_apt_sources(sub)

    summary = "boot a copy of an image in QEMU, with a root shell on this terminal"
    sub = verbs.add_parser("vm", help=summary, description=summary, allow_abbrev=False)
    sub.set_defaults(handler="vm:vm")
    sub.add_argument("--debug", action="store_true", default=argparse.SUPPRESS, help=_DEBUG)
    sub.add_argument(
        "image", metavar="IMAGE", type=Path, nargs="?", help="a .img or .img.zst; default: the newest built"
    )
    boards = ["virt", "nvme", "edk2", "raspi3b", "raspi4b", "multipath"]
    sub.add_argument("--board", choices=boards, default="virt", help="default: %(default)s")
    sub.add_argument(
        "--offer", type=Path, action="append", default=[], metavar="FILE", help="serve this file to the guest"
    )
    sub.add_argument(
        "--channel", type=Path, metavar="DIR/NAME", help="have the guest follow this published channel"
    )
    sub.add_argument("--reports", type=Path, metavar="DIR", help="have the guest report to this folder")
    forward = "forward this port of the loopback to the guest; may be repeated"
    sub.add_argument(
        "--forward", type=_ports, action="append", default=[], metavar="[HOST:]GUEST", help=forward
    )
    sub.add_argument("--memory", metavar="SIZE", help="default: 512M")
    sub.add_argument("--cpus", type=parsing.count, default=1, metavar="N", help="default: %(default)s")
    sub.add_argument("--display", action="store_true", help="give it a screen, shown over VNC")
    sub.add_argument("--network", action="store_true", help="let the guest reach all that this machine does")
    sub.add_argument("--keep", action="store_true", help="keep its disk in the project, and go on from there")
    sub.add_argument(
        "--fresh", action="store_true", help="boot the image anew; with --keep, discard the kept disk"
    )

    sub = verb("push", "push", "lay the project's changed files over a running release, until its next boot")
    sub.add_argument("host", metavar="HOST", nargs="?", default="vm", help="as ssh takes it; default: the VM")
    for action in ("restart", "reload"):
        text = f"{action} this unit afterwards; may be repeated"
        sub.add_argument(f"--{action}", action="append", default=[], metavar="UNIT", help=text)
    sub.add_argument("--release", action="store_true", help="install the newest build instead, and reboot")
    sub.add_argument("--key", help=f"to sign the delta with, {_KEY}")
    sub.add_argument("--ssh-config", type=Path, metavar="FILE", help="ssh's settings, in place of your own")

    # What the device's initrd and systemd units call.
    sub = verbs.add_parser("boot")
    sub.set_defaults(handler="boot:boot")
    steps = "supervise run-checks explain-reset set-up check-release settle-data settle-etc populate scrub"
    steps += " forget-owner timer usb run-hooks api receive-push report report-reboot live check-boot-files"
    steps += " backup restore requests after-requests"
    sub.add_argument("step", choices=steps.split())
    sub.add_argument("--json", action="store_true")
    sub.add_argument("--partition", type=Path)
    sub.add_argument("runtime", type=Path, nargs="?", default=Path(initrd.RUNTIME))
    return parser
