"""One QEMU process, and what it sends."""

import json
import selectors
import socket
import subprocess
import time
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import Any

from abupdate.errors import Code, Error
from abupdate.host.tools import Tools

_ANSWER_TIMEOUT = 120
# QEMU looks up translated code in large tables all the time, which is quicker in huge pages.
_HUGE_PAGES = "GLIBC_TUNABLES=glibc.malloc.hugetlb=1"


def escaped(path: Path) -> str:
    return str(path.absolute()).replace(",", ",,")


class Qemu:
    """It starts paused, so that nothing is missed, and halts at a reset."""

    def __init__(self, tools: Tools, arguments: list[str], log: Path, inherited: list[socket.socket]) -> None:
        self._log = log
        self._selector = selectors.DefaultSelector()
        self._sockets: dict[str, socket.socket] = {}
        self._partial = {"qmp": b"", "agent": b""}
        self._answers: deque[dict[str, Any]] = deque()
        # ("agent", line), ("event", name) or ("console", text)
        self.messages: deque[tuple[str, str]] = deque()
        theirs = list(inherited)
        command = ["qemu-system-aarch64", "-nodefaults", "-display", "none", "-S"]
        for name in ("qmp", "agent", "console"):
            self._sockets[name], other = socket.socketpair()
            self._selector.register(self._sockets[name], selectors.EVENT_READ, name)
            logged = f",logappend=on,logfile={escaped(log)}" if name == "console" else ""
            command += ["-chardev", f"socket,id={name},fd={other.fileno()}{logged}"]
            theirs.append(other)
        command += ["-action", "reboot=shutdown,shutdown=pause", "-mon", "qmp,mode=control", *arguments]
        with log.open("ab") as file:
            # QEMU dies with this process, even if that is killed.
            self._process = subprocess.Popen(
                tools.command("setpriv", "--pdeathsig", "KILL", "env", _HUGE_PAGES, *command),
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                pass_fds=[other.fileno() for other in theirs],
            )
        for other in theirs:
            other.close()

    def execute(self, command: str, arguments: dict[str, Any] | None = None) -> Any:
        """Runs a QMP command, and returns its result."""
        self.send("qmp", json.dumps({"execute": command, "arguments": arguments or {}}).encode() + b"\n")
        deadline = time.monotonic() + _ANSWER_TIMEOUT
        while not self._answers:
            if not self.poll(deadline):
                raise self.failure(f"QEMU did not answer {command}")
        answer = self._answers.popleft()
        if "error" in answer:
            raise self.failure(f"QEMU refused {command}: {answer['error']['desc']}")
        return answer["return"]

    def monitor(self, line: str) -> None:
        """Runs one of the commands that QMP lacks."""
        if (said := self.execute("human-monitor-command", {"command-line": line}).strip()) not in ("", "OK"):
            raise self.failure(f"QEMU refused {line}: {said}")

    def send(self, channel: str, data: bytes) -> None:
        try:
            self._sockets[channel].sendall(data)
        except ConnectionError:
            raise self.failure("QEMU has ended") from None

    def poll(self, deadline: float) -> bool:
        """Takes in what arrives first. False if the deadline has passed instead."""
        ready = self._selector.select(max(0, deadline - time.monotonic()))
        for key, _ in ready:
            self._take(key.data)
        return bool(ready)

    def _take(self, channel: str) -> None:
        try:
            data = self._sockets[channel].recv(1 << 16)
        except ConnectionError:
            data = b""
        if not data:
            raise self.failure("QEMU has ended")
        if channel == "console":
            self.messages.append((channel, data.decode("latin-1")))
            return
        *lines, self._partial[channel] = (self._partial[channel] + data).split(b"\n")
        for line in lines:
            if channel == "agent":
                self.messages.append((channel, line.decode(errors="replace").rstrip("\r")))
            elif "event" in (message := json.loads(line)):
                reset = message["event"] == "SHUTDOWN" and message["data"]["reason"] == "guest-reset"
                self.messages.append(("event", "RESET" if reset else message["event"]))
            elif "QMP" not in message:
                self._answers.append(message)

    def failure(self, text: str) -> Error:
        return Error(text, hint=f"The console's log is {self._log}.", code=Code.VM_FAILED)

    def stop(self) -> None:
        """Stops the guest at once. Every write that QEMU has accepted is kept."""
        try:
            with suppress(Error, subprocess.TimeoutExpired):
                self.execute("quit")
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(30)
        finally:
            self._process.kill()
            self._process.wait()
            self._selector.close()
            for connection in self._sockets.values():
                connection.close()
