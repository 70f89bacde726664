"""A device in QEMU."""

import base64
import json
import re
import shlex
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from abupdate.errors import Error
from abupdate.host import tools
from abupdate.process import run
from abupdate.vm import boards
from abupdate.vm.boards import Board
from abupdate.vm.qemu import HALTED_AT_RESET, Qemu
from abupdate.vm.server import FileServer

# A power of two, as QEMU's SD card needs, and larger than the image, as a real card is.
CARD_SIZE = 8 * 1024**3
TIMEOUT = 900
_SERVER = "10.0.2.100"
_HAS_VERDICT = "until [ -e /run/abupdate/healthy ] || [ -e /run/abupdate/warnings/health ]; do sleep 1; done"
_IS_BUSY = "[ -e /run/abupdate/trial ] || systemctl -q is-active abupdate-supervisor"
_IS_SETTLED = f"{_HAS_VERDICT}; while {_IS_BUSY}; do sleep 1; done"


@dataclass(frozen=True)
class Boot:
    """A boot that got as far as systemd."""

    install: int
    trial: bool


@dataclass(frozen=True)
class Reply:
    status: int
    output: str
    errors: str


class _Reset(Error):
    pass


class Machine:
    """Runs on an overlay in `work`, so `disk`, which prepare_disk or export made, is never changed."""

    def __init__(self, disk: Path, work: Path, board: Board = Board.VIRT) -> None:
        self._tools = tools.ensure()
        self._disk, self._work, self._board = disk.absolute(), work.absolute(), board
        work.mkdir(parents=True, exist_ok=True)
        self._overlay = self._work / "card.qcow2"
        size = str(max(CARD_SIZE, 1 << (disk.stat().st_size - 1).bit_length()))
        self._qemu_img("create", "-f", "qcow2", "-F", "raw", "-b", self._disk, self._overlay, size)
        self.console = self._work / "console.log"
        self.server = FileServer()
        self.boots: list[Boot] = []
        self.events: list[str] = []  # QEMU's: RESET, WATCHDOG and so on
        self._qemu: Qemu | None = None
        self._arguments: list[str] = []
        self._listening = False
        self._requests = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.cut_power()
        self.server.server_close()

    def _qemu_img(self, *arguments: str | Path) -> None:
        run(*self._tools.command("qemu-img", *arguments))

    def power_on(self, *, read_only: bool = False, second_disk: Path | None = None) -> None:
        assert not self._qemu, "the machine is on already"
        # The guest can reach this one server, and nothing else.
        forward = f"tcp:{_SERVER}:80-cmd:socat - TCP:127.0.0.1:{self.server.server_port}"
        drive = f"id=disk,if=none,format=qcow2,cache=unsafe,readonly={'on' if read_only else 'off'}"
        arguments = [
            *("-drive", f"{drive},file={boards.escaped(self._overlay)}"),
            *("-netdev", f"user,id=net,restrict=on,ipv6=off,guestfwd={forward}"),
            *boards.arguments(self._board, self._tools, self._disk, self._work),
        ]
        if second_disk:
            arguments += ["-drive", f"id=second,if=none,format=raw,file={boards.escaped(second_disk)}"]
            arguments += ["-device", "virtio-blk-pci,drive=second"]
        self._arguments = arguments
        self._qemu = Qemu(self._tools, arguments, self.console)

    def cut_power(self) -> None:
        if self._qemu:
            self._qemu.stop()
        self._qemu, self._listening = None, False

    def export(self, path: Path) -> Path:
        """Cuts the power, and saves the card as an image."""
        self.cut_power()
        self._qemu_img("convert", "-O", "raw", self._overlay, path)
        return path

    def boot(self) -> None:
        self.power_on()
        self.settle()

    def reboot(self, *, settle: bool = True) -> None:
        self.run(
            "systemd-run",
            "--quiet",
            "--on-active=0",
            "--timer-property=AccuracySec=1ms",
            "systemctl",
            "reboot",
        )
        self.wait_for_event("RESET")
        if settle:
            self.settle()

    def settle(self) -> None:
        """Waits, through any resets, for a boot that has its health verdict and is no open trial."""
        deadline = time.monotonic() + TIMEOUT
        while True:
            try:
                self.shell(_IS_SETTLED, timeout=deadline - time.monotonic())
            except _Reset:
                continue
            return

    def wait_for_verdict(self) -> None:
        """Waits for this boot's health checks, but not for a commit."""
        self.shell(_HAS_VERDICT)

    def wait_for_event(self, name: str) -> None:
        deadline = time.monotonic() + TIMEOUT
        while self._receive(deadline, f"the event {name}") != ("event", name):
            pass

    def _receive(self, deadline: float, awaited: str) -> tuple[str, str]:
        assert self._qemu, "the machine is off"
        try:
            kind, line = self._qemu.receive(deadline)
        except TimeoutError:
            raise self._qemu.failure(f"timed out waiting for {awaited}") from None
        if (kind, line) == ("event", HALTED_AT_RESET):
            self._qemu.stop()
            self._qemu, line = Qemu(self._tools, self._arguments, self.console), "RESET"
        if kind == "event":
            self.events.append(line)
            self._listening &= line != "RESET"
        elif match := re.match(r"boot .*abupdate\.trial=(\d) .*abupdate\.install=(\d+)", line):
            self.boots.append(Boot(int(match[2]), match[1] == "1"))
            self._listening = True
        return kind, line

    def shell(self, script: str, *, check: bool = True, timeout: float = TIMEOUT) -> Reply:
        """Runs a shell script in the guest, as root."""
        deadline = time.monotonic() + timeout
        while not self._listening:
            self._receive(deadline, "the machine to boot")
        assert self._qemu
        self._requests += 1
        self._qemu.send("agent", f"{self._requests} {base64.b64encode(script.encode()).decode()}")
        while True:
            kind, line = self._receive(deadline, f"`{script}`")
            if not self._listening:
                raise _Reset(f"the machine was reset during `{script}`", hint=f"See {self.console}.")
            if kind == "agent" and line.startswith(f"{self._requests} "):
                break
        _, status, *texts = line.split(" ")
        reply = Reply(int(status), *(base64.b64decode(text).decode(errors="replace") for text in texts))
        if check and reply.status:
            raise self._qemu.failure(
                f"`{script}` failed in the guest: {reply.errors.strip() or reply.output}"
            )
        return reply

    def run(self, *command: str, check: bool = True) -> Reply:
        return self.shell(shlex.join(command), check=check)

    def url(self, file: Path) -> str:
        """Offers a file to the guest, and waits until its network is up."""
        self.run("/usr/lib/systemd/systemd-networkd-wait-online", "--any", "--ipv4", "--quiet")
        return f"http://{_SERVER}{self.server.offer(file)}"

    def abupdate(self, *arguments: str) -> dict[str, Any]:
        answer: dict[str, Any] = json.loads(self.run("abupdate", *arguments, "--json").output)
        return answer

    def apply(self, bundle: Path, *options: str) -> dict[str, Any]:
        return self.abupdate("apply", self.url(bundle), *options)

    def status(self) -> dict[str, Any]:
        return self.abupdate("status")

    def expect_release(self, version: str) -> dict[str, Any]:
        """Checks that this release is running, healthy and the default. Returns the status."""
        status = self.status()
        if (status["running"], status["default"], status["health"]) != (version, version, "passed"):
            raise AssertionError(f"expected release {version}, found {json.dumps(status, indent=2)}")
        return status
