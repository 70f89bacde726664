"""A device in QEMU."""

import json
import shlex
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self

from abupdate.errors import Code, Error
from abupdate.host import tools
from abupdate.remote.ssh import HAS_VERDICT, IS_SETTLED, until
from abupdate.vm import boards, keyholders
from abupdate.vm.boards import Board
from abupdate.vm.commands import NO_STATE, STATE, Commands, signers_of
from abupdate.vm.firmware import Firmware
from abupdate.vm.guest_agent import TIMEOUT, GuestAgent, Interrupted, Job, Reply
from abupdate.vm.qemu import Qemu
from abupdate.vm.server import FileServer
from abupdate.vm.storage import Io, Storage

SERVER = "10.0.2.100"
# Passes each line of standard error to the agent's port as well.
_RELAY = r"""
{ { "$@" 2>&1 >&4; echo $? >status; } | while IFS= read -r line; do
    printf 'said %s\n' "$line" >&3
    printf '%s\n' "$line" >&2
done; } 4>&1
read -r status <status
exit "$status"
"""


def _memory_of(disk: Path) -> Path:
    return disk.absolute().with_suffix(".memory")


class Machine(Commands[Job]):
    """Runs on an overlay in `work`, so `disk`, which prepare_disk or export made, is never changed.

    With `write_log`, every write and flush to the disk is recorded in that file.
    `memory` is a size such as "1G"; the default is 512M. With `display`, it has a screen of 800 by 480.
    `forwards` has the guest's port for each port on the host's loopback, and `vnc` shows the display there.
    With `network`, the guest reaches all that the host does. With `reuse`, an overlay in `work` is kept.
    """

    emulated = True

    def __init__(
        self,
        disk: Path,
        work: Path,
        board: Board = Board.VIRT,
        *,
        console: Path | None = None,
        write_log: Path | None = None,
        memory: str | None = None,
        display: bool = False,
        cpus: int = 1,
        forwards: Mapping[int, int] | None = None,
        vnc: int | None = None,
        network: bool = False,
        reuse: bool = False,
    ) -> None:
        self._fittings, self._has_display = boards.fittings(board, memory, cpus, display=display), display
        self._fittings += ["-vnc", f"127.0.0.1:{vnc - 5900}"] if vnc else []
        self._network = f"restrict={'off' if network else 'on'},ipv6=off"
        self._network += "".join(
            f",hostfwd=tcp:127.0.0.1:{host}-:{guest}" for host, guest in (forwards or {}).items()
        )
        self._tools = tools.ensure()
        self._disk, self._work, self._board = disk.absolute(), work.absolute(), board
        work.mkdir(parents=True, exist_ok=True)
        log = write_log and write_log.absolute()
        self._storage = Storage(
            self._tools,
            self._disk,
            self._work,
            paths=board.paths,
            log=log,
            has_pci=not board.is_pi,
            reuse=reuse,
        )
        self.firmware = Firmware(self._tools, self._storage, self._work, pi4=board is Board.RASPI4B)
        self._holders = keyholders.KeyHolders(self._tools, self._work)
        self._holders.stick = not board.is_pi and keyholders.is_encrypted(self._tools, self._disk)
        self.console = console or self._work / "console.log"
        self.console.touch()
        self.link = GuestAgent(self._start_qemu, self._storage.renew_faults, self.console)
        self.boots = self.link.boots
        self.events = self.link.events  # QEMU's: RESET, WATCHDOG and so on
        self.server = FileServer()
        self.port = self.server.server_port  # on the loopback; where SERVER leads, from the next power-on

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        try:
            self.cut_power()
        finally:
            self._holders.stop()
            self.server.server_close()

    def _start_qemu(self, extra: Sequence[str]) -> Qemu:
        # Unless it is given the network, the guest can reach this one server, and nothing else.
        forward = f"tcp:{SERVER}:80-cmd:socat - TCP:127.0.0.1:{self.port}"
        arguments = [
            *("-netdev", f"user,id=net,{self._network},guestfwd={forward}"),
            *boards.arguments(self._board, self._tools, self._work, self.firmware),
            *self._storage.arguments(),
            *self._fittings,
            *extra,
        ]
        holders, sockets = self._holders.start()
        return Qemu(self._tools, [*arguments, *holders], self.console, sockets)

    def fit_key_holders(self, *, stick: bool = False, tpm: bool = False) -> None:
        """From the next boot on. A machine with an encrypted image starts with the stick."""
        self._holders.stick, self._holders.tpm = stick, tpm

    # Power.

    def power_on(
        self, *, read_only: bool = False, second_disk: Path | None = None, usb_disk: Path | None = None
    ) -> None:
        if self.link.qemu:
            raise Error("the machine is on already", hint="Call cut_power() first.", code=Code.VM_FAILED)
        self._storage.read_only, self._storage.second_disk = read_only, second_disk
        self._storage.choose_usb_disk(usb_disk)
        self.link.console = ""
        self.firmware.lose_power()
        self.link.on()

    def cut_power(self) -> None:
        self.link.off()

    def boot(self) -> None:
        self.power_on()
        self.settle()

    def reboot(self, *, settle: bool = True) -> None:
        self.link.request("systemctl reboot", "reboot")
        self.wait_for_event("RESET")
        if settle:
            self.settle()

    def export(self, path: Path) -> Path:
        """Cuts the power, and saves the card as an image."""
        self.cut_power()
        self._storage.export(path)
        return path

    def save(self, path: Path) -> Path:
        """Like export, but keeps the memory too, beside the image. A machine on that image can `resume`."""
        self.link.suspend(_memory_of(path))
        return self.export(path)

    def resume(self) -> None:
        """Goes on from where `save` stopped, which takes seconds where a boot takes a minute."""
        if self.link.qemu or self.link.boots or not _memory_of(self._disk).exists():
            raise Error(
                "this machine cannot resume",
                hint="That takes a new machine, on an image from save().",
                code=Code.VM_FAILED,
            )
        self.link.on(_memory_of(self._disk))

    def screenshot(self, path: Path) -> Path:
        """Saves what the display shows, as PNG, or as PPM if `path` ends in .ppm."""
        if not self._has_display:
            raise Error("this machine has no display", hint="Make it with display=True.", code=Code.VM_FAILED)
        path.parent.mkdir(parents=True, exist_ok=True)
        kind = "ppm" if path.suffix == ".ppm" else "png"
        self.link.powered().execute("screendump", {"filename": str(path.absolute()), "format": kind})
        return path

    # Faults. They can be set while the power is off, and last until they are taken back.

    def fail_io(self, *kinds: Io, offset: int | None = None) -> None:
        """Fails all reads, all writes or both; with `offset`, those that touch that byte of the disk."""
        self._storage.fail_io(self.link.qemu, kinds or ("read", "write"), offset)

    def heal_io(self) -> None:
        self._storage.fail_io(self.link.qemu, (), None)

    def pull_path(self, number: int) -> None:
        self._storage.pull_path(self.link.qemu, number)

    def restore_path(self, number: int) -> None:
        self._storage.restore_path(self.link.qemu, number)

    def insert_usb_disk(self, path: Path) -> None:
        """In place of the one that the machine was switched on with."""
        self._storage.insert_usb_disk(self.link.powered(), path)

    def pull_usb_disk(self) -> None:
        self._storage.pull_usb_disk(self.link.qemu)

    # Waiting.

    def settle(self) -> None:
        """Waits, through any resets, for a boot that has its health verdict and is no open trial."""
        deadline = time.monotonic() + TIMEOUT
        while True:
            try:
                job = self.link.request(until(IS_SETTLED), "settle", deadline - time.monotonic())
                if job.wait(check=False, timeout=deadline - time.monotonic()).status:
                    self.wait_for_event("RESET")  # a shutdown has killed it
                    continue
            except Interrupted:
                continue
            return

    def wait_for_verdict(self) -> None:
        """Waits for this boot's health checks, but not for a commit."""
        self.wait_until(HAS_VERDICT)

    def wait_until(self, condition: str) -> None:
        """Waits until a line of shell succeeds in the guest."""
        self.link.request(until(condition), condition).wait()

    def wait_for_download(self, size: int) -> None:
        """Waits until the server has sent `size` more bytes."""
        goal = self.server.bytes_sent + size
        self.link.wait("the download", lambda: self.server.bytes_sent >= goal)

    def wait_for_event(self, name: str) -> None:
        seen = len(self.events)
        self.link.wait(f"the event {name}", lambda: name in self.events[seen:])

    def wait_for_console(self, text: str) -> None:
        """Looks at what was printed since the power came on, or since the last text waited for."""
        self.link.wait(f"{text!r} on the console", lambda: text in self.link.console)
        self.link.console = self.link.console.partition(text)[2]

    def wait_for_writes(self, size: int = 1, *, beyond: int = 0) -> None:
        """Waits until the disk has taken `size` more bytes, and some write has gone beyond an offset."""

        def progress() -> tuple[int, int]:
            drives = [drive["stats"] for drive in self.link.powered().execute("query-blockstats")]
            return sum(s["wr_bytes"] for s in drives), max(s["wr_highest_offset"] for s in drives)

        goal = progress()[0] + size
        self.link.wait("writes to the disk", lambda: (now := progress())[0] >= goal and now[1] > beyond)

    # Commands, which run as root.

    def shell(self, script: str, *, check: bool = True, timeout: float = TIMEOUT) -> Reply:
        return self.link.request(script, script, timeout).wait(check=check, timeout=timeout)

    def start(self, *command: str) -> Job:
        """Starts a command, so that a fault can strike while it runs. One runs at a time."""
        return self.link.request(f"set -- {shlex.join(command)}; {_RELAY}", shlex.join(command))

    def offer(self, file: Path) -> str:
        """Returns the URL at which the guest finds a file."""
        return f"http://{SERVER}{self.server.offer(file)}"

    def url(self, file: Path) -> str:
        """Offers a file to the guest, and waits until its network is up."""
        self.run("/usr/lib/systemd/systemd-networkd-wait-online", "--any", "--ipv4", "--quiet")
        return self.offer(file)

    def trust_signer_of(self, bundle: Path) -> None:
        """Until its next commit, the device trusts whoever signed this bundle, and nobody else."""
        state = {
            **json.loads(self.run("cat", STATE, check=False).output or NO_STATE),
            "keys": signers_of(bundle),
        }
        self.run("sh", "-c", 'printf %s "$1" >"$2"', "sh", json.dumps(state), STATE)
