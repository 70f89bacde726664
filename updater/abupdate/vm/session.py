"""`abupdate vm`: a machine for a person, which resumes where it has booted before."""

import os
import shlex
import shutil
import socket
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from abupdate import locking, progress
from abupdate.build.project import devkey
from abupdate.errors import Code, Error
from abupdate.host import cache, caller, tools
from abupdate.process import run
from abupdate.remote import ssh
from abupdate.vm import terminal
from abupdate.vm.boards import Board
from abupdate.vm.disk import prepare_disk
from abupdate.vm.guest_agent import Job
from abupdate.vm.machine import SERVER, Machine

_CARD, _KEPT = "card.img", ".abupdate/vm"
_FIRST_BOOTS = 2  # kept in the cache; each takes about a gigabyte
_APP_PORT = 8080
# What the first push would have to wait for is done before the boot is saved.
_WARM_UP = "; systemctl start ssh.service; /usr/lib/openssh/sshd-session -V; abupdate boot receive-push"
_SETTINGS = "/etc/abupdate/abupdate.conf"


@dataclass(frozen=True, kw_only=True)
class Options:
    image: Path
    project: Path | None
    board: Board
    offers: Sequence[Path]
    channel: Path | None
    reports: Path | None
    forwards: Mapping[int, int]
    memory: str | None
    cpus: int
    display: bool
    network: bool
    keep: bool
    fresh: bool

    @property
    def memory_file(self) -> str:
        """A machine can resume only with the hardware that it had."""
        hardware = self.board, self.memory, self.cpus, self.display, self.network
        return f"{cache.key(repr(hardware), tools.ensure().tree.name, Path(__file__).parent)}.memory"


def _is_free(port: int) -> bool:
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError:
        return False
    return True


def _free_port(first: int, taken: Mapping[int, int]) -> int:
    return next(port for port in range(first, 65536) if port not in taken and _is_free(port))


def _forwards(options: Options) -> dict[int, int]:
    """SSH and the templates' port are always forwarded."""
    forwards = dict(options.forwards)
    if options.board.is_pi:
        if forwards or options.channel or options.reports:
            raise Error(
                f"{options.board.value} has no network", hint="Use --board virt.", code=Code.INVALID_ARGUMENT
            )
        return {}
    if busy := [port for port in forwards if not _is_free(port)]:
        raise Error(
            f"port {busy[0]} is in use", hint="Choose another, as in --forward 9090:8080.", code=Code.BUSY
        )
    for guest, host in ((22, 2222), (_APP_PORT, _APP_PORT)):
        if guest not in forwards.values():
            forwards[_free_port(host, forwards)] = guest
    return forwards


def _ssh_key(private: Path) -> Path:
    if not (key := private / "ssh-key").exists():
        run(*tools.ensure().command("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-C", "vm", "-f", key))
    caller.give(private, *private.glob("ssh-key*"), *private.glob(".gitignore"))
    return key


@contextmanager
def _ssh_config(path: Path, key: Path, port: int) -> Iterator[None]:
    quoted = str(key).replace("\\", "\\\\").replace('"', '\\"').replace("%", "%%")
    lines = [
        *(
            "HostName 127.0.0.1",
            f"Port {port}",
            "User root",
            f'IdentityFile "{quoted}"',
            "IdentitiesOnly yes",
        ),
        # Each new machine has another host key, and the port is on the loopback.
        *("UserKnownHostsFile /dev/null", "StrictHostKeyChecking no", "LogLevel ERROR"),
        "KexAlgorithms curve25519-sha256",  # the default takes an emulated CPU seconds
    ]
    path.write_text(f"Host {ssh.VM}\n" + "".join(f"    {line}\n" for line in lines))
    caller.give(path)
    try:
        yield
    finally:
        path.unlink(missing_ok=True)


def _prepare(image: Path, folder: Path, key: Path) -> None:
    credentials = {**terminal.AUTOLOGIN, "ssh.authorized_keys.root": key.with_suffix(".pub").read_text()}
    folder.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as draft:
        prepare_disk(image, Path(draft, _CARD), credentials=credentials).rename(folder / _CARD)


def _claim(stack: ExitStack, folder: Path) -> bool:
    fd = os.open(folder, os.O_RDONLY)
    stack.callback(os.close, fd)
    return locking.acquire(fd, timeout=0)


def _first_boot(options: Options, key: Path) -> Path:
    """The cache's folder for this image: its card and, once it has booted, the state after that."""
    status = options.image.stat() if options.image.exists() else None
    facts = options.image.resolve(), status and (status.st_size, status.st_mtime_ns)
    folder = cache.folder("first-boots") / cache.key(
        repr(facts), key.with_suffix(".pub"), Path(__file__).parent
    )
    with cache.locked("first-boots"):
        if not (folder / _CARD).exists():
            _prepare(options.image, folder, key)
        os.utime(folder)
        for stale in sorted(folder.parent.iterdir(), key=lambda path: -path.stat().st_mtime)[_FIRST_BOOTS:]:
            cache.discard(stale)
    return folder


def _adding(*settings: str) -> str:
    """A script that adds these lines to the guest's settings, unless a kept machine has the last already."""
    add = f"mkdir -p /etc/abupdate; printf '%s\\n' {shlex.join(['', *settings])} >>{_SETTINGS}"
    return f"grep -qsxF {shlex.quote(settings[-1])} {_SETTINGS} || {{ {add}; }}"


class _Host:
    """Does for the guest what has to wait until it is up."""

    def __init__(self, machine: Machine, options: Options, work: Path, save_to: Path | None) -> None:
        self._machine, self._options, self._work, self._save_to = machine, options, work, save_to
        self._job: Job | None = None
        self._is_set_up = False

    def tick(self, typed: bool) -> None:
        link = self._machine.link
        if self._is_set_up or not link.listening:
            return
        if not self._job or link.job is not self._job:  # a reset ends a job
            script = ssh.until(ssh.HAS_VERDICT) + (_WARM_UP if self._save_to else "")
            self._job = link.request(script, "the verdict")
        elif self._job.reply:
            if self._save_to and not typed and len(self._machine.boots) == 1:
                self._save(self._save_to)
            self._set_up()

    def _save(self, target: Path) -> None:
        link = self._machine.link
        link.suspend(memory := self._work / self._options.memory_file)
        with cache.locked("first-boots"), tempfile.TemporaryDirectory(dir=target.parent) as draft:
            run("cp", "-RT", "--reflink=auto", "--", self._work, Path(draft, "state"))
            Path(draft, "state", _CARD).unlink()
            shutil.rmtree(target, ignore_errors=True)
            Path(draft, "state").rename(target)
        memory.unlink()
        link.powered().execute("cont")
        link.console += "\r\nThis boot is saved, so the next start takes seconds.\r\n"
        link.powered().send("console", b"\r")

    def _set_up(self) -> None:
        steps = [f"date --set=@{time.time():.0f}"]  # it stood still while the machine was saved
        if channel := self._options.channel:
            url = f"{self._machine.offer(channel.resolve().parent)}/{quote(channel.name)}"
            steps.append(_adding("HawkBit=", f"Channel={url}"))
        if reports := self._options.reports:
            steps.append(
                _adding(f"ReportTo=http://{SERVER}{self._machine.server.collect(reports.resolve())}")
            )
            steps.append("systemctl start --no-block abupdate-report.service")
        self._machine.link.request("; ".join(steps), "setting up")
        self._is_set_up = True


def attend(options: Options, keyboard: int, screen: int) -> None:
    forwards = _forwards(options)
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=cache.folder("vm"))))
        if options.reports and not options.reports.is_dir():
            options.reports.mkdir(0o700)
            caller.give(options.reports)
        private = devkey.folder(options.project.absolute()) if options.project else cache.folder("vm-login")
        key, save_to, is_only = _ssh_key(private), None, _claim(stack, private)
        if options.keep:
            work = _kept(options, key, is_only=is_only)
        else:
            work, first = scratch, _first_boot(options, key)
            saved = first / Path(options.memory_file).stem
            with cache.locked("first-boots"):
                (work / _CARD).hardlink_to(first / _CARD)  # another machine may clear the cache
                if saved.exists() and not options.fresh:
                    run("cp", "-RT", "--reflink=auto", "--", saved, work)
                elif not options.board.is_pi:
                    save_to = saved
        vnc = _free_port(5900, forwards) if options.display else None
        machine = stack.enter_context(_machine(options, work, forwards, vnc))
        if forwards and is_only:
            port = next(host for host, guest in forwards.items() if guest == 22)
            stack.enter_context(_ssh_config(config := private / ssh.VM_CONFIG.name, key, port))
            progress.say(f"To log in: ssh -F {shlex.quote(os.path.relpath(config))} {ssh.VM}")
        _announce(machine, options, forwards, vnc)
        _start(machine, options, work)
        terminal.attend(machine, keyboard, screen, _Host(machine, options, work, save_to).tick)
        if options.keep and "SHUTDOWN" not in machine.events and not options.board.is_pi:
            machine.link.suspend(draft := work / "memory.part")
            machine.cut_power()
            draft.rename(work / options.memory_file)


def _machine(options: Options, work: Path, forwards: Mapping[int, int], vnc: int | None) -> Machine:
    (log := cache.folder("logs") / "vm.log").unlink(missing_ok=True)
    return Machine(
        work / _CARD,
        work,
        options.board,
        console=log,
        memory=options.memory,
        display=options.display,
        cpus=options.cpus,
        forwards=forwards,
        vnc=vnc,
        network=options.network,
        reuse=True,
    )


def _announce(machine: Machine, options: Options, forwards: Mapping[int, int], vnc: int | None) -> None:
    for host, guest in forwards.items():
        if guest != 22:
            progress.say(f"The guest's port {guest} is http://127.0.0.1:{host}/")
    if vnc:
        progress.say(f"A VNC viewer shows the display on 127.0.0.1:{vnc}")
    for file in options.offers:
        progress.say(f"The guest finds {file} at {machine.offer(file.absolute())}")


def _start(machine: Machine, options: Options, work: Path) -> None:
    what = "the kept machine" if options.keep else f"a copy of {options.image}"
    what += f". To leave, run poweroff or press {terminal.QUIT_KEY}."
    memory = work / options.memory_file
    resumes = memory.exists()
    if resumes:
        progress.say(f"Resuming {what}")
        memory = memory.rename(work / "resumed.memory")  # it will not match the disk for long
        machine.link.on(memory)
        machine.link.powered().send("console", b"\r")
    for stale in work.glob("*.memory"):
        stale.unlink()
    if not resumes:
        progress.say(f"Booting {what}")
        machine.power_on()


def _kept(options: Options, key: Path, *, is_only: bool) -> Path:
    if not options.project:
        raise Error(
            "--keep needs a project", hint="Run it in the project's folder.", code=Code.INVALID_ARGUMENT
        )
    if not is_only:
        raise Error("the project's VM is running already", hint="Leave that one first.", code=Code.BUSY)
    folder = options.project.absolute() / _KEPT
    if options.fresh:
        shutil.rmtree(folder, ignore_errors=True)
    if (folder / _CARD).exists():
        progress.say(f"Using the disk in {_KEPT}. To start from {options.image} again, add --fresh.")
    else:
        _prepare(options.image, folder, key)
    return folder
