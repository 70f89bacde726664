"""What `--debug` shows, and what a device writes to its journal.

Python's logging module is not used, since loading it would slow every command down.
"""

import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from abupdate.errors import Error, explain, printable

NOTICE, DEBUG = 5, 7  # syslog's priorities

debugging = False
_journal: Path | None = None
_hidden: list[str] = []


def use_journal(root: Path) -> None:
    """For the device at `root`. A workstation's journal hears nothing of a card's releases."""
    global _journal
    _journal = root / "run/systemd/journal/socket"


def hide(secrets: Iterable[str]) -> None:
    """For those that another program may repeat in what it prints."""
    _hidden.extend(secret for secret in secrets if len(secret) >= 4)


def without_secrets(text: str) -> str:
    """A URL's login and query may be secret, and so may a key that was pasted in place of its name."""
    text = re.sub(r"(?s)-----BEGIN [A-Z ]*PRIVATE KEY.*?(-----END [A-Z ]*-----|$)", "(a private key)", text)
    for secret in _hidden:
        text = text.replace(secret, "(secret)")
    text = re.sub(r"(?<=://)\S*@", "", text)
    return re.sub(r"(://[^\s?]*)\?\S*", r"\1", text)


def debug(text: str) -> None:
    if debugging:
        with suppress(OSError):
            for line in without_secrets(text).splitlines():
                print(f"debug: {printable(line)}", file=sys.stderr, flush=True)


def program(command: Sequence[str | os.PathLike[str]]) -> None:
    if debugging:
        import shlex

        debug(f"running {shlex.join(map(str, command))}")


def program_output(status: int, *streams: bytes | None) -> None:
    if debugging:
        for data in filter(None, streams):
            text = f"({len(data)} bytes)" if b"\0" in data else data.decode(errors="replace")
            for line in without_secrets(text).splitlines():
                debug(f"  {line}")
        debug(f"  exit status {status}")


def to_journal(message: str, priority: int, **fields: str) -> None:
    """Each field can be searched for, as in `journalctl ABUPDATE_VERSION=2`."""
    if not _journal:
        return
    import socket

    values = {"MESSAGE": message, "PRIORITY": str(priority), "SYSLOG_IDENTIFIER": "abupdate"}
    values |= {f"ABUPDATE_{name.upper()}": value for name, value in fields.items()}
    record = "".join(f"{name}={printable(value)}\n" for name, value in values.items())
    try:
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
            sender.settimeout(1)  # a journal that hangs must not hold up a commit
            sender.sendto(record.encode(), str(_journal))
    except OSError as error:
        debug(f"the journal cannot be reached: {error}")


def ignored(what: str, error: BaseException) -> None:
    """Notes a failure that the command can do without. `what` says what was being done."""
    cause = explain(error) if isinstance(error, Error | OSError) else repr(error)
    debug(text := without_secrets(f"ignored a failure in {what}: {cause}"))
    to_journal(text, DEBUG)


@contextmanager
def ignoring(what: str, *kinds: type[BaseException]) -> Iterator[None]:
    """Like contextlib.suppress, but leaves a trace. Without `kinds`, it takes Error and OSError."""
    kinds = kinds or (Error, OSError)
    try:
        yield
    except kinds as error:
        ignored(what, error)


def causes(error: BaseException) -> None:
    """Shows the chain of failures that led to this one, and where each arose."""
    if not debugging:
        return
    import traceback

    link: BaseException | None = error
    label = "failure"
    while link:
        # Any other exception may quote the bytes that it was given, and those may be a key or a token.
        text = f": {link}" if isinstance(link, Error | OSError) else ""
        debug(f"{label}: {type(link).__name__}{text}")
        for frame in traceback.extract_tb(link.__traceback__):
            debug(f"  at {frame.filename}:{frame.lineno}, in {frame.name}")
        link, label = link.__cause__ or link.__context__, "caused by"
