"""Telling the API's clients of an update, whoever has started it, and letting them cancel it."""

import fcntl
import json
import os
import signal
import socket
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, TypeVar

from abupdate import JSON_FORMAT, log, progress
from abupdate.device.record.outcome import Outcome
from abupdate.device.record.this_boot import ThisBoot
from abupdate.errors import Error, explain, interrupted

_LISTENERS = "listeners"  # a folder of sockets
_UPDATE = "update"  # the process that is fetching or installing holds a lock on this file

_Result = TypeVar("_Result")


def publish(boot: ThisBoot, event: Mapping[str, object]) -> None:
    """It never waits, and never fails. A listener that is behind loses the event."""
    with (
        log.ignoring("publishing an event", OSError),
        socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender,
    ):
        sender.setblocking(False)
        for path in boot.folder.glob(f"{_LISTENERS}/*"):
            with suppress(OSError), _short(path.parent) as folder:
                sender.sendto(json.dumps({"format": JSON_FORMAT, **event}).encode(), f"{folder}/{path.name}")


@contextmanager
def _short(folder: os.PathLike[str]) -> Iterator[str]:
    """A socket's path may have only 107 bytes."""
    fd = os.open(folder, os.O_PATH)
    try:
        yield f"/proc/self/fd/{fd}"
    finally:
        os.close(fd)


@contextmanager
def subscription(boot: ThisBoot) -> Iterator[socket.socket]:
    """Each datagram is one event."""
    (path := boot.folder / _LISTENERS / str(os.getpid())).parent.mkdir(0o700, exist_ok=True)
    path.unlink(missing_ok=True)
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as receiver:
        with _short(path.parent) as folder:
            receiver.bind(f"{folder}/{path.name}")
        try:
            yield receiver
        finally:
            path.unlink(missing_ok=True)


def announced(
    boot: ThisBoot | None, work: Callable[[], _Result], outcome: Callable[[_Result], Outcome]
) -> _Result:
    """Does a check, download or installation, with its progress and its result as events.

    The caller has the device's lock, or passes no `boot`.
    """
    if not boot:
        return work()
    with os.fdopen(os.open(boot.folder / _UPDATE, os.O_RDWR | os.O_CREAT, 0o600), "r+b", buffering=0) as file:
        file.write(b"%10d" % os.getpid())
        fcntl.lockf(file, fcntl.LOCK_EX)
        result: dict[str, Any] = interrupted().as_json()
        try:
            with progress.heard_by(partial(publish, boot)):
                result = outcome(done := work()).as_json()
        except (Error, OSError) as error:
            result = explain(error).as_json()
            raise
        finally:
            publish(boot, {"event": "result", **result})
        return done


def cancel(boot: ThisBoot) -> bool:
    """Interrupts the update that is under way, and waits for its end. False if there is none."""
    with suppress(FileNotFoundError), (boot.folder / _UPDATE).open("r+b", buffering=0) as file:
        try:
            fcntl.lockf(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError:
            with suppress(ProcessLookupError, ValueError):
                os.kill(int(file.read()), signal.SIGTERM)
            fcntl.lockf(file, fcntl.LOCK_SH)
            return True
    return False
