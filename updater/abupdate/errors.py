"""The failures that a user sees."""

import errno
import os
from collections.abc import Mapping


class Error(Exception):
    """A failure with a known cause. The message says what is wrong, the hint what to do."""

    def __init__(self, message: str, *, hint: str = "", details: Mapping[str, object] | None = None) -> None:
        super().__init__(message)
        self.hint = hint
        self.details = details or {}  # further fields for JSON


_HINTS = {
    errno.ENOSPC: "Free some space and run the command again.",
    errno.EDQUOT: "Free some space and run the command again.",
    errno.EACCES: "Check its permissions, or run the command as root.",
    errno.EPERM: "Run the command as root.",
    errno.ENOENT: "Check the path.",
    errno.EROFS: "If it should be writable, see the kernel's log: the disk may be failing.",
    errno.EIO: "See the kernel's log: the disk may be failing.",
}


def explain(error: Error | OSError) -> Error:
    if isinstance(error, Error):
        return error
    name = error.filename2 or error.filename
    where = f"{os.fsdecode(name)}: " if isinstance(name, str | bytes | os.PathLike) else ""
    return Error(f"{where}{error.strerror or error}", hint=_HINTS.get(error.errno or 0, ""))


def printable(text: str) -> str:
    """Text from a bundle, a server or a log, made safe for a terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
