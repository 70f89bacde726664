"""Accepting connections, until there have been none for a while. Each gets a process of its own."""

import os
import select
import signal
import socket
import struct
import time
import traceback
from contextlib import suppress

from abupdate.api import handler
from abupdate.device.record.this_boot import ThisBoot
from abupdate.errors import Code, Error
from abupdate.service.access import Access

IDLE = 20  # seconds
# For each user on each socket, so that a client that hangs takes nobody else's place; and for each socket.
_EACH, _ALL = 8, 32
_FIRST_DESCRIPTOR = 3
_CREDENTIALS = struct.Struct("iII")  # process, user, group


def from_systemd() -> dict[socket.socket, bool]:
    """The listening sockets, and whether each one's clients may act."""
    names = os.environ.pop("LISTEN_FDNAMES", "").split(":")
    if os.environ.pop("LISTEN_PID", "") != str(os.getpid()):
        raise Error(
            "the API has no sockets", hint="systemd starts it when it is needed.", code=Code.INVALID_ARGUMENT
        )
    sockets = {socket.socket(fileno=fd): name == "act" for fd, name in enumerate(names, _FIRST_DESCRIPTOR)}
    for listener in sockets:
        listener.set_inheritable(False)
    return sockets


def run(access: Access) -> None:
    serve(access.boot, from_systemd())


def serve(boot: ThisBoot, sockets: dict[socket.socket, bool]) -> None:
    clients: dict[int, tuple[socket.socket, int]] = {}  # by process: its socket and its user
    busy = time.monotonic()
    while clients or time.monotonic() - busy < IDLE:
        ready = select.select(list(sockets), [], [], 1)[0]
        for process in list(clients):
            busy = time.monotonic()
            if os.waitpid(process, os.WNOHANG)[0]:
                del clients[process]
        for listener in ready:
            with suppress(OSError), listener.accept()[0] as connection:
                peer = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
                user = _CREDENTIALS.unpack(peer)[1]
                users = [other for used, other in clients.values() if used is listener]
                if users.count(user) >= _EACH or len(users) >= _ALL:
                    handler.turn_away(connection)
                    continue
                access = Access(boot, "api")  # in the order in which the clients came
                if process := os.fork():
                    clients[process] = listener, user
                else:
                    _attend(access, connection, sockets, may_act=sockets[listener])


def _attend(
    access: Access, connection: socket.socket, sockets: dict[socket.socket, bool], *, may_act: bool
) -> None:
    """In the new process, which it ends."""
    try:
        for listener in sockets:
            listener.close()
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        handler.Handler(connection, access, may_act=may_act)
    except (OSError, handler.Stopped):
        pass  # the client has gone, or was too slow
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)
