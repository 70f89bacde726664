"""A device that OpenSSH can reach, with the caller's own keys and settings."""

import json
import os
import pwd
import re
import shlex
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from abupdate import log
from abupdate.errors import Code, Error, Outage, printable
from abupdate.host import caller

VM = "vm"
VM_CONFIG = Path(".abupdate/ssh-config")  # `abupdate vm` writes it, while it runs
_UNREACHABLE = 255
_OPTIONS = (
    "BatchMode=yes",
    "ConnectTimeout=30",
    "ServerAliveInterval=10",
    "StrictHostKeyChecking=accept-new",
)
# Lines of shell. A boot is settled once it has its health verdict, and is no open trial.
# The last of these files is how a device of abupdate 0.2 says it.
HAS_VERDICT = " || ".join(
    f"[ -e /run/abupdate/{name} ]" for name in ("healthy", "conditions/unhealthy", "warnings/health")
)
_IS_BUSY = (
    "[ -e /run/abupdate/trial ] || [ -L /run/systemd/units/invocation:abupdate-supervisor.service ]"
    " || [ -e /run/abupdate/rebooting ]"
)
IS_SETTLED = f"{{ {HAS_VERDICT}; }} && ! {{ {_IS_BUSY}; }}"


def until(condition: str) -> str:
    # bash can pause without starting a process, and each of those costs an emulated CPU dearly.
    return shlex.join(["bash", "-c", f"exec 4<> <(:); until {condition}; do read -t 0.3 -u 4 || :; done"])


class Ssh:
    def __init__(self, host: str, project: Path, config: Path | None = None) -> None:
        """`host` is as ssh takes it, or "vm" for the project's. The user is root, unless another is named."""
        if host == VM and not config and not (config := project / VM_CONFIG).exists():
            hint = "Start it with 'sudo abupdate vm', or name a device."
            raise Error("the project's VM is not running", hint=hint, code=Code.UNREACHABLE)
        if not re.fullmatch(r"(ssh://)?([\w.-]+@)?[\w\[][\w.:%\]-]*/?", host):
            hint = "Write HOST, USER@HOST or ssh://USER@HOST:PORT."
            raise Error(f"{printable(host)!r} is not a host", hint=hint, code=Code.INVALID_ARGUMENT)
        self.host = host
        self._options = [f"-o{option}" for option in _OPTIONS]
        self._options += ["-F", str(config.absolute())] if config else []
        self._options += [] if "@" in host else ["-l", "root"]

    def start(
        self, script: str, *, options: Sequence[str] = (), stdin: Any = subprocess.DEVNULL
    ) -> subprocess.Popen[bytes]:
        """`script` is for the device's shell, so quote what goes into it."""
        log.program(command := ["ssh", *options, *self._options, "--", self.host, script])
        identity: dict[str, Any] = {}
        if owner := caller.ids():
            home = {"HOME": pwd.getpwuid(owner[0]).pw_dir}
            identity = {
                "user": owner[0],
                "group": owner[1],
                "extra_groups": [],
                "env": {**os.environ, **home},
            }
        try:
            return subprocess.Popen(
                command, stdin=stdin, stdout=subprocess.PIPE, stderr=subprocess.PIPE, **identity
            )
        except FileNotFoundError:
            hint = "Install the package openssh-client."
            raise Error("the program ssh is missing", hint=hint, code=Code.MISSING_DEPENDENCY) from None

    def check(self, status: int, errors: bytes) -> None:
        """Raises if the connection has failed, as opposed to the command."""
        if status == _UNREACHABLE:
            said = errors.decode(errors="replace").strip().rpartition("\n")[2] or "the connection was closed"
            raise Outage(
                f"cannot reach {self.host}: {said}", hint="Check that ssh logs in there as root, with a key."
            )

    def run(
        self, script: str, *, timeout: float | None = None, **how: Any
    ) -> subprocess.CompletedProcess[bytes]:
        with self.start(script, **how) as program:
            try:
                output, errors = program.communicate(timeout=timeout)
            except subprocess.TimeoutExpired:
                raise Error(f"{self.host} did not finish a command in time", code=Code.TIMEOUT) from None
            finally:
                program.kill()
        self.check(program.returncode, errors)
        return subprocess.CompletedProcess(script, program.returncode, output, errors)

    def failure(self, output: bytes, errors: bytes) -> Error:
        """The device's own error, from what abupdate has printed there with --json."""
        try:
            answer = json.loads(output)
            return Error(answer["error"], hint=answer["hint"], code=Code(answer.get("code", Code.FAILED)))
        except (ValueError, KeyError, TypeError):
            said = errors.decode(errors="replace").strip().rpartition("\n")[2]
            return Error(f"the command failed on {self.host}: {said}", code=Code.PROGRAM_FAILED)

    def abupdate(self, *arguments: str) -> dict[str, Any]:
        if (result := self.run(shlex.join(["abupdate", *arguments, "--json"]))).returncode:
            raise self.failure(result.stdout, result.stderr)
        answer: dict[str, Any] = json.loads(result.stdout)
        return answer

    def boot_id(self) -> str:
        return self.run("cat /proc/sys/kernel/random/boot_id").stdout.decode().strip()

    def wait_until(self, condition: str, timeout: float, *, after: str = "") -> None:
        """Through any reboots, and in another boot than the one with the ID `after`."""
        script = f"! grep -qx {shlex.quote(after)} /proc/sys/kernel/random/boot_id && {until(condition)}"
        deadline, cause = time.monotonic() + timeout, "it has not rebooted"
        while (left := deadline - time.monotonic()) > 0:
            try:
                if not self.run(script, timeout=left).returncode:
                    return
            except Outage as outage:
                cause = str(outage)
            time.sleep(3)
        raise Error(f"{self.host} has not come up within {timeout:.0f} s: {cause}", code=Code.TIMEOUT)

    def reboot(self) -> str:
        """Returns the ID of the boot that it has ended."""
        old = self.boot_id()
        with log.ignoring("the end of the connection", Outage):
            self.run("systemctl reboot")
        return old
