"""The locks of a running device. Each is a file that says who holds it, so that a wait can say what for."""

import fcntl
import json
import os
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from abupdate import locking, progress
from abupdate.device.record.this_boot import ThisBoot
from abupdate.errors import Code, Error

PATIENCE = 240  # seconds, within what systemd gives the supervisor
_SIZE = 512  # the record is replaced by one write


class Holder(NamedTuple):
    operation: str
    started_by: str
    since: float  # on the monotonic clock
    pid: int
    phase: str = "preparing"
    done: int = 0
    total: int = 0

    def __str__(self) -> str:
        return f"{self.operation!r}, started by {self.started_by}"


class Lock:
    def __init__(self, path: Path) -> None:
        self._path, self._fd = path, -1

    def _open(self) -> int:
        return os.open(self._path, os.O_RDWR | os.O_CREAT, 0o600)  # whoever can open a lock can hold it

    def write(self, record: dict[str, Any]) -> None:
        os.pwrite(self._fd, json.dumps(record).encode().ljust(_SIZE), 0)

    def read(self) -> dict[str, Any]:
        with suppress(OSError, ValueError):
            return dict(json.loads(self._path.read_bytes()))
        return {}

    def is_held(self) -> bool:
        with suppress(FileNotFoundError), self._path.open("rb") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
        return False

    def holder(self) -> Holder | None:
        with suppress(TypeError):
            return Holder(**self.read()) if self.is_held() else None
        return None

    def interrupt(self, holder: Holder) -> None:
        with suppress(ProcessLookupError):
            os.kill(holder.pid, signal.SIGTERM)

    def await_release(self) -> None:
        with self.taken(wait=True):
            pass

    @contextmanager
    def taken(self, *, wait: bool) -> Iterator[None]:
        """The file still holds what its last holder has left there."""
        fd, told = self._open(), None
        end = time.monotonic() + PATIENCE * wait
        try:
            # Not at once, since a reader holds it for an instant.
            while not locking.acquire(fd, timeout=0.2):
                holder = self.holder()
                if time.monotonic() > end:
                    raise Error(
                        f"another update is running{f': {holder}' if holder else ''}",
                        hint="Wait for it to finish, or stop it with 'abupdate cancel'.",
                        code=Code.BUSY,
                    )
                if holder and holder.pid != told:
                    progress.say(f"Waiting for {holder}")
                    told = holder.pid
                    if holder.operation == "scrub":  # it takes long, and systemd starts it again
                        self.interrupt(holder)
            self._fd = fd
            yield
        finally:
            os.close(fd)


def for_changes(boot: ThisBoot) -> Lock:
    """Held while the device changes, and never while it waits for a server or a hook."""
    return Lock(boot.folder / "lock")


def for_updates(boot: ThisBoot) -> Lock:
    """Held from the start of a check, download or installation to its end. No other command needs it."""
    return Lock(boot.folder / "update.lock")


def for_supervisor(boot: ThisBoot) -> Lock:
    """Held while it lives, so that nobody waits for the verdict of one that has died."""
    return Lock(boot.folder / "supervisor.lock")


def for_activation(boot: ThisBoot) -> Lock:
    """Held by whoever sees a request to start a release through."""
    return Lock(boot.folder / "activation.lock")


def for_backups(boot: ThisBoot) -> Lock:
    """Held through a backup or a restore. No update needs it."""
    return Lock(boot.folder / "backup.lock")


def for_reports(boot: ThisBoot) -> Lock:
    """Held while a report is made and sent. No update needs it."""
    return Lock(boot.folder / "report.lock")


def operation(boot: ThisBoot) -> dict[str, Any] | None:
    """What is under way, for `status`."""
    if not (holder := for_updates(boot).holder() or for_changes(boot).holder()):
        return None
    fields = {name: getattr(holder, name) for name in ("started_by", "phase", "done", "total")}
    return {"name": holder.operation, **fields}
