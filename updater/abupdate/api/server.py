"""Accepting connections, until there have been none for a while.

Each request gets a process, which `cancel` can signal, and whose memory and crashes end with it. A stream of
events comes back here after its first line, and costs only its socket.
"""

import os
import select
import signal
import socket
import struct
import time
import traceback
from collections import Counter, deque
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NoReturn

from abupdate.api import handler
from abupdate.device.record import events
from abupdate.device.record.this_boot import ThisBoot
from abupdate.errors import Code, Error
from abupdate.service import status  # noqa: F401 - loaded once, and not in each request's process
from abupdate.service.access import Access

IDLE = 20  # seconds
_ALIVE = 25  # seconds between a stream's lines, so that a proxy keeps it open
# On each socket. Each user has a share, so that a client that hangs takes nobody else's place.
_PROCESSES_EACH, _PROCESSES, _CONNECTIONS = 8, 32, 128
_FIRST_DESCRIPTOR = 3
_CREDENTIALS = struct.Struct("iII")  # process, user, group
_WANTS_EVENTS = 3  # an exit status


@dataclass(eq=False)
class _Client:
    connection: socket.socket
    may_act: bool
    user: int
    access: Access
    process: int | None = None  # a pidfd, while its request is answered
    streams: bool = False
    unsent: deque[bytes] = field(default_factory=lambda: deque(maxlen=64))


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
    with events.subscription(boot) as receiver:
        server, busy = _Server(boot, sockets, receiver), time.monotonic()
        while time.monotonic() - busy < IDLE:
            server.step()
            busy = time.monotonic() if server.clients else busy


class _Server:
    def __init__(self, boot: ThisBoot, sockets: dict[socket.socket, bool], receiver: socket.socket) -> None:
        self._boot, self._sockets, self._receiver = boot, sockets, receiver
        self._last_line = time.monotonic()
        self.clients: list[_Client] = []  # in the order in which they came

    def step(self) -> None:
        poll = select.poll()
        for source in (self._receiver, *self._sockets):
            poll.register(source, select.POLLIN)
        for client in self.clients:
            if client.process:
                poll.register(client.process, select.POLLIN)
            elif client.streams:  # a hang-up, and not the end of its input, which a client may close early
                poll.register(client.connection, select.POLLHUP)
        ready = dict(poll.poll(1000))

        if self._receiver.fileno() in ready:
            self._broadcast(self._receiver.recv(1 << 16) + b"\n")
        elif time.monotonic() - self._last_line > _ALIVE:
            self._broadcast(handler.encode({"event": "alive"}))
        for client in list(self.clients):
            if client.process and client.process in ready:
                end = os.waitid(os.P_PIDFD, client.process, os.WEXITED)
                os.close(client.process)
                client.process = None
                client.streams = bool(end and (end.si_code, end.si_status) == (os.CLD_EXITED, _WANTS_EVENTS))
                if not client.streams:
                    self._drop(client)
            if client.streams and (client.connection.fileno() in ready or not _flush(client)):
                self._drop(client)
        for listener in self._sockets:
            if listener.fileno() in ready:
                with suppress(OSError):
                    self._accept(listener)
        self._start_waiting()

    def _broadcast(self, line: bytes) -> None:
        self._last_line = time.monotonic()
        for client in self.clients:
            if client.streams or client.process:  # whose request may turn out to be for events
                client.unsent.append(line)

    def _drop(self, client: _Client) -> None:
        self.clients.remove(client)
        client.connection.close()

    def _accept(self, listener: socket.socket) -> None:
        connection, may_act = listener.accept()[0], self._sockets[listener]
        peer = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
        user = _CREDENTIALS.unpack(peer)[1]
        self.clients.append(_Client(connection, may_act, user, Access(self._boot, "api")))
        others = [client for client in self.clients if client.may_act == may_act]
        if len(others) > _CONNECTIONS:
            # The user who has most loses the oldest stream, or else the newest request.
            idle = [client for client in others if not client.process]
            [(user, _)] = Counter(client.user for client in idle).most_common(1)
            own = [client for client in idle if client.user == user]
            if not (client := next((client for client in own if client.streams), own[-1])).streams:
                handler.turn_away(client.connection)
            self._drop(client)

    def _start_waiting(self) -> None:
        for client in [client for client in self.clients if not client.process and not client.streams]:
            users = [c.user for c in self.clients if c.process and c.may_act == client.may_act]
            if users.count(client.user) < _PROCESSES_EACH and len(users) < _PROCESSES:
                with suppress(OSError):  # without the memory for a process, it waits
                    client.process = os.pidfd_open(os.fork() or self._answer(client))

    def _answer(self, client: _Client) -> NoReturn:
        """In the new process."""
        code = 0
        try:
            others = [other.connection for other in self.clients if other is not client]
            for inherited in (self._receiver, *self._sockets, *others):
                inherited.close()
            signal.signal(signal.SIGHUP, signal.SIG_IGN)
            if handler.Handler(client.connection, client.access, may_act=client.may_act).wants_events:
                code = _WANTS_EVENTS
        except (OSError, handler.Stopped):
            pass  # the client has gone, or was too slow
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(code)


def _flush(client: _Client) -> bool:
    """Returns False if the client has stopped reading."""
    lines = b"".join(client.unsent)
    client.unsent.clear()
    with suppress(OSError):
        return not lines or client.connection.send(lines, socket.MSG_DONTWAIT) == len(lines)
    return False
