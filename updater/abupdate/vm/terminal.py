"""A machine's serial console, for a person."""

import os
import select
import termios
import tty
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from abupdate.vm.machine import Machine

QUIT_KEY = "Ctrl-]"
_QUIT = b"\x1d"
# agetty and login take these credentials, so the person needs no password.
AUTOLOGIN = {"agetty.autologin": "root", "login.noauth": "yes"}


@contextmanager
def _raw(fd: int) -> Iterator[None]:
    if not os.isatty(fd):
        yield
        return
    saved = termios.tcgetattr(fd)
    tty.setraw(fd)
    try:
        yield
    finally:
        termios.tcsetattr(fd, termios.TCSADRAIN, saved)


def attend(machine: Machine, keyboard: int, screen: int, tick: Callable[[bool], None]) -> None:
    """Passes keys and text, through reboots, until the guest powers off or the person quits.

    `tick` is called all the while, and hears whether the person has typed anything.
    """
    link = machine.link
    sources, typed = [keyboard], False
    with _raw(keyboard), open(screen, "wb", closefd=False) as output:
        while "SHUTDOWN" not in machine.events:
            link.step(0.02)
            output.write(link.console.encode("latin-1"))
            output.flush()
            link.console = ""
            if select.select(sources, [], [], 0)[0]:
                if _QUIT in (keys := os.read(keyboard, 1024)):
                    return
                link.powered().send("console", keys) if keys else sources.clear()
                typed = typed or (bool(keys) and not keys.startswith(b"\x1b"))  # a terminal answers queries
            tick(typed)
