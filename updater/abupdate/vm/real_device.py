"""A flashed device on the network, with the methods of a Machine that need no QEMU."""

import json
import shlex
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

from abupdate import log
from abupdate.errors import Code, Error, Outage
from abupdate.remote import ssh
from abupdate.remote.ssh import Ssh
from abupdate.signing import keys
from abupdate.vm import board_facts
from abupdate.vm.commands import NO_STATE, STATE, Commands, signers_of
from abupdate.vm.guest_agent import TIMEOUT, Interrupted, Reply
from abupdate.vm.server import FileServer

MARK = "/run/abupdate/state/test-device"
_KEYS = f"{MARK}.keys"  # what it trusted before a test, kept there in case the test is killed
_PORT = 47080  # on the device's loopback, where SSH forwards the file server
_QEMU_ONLY = frozenset(
    """
    boots console events export fail_io firmware fit_key_holders heal_io insert_usb_disk link port pull_path
    pull_usb_disk restore_path resume save screenshot wait_for_console wait_for_event wait_for_writes
    """.split()  # noqa: SIM905
)
# Runs on the device. With keys as its argument, it trusts those; without, it goes back to the ones it had.
_SET_KEYS = f"""
import fcntl, json, os, sys
def load(path, default):
    return json.load(open(path)) if os.path.exists(path) else default
def save(path, value):
    with open(path + ".test", "w") as file:
        json.dump(value, file), file.flush(), os.fsync(file.fileno())
    os.rename(path + ".test", path), os.sync()
os.umask(0o077)
fcntl.flock(lock := open("/run/abupdate/lock", "w"), fcntl.LOCK_EX)
state, kept = load({STATE!r}, json.loads({NO_STATE!r})), load({_KEYS!r}, None)
if sys.argv[1:]:
    save({_KEYS!r}, kept or {{name: state.get(name, []) for name in ("keys", "retired_keys")}})
    save({STATE!r}, {{**state, "keys": sys.argv[1:]}})
elif kept:
    save({STATE!r}, {{**state, **kept}}), os.unlink({_KEYS!r})
"""
_FACTS = {
    "Board": "tr -d '\\0' </proc/device-tree/model",
    "Revision": "sed -n 's/^Revision.*: //p' /proc/cpuinfo",
    "Memory": "sed -n 's/^MemTotal: *//p' /proc/meminfo",
    "Firmware": "tr -d '\\0' </proc/device-tree/chosen/bootloader/version",
    "Its date": "dmesg | sed -n 's/.*Attached to firmware from //p'",
    "U-Boot": "tr -d '\\0' </proc/device-tree/chosen/u-boot,version",
    "Kernel": "uname -r",
    "Disk": "lsblk -dno NAME,TRAN,SIZE $(readlink -f /run/abupdate/disk)",
    "Updater": "abupdate --version",
}


def needs_qemu(what: str) -> NoReturn:
    hint = "Run this test without --abupdate-device, or look at device.emulated."
    raise Error(f"{what} needs QEMU, and this is a real device", hint=hint, code=Code.NEEDS_QEMU)


class RealJob:
    def __init__(self, device: "RealDevice", program: subprocess.Popen[bytes], name: str) -> None:
        self._device, self.program, self.name = device, program, name
        self.progress: list[str] = []

    def wait_for(self, text: str) -> None:
        assert self.program.stderr
        while not any(text in line for line in self.progress):
            if not (line := self.program.stderr.readline()):
                raise Error(f"`{self.name}` ended without printing {text!r}", code=Code.PROGRAM_FAILED)
            self.progress.append(line.decode(errors="replace").rstrip("\n"))

    def wait(self, *, check: bool = True, timeout: float = TIMEOUT) -> Reply:
        try:
            output, errors = self.program.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            self.program.kill()
            raise Error(f"`{self.name}` did not end within {timeout:.0f} s", code=Code.TIMEOUT) from None
        try:
            self._device.ssh.check(self.program.returncode, errors)
        except Outage as outage:
            raise Interrupted(f"during `{self.name}`: {outage}") from None
        said = "".join(f"{line}\n" for line in self.progress) + errors.decode(errors="replace")
        reply = Reply(self.program.returncode, output.decode(errors="replace"), said)
        if check and reply.status:
            said = reply.errors.strip() or reply.output
            raise Error(f"`{self.name}` failed on the device: {said}", code=Code.PROGRAM_FAILED)
        return reply


class RealDevice(Commands[RealJob]):
    """`power` is a command that takes "on" or "off" as its last argument."""

    emulated = False

    def __init__(self, link: Ssh, power: Sequence[str] = ()) -> None:
        self.ssh, self._power = link, power
        self._is_off = False
        self._jobs: list[RealJob] = []
        self.server = FileServer()

    def __getattr__(self, name: str) -> Any:
        if name in _QEMU_ONLY:
            needs_qemu(name)
        raise AttributeError(name)

    @contextmanager
    def under_test(self) -> Iterator[None]:
        """Afterwards the device is on, and trusts the keys that it did before."""
        try:
            if self.ssh.run(f"test -e {MARK}").returncode:
                hint = f"A test installs broken releases. If that is all right, run there: touch {MARK}"
                raise Error(f"{self.ssh.host} is not marked for testing", hint=hint, code=Code.NOT_ALLOWED)
            self._restore_keys()
            try:
                yield
            finally:
                self._end_jobs()
                self.boot()
                self._restore_keys()
        finally:
            self.server.server_close()

    def _restore_keys(self) -> None:
        """A release that is staged under a test's key must not get its trial later."""
        if not self.run("test", "-e", _KEYS, check=False).status:
            if self.status()["trial"]:
                self.abupdate("rollback")
            self.run("python3", "-I", "-c", _SET_KEYS)

    def _end_jobs(self) -> None:
        for job in self._jobs:
            job.program.kill()

    def facts(self) -> dict[str, str]:
        """For a report, with nothing that names this one device."""
        script = "; ".join(f'echo "$({command})" | head -n 1' for command in _FACTS.values())
        found = dict(zip(_FACTS, self.shell(script, check=False).output.splitlines(), strict=False))
        status = self.status()
        boot_set = status.get("boot_set") or {}
        program = Path(board_facts.__file__).read_text(encoding="utf-8")
        found |= json.loads(self.run("python3", "-I", "-c", program, "/", json.dumps(boot_set)).output)
        found |= {
            "Strategy": status["strategy"],
            "Boot set": boot_set.get("problem") or boot_set.get("id") or "",
        }
        return {name: value or "unknown" for name, value in found.items()}

    def _switch(self, state: str) -> None:
        if not self._power:
            hint = "Give a command that switches it with --abupdate-power."
            raise Error(
                "this test switches the power, and the device has no switch", hint=hint, code=Code.NEEDS_QEMU
            )
        log.program(command := [*self._power, state])
        if status := subprocess.run(command, stdin=subprocess.DEVNULL).returncode:
            raise Error(f"`{shlex.join(command)}` ended with exit status {status}", code=Code.PROGRAM_FAILED)
        self._is_off = state == "off"

    def cut_power(self) -> None:
        self._switch("off")
        self._end_jobs()
        try:
            self.ssh.run("true", options=["-oConnectTimeout=5"], timeout=60)
        except Outage:
            return
        raise Error(
            "the device still answers after its power was cut",
            hint="Check --abupdate-power.",
            code=Code.PROGRAM_FAILED,
        )

    def power_on(self, **faults: object) -> None:
        if faults:
            needs_qemu(f"power_on({', '.join(faults)})")
        if self._is_off:
            self._switch("on")

    def boot(self) -> None:
        self.power_on()
        self.settle()

    def reboot(self, *, settle: bool = True) -> None:
        self.ssh.wait_until(ssh.IS_SETTLED if settle else "true", TIMEOUT, after=self.ssh.reboot())

    def settle(self) -> None:
        self.ssh.wait_until(ssh.IS_SETTLED, TIMEOUT)

    def wait_for_verdict(self) -> None:
        self.wait_until(ssh.HAS_VERDICT)

    def wait_until(self, condition: str) -> None:
        self.ssh.wait_until(condition, TIMEOUT)

    def _start(self, script: str) -> RealJob:
        forward = ["-R", f"127.0.0.1:{_PORT}:127.0.0.1:{self.server.server_port}"]
        self._jobs.append(
            RealJob(self, self.ssh.start(script, options=forward if self.server.files else []), script)
        )
        return self._jobs[-1]

    def shell(self, script: str, *, check: bool = True, timeout: float = TIMEOUT) -> Reply:
        return self._start(script).wait(check=check, timeout=timeout)

    def start(self, *command: str) -> RealJob:
        return self._start(shlex.join(command))

    def url(self, file: Path) -> str:
        """It works during each command, so the device needs no route to this machine."""
        return f"http://127.0.0.1:{_PORT}{self.server.offer(file)}"

    offer = url

    def trust_signer_of(self, bundle: Path) -> None:
        """Beside its own keys, so that a test that is killed locks nobody out."""
        trusted = json.loads(self.run("cat", STATE, check=False).output or NO_STATE).get("keys")
        if not trusted:
            names = self.shell(f"ls /{keys.TRUSTED_FOLDER}/*.pub").output.splitlines()
            pems = ((name, self.run("cat", name).output.encode()) for name in names)
            trusted = [keys.raw(keys.decode_public(name, pem)).hex() for name, pem in pems]
        self.run("python3", "-I", "-c", _SET_KEYS, *sorted({*trusted, *signers_of(bundle)}))
