"""The last lines that a boot logged, as evidence of why it failed."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from abupdate import log
from abupdate.errors import Error
from abupdate.process import run

FOLDER = "var/log/journal"
_LINES = 15
_CRASHES = 3
_TIMEOUT = 20
_PROGRAM = re.compile(r"\[ *[\d.]+\] ([^\[:]+)")


def boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip().replace("-", "")


def tail(lines: Iterable[str]) -> list[str]:
    return [line[:300] for line in lines][-_LINES:]


def last_of_each(lines: Sequence[str], count: int) -> list[str]:
    """The programs share that many lines, since each gives its reason at its end."""
    later, ranked = Counter[str](), []
    for number, line in reversed(list(enumerate(lines))):
        program = match[1] if (match := _PROGRAM.match(line)) else ""
        ranked.append((later[program], number))
        later[program] += 1
    return [lines[number] for number in sorted(number for _, number in sorted(ranked)[:count])]


def _read(*selection: str) -> list[str]:
    command = ["journalctl", "--quiet", "--no-hostname", "--output=short-monotonic", f"--lines={_LINES}"]
    with log.ignoring("reading the journal", Error):
        return tail(run(*command, *selection, timeout=_TIMEOUT).stdout.decode(errors="replace").splitlines())
    return []


def of_this_boot(units: list[str], crashed: Sequence[str] = ()) -> list[str]:
    """What these units logged; without units, the warnings.

    The last words of those that `crashed` come first. systemd's lines about restarts would crowd them out.
    """
    with log.ignoring("syncing the journal", Error):
        run("journalctl", "--sync", timeout=_TIMEOUT)
    last = _read("--boot", *([f"--unit={unit}" for unit in (*units, *crashed)] or ["--priority=warning"]))
    own = [line for unit in crashed[:_CRASHES] for line in _read("--boot", f"_SYSTEMD_UNIT={unit}")]
    return [*(line for line in own if line not in last), *last]


def of_boot(root: Path, boot: str) -> list[str]:
    return _read(f"--directory={root / FOLDER}", f"_BOOT_ID={boot}")


def save() -> None:
    """Puts what has been logged on the card. Left alone, journald takes minutes to."""
    with log.ignoring("saving the journal", OSError):
        for path in Path("/", FOLDER).glob("*/system.journal"):
            with path.open("rb") as file:
                os.fsync(file.fileno())
