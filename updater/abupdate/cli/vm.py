"""The verb that boots an image, on a workstation."""

import sys
from argparse import Namespace
from pathlib import Path

from abupdate import progress
from abupdate.build.mkosi.builder import project_in
from abupdate.errors import Code, Error
from abupdate.remote.release import newest
from abupdate.vm import Board, session


def vm(args: Namespace) -> None:
    for file in args.offer:
        if not file.is_file():
            raise Error(f"there is no file {file} to offer", hint="Check the path.", code=Code.NOT_FOUND)
    if args.channel and not args.channel.parent.is_dir():
        hint = "Give the folder that you publish to, and then the channel's name."
        raise Error(f"there is no folder {args.channel.parent}", hint=hint, code=Code.NOT_FOUND)
    options = session.Options(
        image=args.image or newest(Path(), "*.img"),
        project=project_in(Path.cwd()),
        board=Board(args.board),
        offers=args.offer,
        channel=args.channel,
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
