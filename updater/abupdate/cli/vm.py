"""The verb that boots an image, on a workstation."""

import os
import sys
from argparse import Namespace
from pathlib import Path

from abupdate import progress
from abupdate.build.mkosi.builder import project_in
from abupdate.errors import Code, Error
from abupdate.fleet import place
from abupdate.remote.release import newest
from abupdate.vm import Board, session


def _check_reports(folder: Path, channel: Path | None) -> None:
    if not (folder.is_dir() or (folder.parent.is_dir() and not os.path.lexists(folder))):
        hint = "Name a folder on this machine, or a new one inside one that exists."
        raise Error(f"{folder} cannot be the folder for reports", hint=hint, code=Code.INVALID_ARGUMENT)
    place.check_is_outside(str(folder.absolute()), str(channel.absolute().parent) if channel else None)


def vm(args: Namespace) -> None:
    for file in args.offer:
        if not file.is_file():
            raise Error(f"there is no file {file} to offer", hint="Check the path.", code=Code.NOT_FOUND)
    if args.channel and not args.channel.parent.is_dir():
        hint = "Give the folder that you publish to, and then the channel's name."
        raise Error(f"there is no folder {args.channel.parent}", hint=hint, code=Code.NOT_FOUND)
    if args.reports:
        _check_reports(args.reports, args.channel)
    options = session.Options(
        image=args.image or newest(Path(), "*.img"),
        project=project_in(Path.cwd()),
        board=Board(args.board),
        offers=args.offer,
        channel=args.channel,
        reports=args.reports,
        forwards=dict(args.forward),
        memory=args.memory,
        cpus=args.cpus,
        display=args.display,
        network=args.network,
        keep=args.keep,
        fresh=args.fresh,
    )
    session.attend(options, sys.stdin.fileno(), sys.stdout.fileno())
    progress.say("")
