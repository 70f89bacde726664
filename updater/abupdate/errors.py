"""The failures that a user sees."""

import errno
import os
from collections.abc import Mapping
from enum import StrEnum
from typing import Any


class Code(StrEnum):
    """The kind of failure, for programs. docs/troubleshooting.md explains each. A value never changes."""

    FAILED = "failed"
    INTERRUPTED = "interrupted"
    INVALID_ARGUMENT = "invalid-argument"
    NOT_FOUND = "not-found"
    ALREADY_EXISTS = "already-exists"
    PERMISSION_DENIED = "permission-denied"
    BUSY = "busy"
    NO_SPACE = "no-space"
    NO_MEMORY = "no-memory"
    IO_ERROR = "io-error"
    MISSING_DEPENDENCY = "missing-dependency"
    PROGRAM_FAILED = "program-failed"
    TIMEOUT = "timeout"
    UNSUPPORTED_FORMAT = "unsupported-format"

    BAD_KEY = "bad-key"
    SIGNER_FAILED = "signer-failed"
    UNTRUSTED = "untrusted"
    BAD_BUNDLE = "bad-bundle"
    BAD_RELEASE = "bad-release"
    NEEDS_FULL_BUNDLE = "needs-full-bundle"
    INCOMPATIBLE = "incompatible"

    NOT_A_DEVICE = "not-a-device"
    BAD_SETTING = "bad-setting"
    NOT_ALLOWED = "not-allowed"
    NOT_CONFIRMED = "not-confirmed"
    DOWNGRADE = "downgrade"
    REJECTED = "rejected"
    VETOED = "vetoed"
    TRIAL_RUNNING = "trial-running"
    REBOOT_FIRST = "reboot-first"
    UNHEALTHY = "unhealthy"
    NOT_UPDATABLE = "not-updatable"
    DAMAGED_RELEASE = "damaged-release"
    DAMAGED_DISK = "damaged-disk"
    DATA_UNAVAILABLE = "data-unavailable"
    STATE_UNAVAILABLE = "state-unavailable"

    NO_SERVER = "no-server"
    UNREACHABLE = "unreachable"
    REFUSED = "refused"
    TLS_FAILED = "tls-failed"
    BAD_ANSWER = "bad-answer"
    DOWNLOAD_LIMIT = "download-limit"
    BAD_INDEX = "bad-index"
    STALE_INDEX = "stale-index"
    HALTED = "halted"
    STALLED = "stalled"

    BAD_PROJECT = "bad-project"
    LOCK_MISMATCH = "lock-mismatch"
    BUILD_FAILED = "build-failed"
    VM_FAILED = "vm-failed"
    NEEDS_QEMU = "needs-qemu"


class Error(Exception):
    """A failure with a known cause. The message says what is wrong, the hint what to do."""

    code = Code.FAILED

    def __init__(
        self,
        message: str,
        *,
        hint: str = "",
        details: Mapping[str, Any] | None = None,
        code: Code | None = None,
    ) -> None:
        super().__init__(message)
        self.hint = hint
        self.details = details or {}  # further fields for JSON
        self.code = code or self.code

    def as_json(self) -> dict[str, Any]:
        return {"result": "error", "code": self.code, "error": str(self), "hint": self.hint, **self.details}


def interrupted() -> Error:
    return Error("interrupted", hint="Run the command again to finish the job.", code=Code.INTERRUPTED)


class Outage(Error):
    """A server cannot be reached now, and may be later."""

    code = Code.UNREACHABLE
    retry_after = 0  # the seconds that the server asks for


_SYSTEM_ERRORS = {
    errno.ENOSPC: (Code.NO_SPACE, "Free some space and run the command again."),
    errno.EDQUOT: (Code.NO_SPACE, "Free some space and run the command again."),
    errno.ENOMEM: (Code.NO_MEMORY, "Free some memory and run the command again."),
    errno.EACCES: (Code.PERMISSION_DENIED, "Check its permissions, or run the command as root."),
    errno.EPERM: (Code.PERMISSION_DENIED, "Run the command as root."),
    errno.ENOENT: (Code.NOT_FOUND, "Check the path."),
    errno.EEXIST: (Code.ALREADY_EXISTS, ""),
    errno.EBUSY: (Code.BUSY, ""),
    errno.EROFS: (Code.IO_ERROR, "If it should be writable, see the kernel's log: the disk may be failing."),
    errno.EIO: (Code.IO_ERROR, "See the kernel's log: the disk may be failing."),
}


def explain(error: Error | OSError) -> Error:
    if isinstance(error, Error):
        return error
    name = error.filename2 or error.filename
    where = f"{os.fsdecode(name)}: " if isinstance(name, str | bytes | os.PathLike) else ""
    code, hint = _SYSTEM_ERRORS.get(error.errno or 0, (Code.IO_ERROR, ""))
    return Error(f"{where}{error.strerror or error}", hint=hint, code=code)


def printable(text: str) -> str:
    """Text from a bundle, a server or a log, made safe for a terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
