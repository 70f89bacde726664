"""Telling the API's clients of an update, whoever has started it."""

import json
import os
import socket
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress

from abupdate import JSON_FORMAT, log
from abupdate.device.record.this_boot import ThisBoot

_LISTENERS = "listeners"  # a folder of sockets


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
