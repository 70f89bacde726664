"""The verb that boots an image, on a workstation."""

import sys
import tempfile
from argparse import Namespace
from pathlib import Path

from abupdate import progress
from abupdate.errors import Code, Error
from abupdate.host import cache
from abupdate.vm import Board, Machine, prepare_disk, terminal


def vm(args: Namespace) -> None:
    for file in args.offer:
        if not file.is_file():
            raise Error(f"there is no file {file} to offer", hint="Check the path.", code=Code.NOT_FOUND)
    with tempfile.TemporaryDirectory(dir=cache.folder("vm")) as work:
        card = prepare_disk(args.image, Path(work, "card.img"), credentials=terminal.AUTOLOGIN)
        log = cache.folder("logs") / "vm.log"
        log.unlink(missing_ok=True)
        with Machine(card, Path(work), Board(args.board), console=log) as machine:
            for file in args.offer:
                progress.say(f"The guest finds {file} at {machine.offer(file)}")
            progress.say(
                f"Booting a copy of {args.image}. To leave, run poweroff or press {terminal.QUIT_KEY}."
            )
            machine.power_on()
            terminal.attend(machine, sys.stdin.fileno(), sys.stdout.fileno())
    progress.say("")
