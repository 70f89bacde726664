"""Killing a command between two of its steps."""

import itertools
import os
import signal
import sys

# Words of the commands that change nothing.
READS = {"mtype", "mdir", "mshowfat", "-n", "stats", "list", "blockdev", "unshare"}


def die_at(step):
    """Has this process die just before its step-th change from now."""
    steps = itertools.count()

    def watch(event, arguments):
        program = event == "subprocess.Popen" and not READS & set(map(str, arguments[1]))
        changes = program or event in ("os.rename", "os.link", "os.symlink", "mmap.__new__")
        if changes and next(steps) == step:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(watch)


def killed_at(step, action):
    """Runs `action` in a child that dies just before its step-th change. Returns whether it got that far."""
    child = os.fork()
    if not child:
        code = 1
        try:
            die_at(step)
            action()
            code = 0
        finally:
            os._exit(code)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert code in (0, -signal.SIGKILL)
    return bool(code)
