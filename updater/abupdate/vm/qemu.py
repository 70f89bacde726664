"""One QEMU process, and the lines that it sends."""

import json
import selectors
import socket
import subprocess
import time
from collections import deque
from contextlib import suppress
from pathlib import Path

from abupdate.errors import Error
from abupdate.host.tools import Tools
from abupdate.vm.boards import escaped

HALTED_AT_RESET = "HALTED_AT_RESET"


class Qemu:
    def __init__(self, tools: Tools, arguments: list[str], console: Path) -> None:
        self._console = console
        self._selector = selectors.DefaultSelector()
        self._sockets: dict[str, socket.socket] = {}
        self._partial = {"qmp": b"", "agent": b""}
        self._lines: deque[tuple[str, str]] = deque()
        theirs = []
        command = ["qemu-system-aarch64", "-nodefaults", "-display", "none", "-S"]
        for name in self._partial:
            self._sockets[name], other = socket.socketpair()
            self._selector.register(self._sockets[name], selectors.EVENT_READ, name)
            command += ["-chardev", f"socket,id={name},fd={other.fileno()}"]
            theirs.append(other)
        command += ["-chardev", f"file,id=console,append=on,path={escaped(console)}"]
        # A reset halts, and the Machine starts QEMU anew: in one process each boot is slower than the last,
        # and on raspi3b a reset leaves the card on the wrong controller.
        command += ["-action", "reboot=shutdown,shutdown=pause"]
        command += ["-mon", "qmp,mode=control", *arguments]
        with console.open("ab") as log:
            # QEMU dies with this process, even if that is killed.
            self._process = subprocess.Popen(
                tools.command("setpriv", "--pdeathsig", "KILL", *command),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[other.fileno() for other in theirs],
            )
        for other in theirs:
            other.close()
        # It starts paused, so that no event is missed.
        self.execute("qmp_capabilities")
        self.execute("cont")

    def execute(self, command: str, **arguments: object) -> None:
        self.send("qmp", json.dumps({"execute": command, "arguments": arguments}))

    def send(self, channel: str, line: str) -> None:
        try:
            self._sockets[channel].sendall(line.encode() + b"\n")
        except ConnectionError:
            raise self.failure("QEMU has ended") from None

    def receive(self, deadline: float) -> tuple[str, str]:
        """The next line from the agent, as ("agent", line), or the next event, as ("event", name)."""
        while not self._lines:
            ready = self._selector.select(max(0, deadline - time.monotonic()))
            if not ready:
                raise TimeoutError
            for key, _ in ready:
                self._take(key.data)
        return self._lines.popleft()

    def _take(self, channel: str) -> None:
        try:
            data = self._sockets[channel].recv(1 << 16)
        except ConnectionError:
            data = b""
        if not data:
            raise self.failure("QEMU has ended")
        *lines, self._partial[channel] = (self._partial[channel] + data).split(b"\n")
        for line in lines:
            if channel == "agent":
                self._lines.append((channel, line.decode(errors="replace").rstrip("\r")))
            elif "error" in (message := json.loads(line)):
                raise self.failure(f"QEMU refused a command: {message['error']['desc']}")
            elif message.get("event") == "SHUTDOWN" and message["data"]["reason"] == "guest-reset":
                self._lines.append(("event", HALTED_AT_RESET))
            elif "event" in message:
                self._lines.append(("event", message["event"]))

    def failure(self, text: str) -> Error:
        return Error(text, hint=f"The console's log is {self._console}.")

    def stop(self) -> None:
        """Stops the guest at once. Every write that QEMU has accepted is kept."""
        with suppress(Error, subprocess.TimeoutExpired):
            self.execute("quit")
            self._process.wait(30)
        self._process.kill()
        self._process.wait()
        self._selector.close()
        for connection in self._sockets.values():
            connection.close()
