"""Folders of executables, as health checks and hooks lie in."""

import os
import signal
import subprocess
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from abupdate import log
from abupdate.errors import Code, Error, explain


class CannotRun(Error):
    code = Code.PROGRAM_FAILED


def folders(root: Path, name: str) -> tuple[Path, Path]:
    return root / "usr/lib/abupdate" / name, root / "etc/abupdate" / name


def find(places: Iterable[Path]) -> list[Path]:
    """In order of name. A file in a later folder replaces the one of the same name in an earlier folder."""
    found = {path.name: path for folder in places if folder.is_dir() for path in folder.iterdir()}
    # A link to /dev/null masks one.
    return [path for name, path in sorted(found.items()) if not (path.is_char_device() or is_left_over(name))]


def is_left_over(name: str) -> bool:
    """By an editor."""
    return name.startswith(".") or name.endswith("~")


def execute(what: str, path: Path, *arguments: str, timeout: int | None = None) -> int:
    """Returns its exit status. What it prints goes to standard error."""
    # One that has lost its execute bit must not count as passed.
    if not path.is_file() or not os.access(path, os.X_OK):
        raise CannotRun(f"the {what} {path} is not executable", hint="Run chmod +x on it.")
    log.program([path, *arguments])
    try:
        child = subprocess.Popen(
            [path, *arguments], stdin=subprocess.DEVNULL, stdout=sys.__stderr__, process_group=0
        )
    except OSError as error:
        raise CannotRun(f"cannot run the {what} {explain(error)}", hint="Check its #! line.") from None
    try:
        return child.wait(timeout)
    except subprocess.TimeoutExpired:
        raise Error(f"the {what} {path.name} did not finish within {timeout} s", code=Code.TIMEOUT) from None
    finally:
        if child.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
            child.wait()
