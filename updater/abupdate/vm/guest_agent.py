"""A machine's power, and the conversation with its guest, which goes on across resets."""

import base64
import re
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from abupdate.errors import Code, Error
from abupdate.vm.qemu import Qemu

TIMEOUT = 900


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


class Interrupted(Error):
    """The machine was reset, or lost its power, before a command had ended."""

    code = Code.VM_FAILED


class GuestAgent:
    def __init__(
        self, start: Callable[[Sequence[str]], Qemu], prepare: Callable[[Qemu], None], log: Path
    ) -> None:
        self._start, self._prepare, self._log = start, prepare, log
        self.qemu: Qemu | None = None
        self.boots: list[Boot] = []
        self.events: list[str] = []
        self.console = ""  # what nobody has waited for yet
        self.listening = False
        self.job: Job | None = None
        self._requests = 0

    def on(self, memory: Path | None = None) -> None:
        self.qemu = self._start(["-incoming", "defer"] if memory else [])
        self.qemu.execute("qmp_capabilities")
        if memory:
            self._migrate("migrate-incoming", memory)
        self._prepare(self.qemu)
        self.qemu.execute("cont")
        if memory:
            self.qemu.send("agent", b"announce\n")

    def suspend(self, memory: Path) -> None:
        self.powered().execute("stop")
        self.powered().execute("migrate-set-parameters", {"max-bandwidth": 2**40})
        self._migrate("migrate", memory)

    def _migrate(self, command: str, memory: Path) -> None:
        qemu = self.powered()
        qemu.execute(command, {"uri": f"file:{memory}"})
        self.wait(command, lambda: qemu.execute("query-migrate").get("status") in ("completed", "failed"))
        if problem := qemu.execute("query-migrate").get("error-desc"):
            raise self.failure(f"cannot use {memory}: {problem}")

    def off(self) -> None:
        qemu, self.qemu, self.listening, self.job = self.qemu, None, False, None
        if qemu:
            qemu.stop()

    def powered(self) -> Qemu:
        if not self.qemu:
            raise Error("the machine is off", hint="Call boot() or power_on() first.", code=Code.VM_FAILED)
        return self.qemu

    def failure(self, text: str) -> Error:
        return Error(text, hint=f"The console's log is {self._log}.", code=Code.VM_FAILED)

    def wait(self, awaited: str, done: Callable[[], object], timeout: float = TIMEOUT) -> None:
        deadline = time.monotonic() + timeout
        while not done():
            if time.monotonic() > deadline:
                raise self.failure(f"timed out waiting for {awaited}")
            # Briefly, since `done` may look at something that sends no message.
            self.step(0.01)

    def step(self, timeout: float) -> None:
        """Deals with the next message, if one comes in time."""
        qemu = self.powered()
        if not qemu.messages:
            qemu.poll(time.monotonic() + timeout)
        if not qemu.messages:
            return
        kind, text = qemu.messages.popleft()
        if kind == "console":
            self.console += text
        elif kind == "event":
            self.events.append(text)
            if text == "RESET":
                # A new QEMU, because on raspi3b a reset leaves the card on the wrong controller.
                self.off()
                self.on()
        elif match := re.match(r"boot .*abupdate\.trial=(\d) .*abupdate\.install=(\d+)", text):
            self.boots.append(Boot(int(match[2]), match[1] == "1"))
            self.listening = True
        elif self.job:
            self.job.take(text)

    def request(self, script: str, name: str, timeout: float = TIMEOUT) -> "Job":
        self.wait("the machine to boot", lambda: self.listening, timeout)
        if self.job and not self.job.reply:
            raise Error(
                f"`{self.job.name}` is still running", hint="Call its wait() first.", code=Code.VM_FAILED
            )
        self._requests += 1
        self.job = Job(self, self._requests, name)
        self.powered().send("agent", b"%d %s\n" % (self._requests, base64.b64encode(script.encode())))
        return self.job


class Job:
    """A command that is running in the guest."""

    def __init__(self, link: GuestAgent, number: int, name: str) -> None:
        self._link, self._number, self.name = link, number, name
        self.progress: list[str] = []  # the lines of its standard error so far
        self.reply: Reply | None = None

    def take(self, line: str) -> None:
        word, _, rest = line.partition(" ")
        if word == "said":
            self.progress.append(rest)
        elif word == str(self._number):
            status, *texts = rest.split(" ")
            self.reply = Reply(int(status), *(base64.b64decode(t).decode(errors="replace") for t in texts))

    def _has_ended(self) -> bool:
        if not self.reply and self._link.job is not self:
            raise Interrupted(f"the machine was reset during `{self.name}`", hint=self._link.failure("").hint)
        return bool(self.reply)

    def wait_for(self, text: str) -> None:
        """Waits until it prints a line with `text` to standard error."""

        def seen() -> bool:
            return any(text in line for line in self.progress)

        self._link.wait(f"{text!r} from `{self.name}`", lambda: seen() or self._has_ended())
        if not seen():
            raise self._link.failure(f"`{self.name}` ended without printing {text!r}: {self.reply}")

    def wait(self, *, check: bool = True, timeout: float = TIMEOUT) -> Reply:
        self._link.wait(f"`{self.name}`", self._has_ended, timeout)
        assert self.reply
        if check and self.reply.status:
            said = self.reply.errors.strip() or self.reply.output
            raise self._link.failure(f"`{self.name}` failed in the guest: {said}")
        return self.reply
