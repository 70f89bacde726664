"""A folder on an SSH host. `ssh` itself logs in, once, so all of its configuration holds.

This speaks version 3 of SFTP to it. The program `sftp` would take names for patterns, and its listing has
no exact times, which the lock needs.
"""

import os
import stat
import struct
import subprocess
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from enum import IntEnum
from pathlib import Path, PurePosixPath

from abupdate import log, process
from abupdate.build.publishing.location import Location
from abupdate.build.publishing.server import Server, Stored
from abupdate.errors import Code, Error

# Much as `sftp` does, it switches off what a host's entry sets up for a shell.
_OPTIONS = ["-T", "-x", "-a", "-oRemoteCommand=none", "-oPermitLocalCommand=no", "-oClearAllForwardings=yes"]
_OPTIONS += ["-oControlMaster=no", "-oServerAliveInterval=30"]
# Every server takes blocks of this size. Many are under way at once, or the latency would set the speed.
_BLOCK, _AT_ONCE = 32768, 128
_LARGEST_PACKET = 1024**2
_FOR_READING, _FOR_WRITING = 0x01, 0x1A  # the second also creates and truncates
_NO_ATTRIBUTES = 0
_OK, _END_OF_FILE, _NO_SUCH_FILE = 0, 1, 2
_ATOMIC_RENAME = b"posix-rename@openssh.com"

_Field = int | bytes | tuple[int]  # 32 bits, a string, or 64 bits


class _Kind(IntEnum):
    INIT = 1
    OPEN = 3
    CLOSE = 4
    READ = 5
    WRITE = 6
    OPENDIR = 11
    READDIR = 12
    REMOVE = 13
    MKDIR = 14
    STAT = 17
    RENAME = 18
    STATUS = 101
    EXTENDED = 200


def _encode(field: _Field) -> bytes:
    if isinstance(field, bytes):
        return struct.pack(">I", len(field)) + field
    return struct.pack(">I", field) if isinstance(field, int) else struct.pack(">Q", *field)


class _Reply:
    def __init__(self, packet: bytes) -> None:
        self.rest = packet[1:]
        self.id = self.number()
        self.status = self.number() if packet[0] == _Kind.STATUS else _OK

    def _take(self, size: int) -> bytes:
        if size > len(self.rest):
            raise Error("the host's answer is not SFTP", hint="Try it with sftp.", code=Code.BAD_ANSWER)
        taken, self.rest = self.rest[:size], self.rest[size:]
        return taken

    def number(self, size: int = 4) -> int:
        return int.from_bytes(self._take(size))

    def string(self) -> bytes:
        return self._take(self.number())

    def attributes(self) -> tuple[int, Stored]:
        """The mode comes first. Flags tell which fields are there."""
        flags = self.number()
        size = self.number(8) if flags & 0x1 else 0
        self._take(8 if flags & 0x2 else 0)  # the owner
        mode = self.number() if flags & 0x4 else stat.S_IFREG
        _, changed = (self.number(), self.number()) if flags & 0x8 else (0, 0)
        for _ in range(2 * self.number() if flags & 0x8000_0000 else 0):
            self.string()
        return mode, Stored(size, changed)


class _Session:
    """One login."""

    def __init__(self, location: Location) -> None:
        self._name, self._turn = location.name, threading.Lock()
        self.has_ended = False
        user, _, address = location.host.rpartition("@")
        host, port = (address, "") if address[-1] == "]" or ":" not in address else address.rsplit(":", 1)
        login = [*(["-l", user] if user else []), *(["-p", port] if port else [])]
        command = ["ssh", *_OPTIONS, *login, "-s", "--", host.strip("[]"), "sftp"]
        with ExitStack() as stack:
            self._errors = stack.enter_context(tempfile.TemporaryFile())
            self._ssh = stack.enter_context(process.connected(*command, errors=self._errors))
            self._write(bytes([_Kind.INIT]) + _encode(3))
            self.renames_atomically = _ATOMIC_RENAME in self._read().rest
            self._stack = stack.pop_all()

    def close(self) -> None:
        self.has_ended = True
        self._stack.close()

    def _lost(self) -> Error:
        with log.ignoring("waiting for ssh", subprocess.TimeoutExpired):
            self._ssh.wait(5)
        self._errors.seek(0)
        cause = process.failure("ssh", self._ssh.returncode or 0, self._errors.read())
        hint = "Check that 'sftp' can log in to that host, and that the host is in known_hosts."
        return Error(f"{self._name}: {cause}", hint=hint, code=Code.UNREACHABLE)

    def _write(self, *packets: bytes) -> None:
        assert self._ssh.stdin
        try:
            self._ssh.stdin.write(b"".join(map(_encode, packets)))
            self._ssh.stdin.flush()
        except BrokenPipeError:
            raise self._lost() from None

    def _read(self) -> _Reply:
        assert self._ssh.stdout
        if (size := int.from_bytes(self._ssh.stdout.read(4))) > _LARGEST_PACKET:
            hint = "The login shell on that host must print nothing."
            raise Error(f"{self._name}: the host's answer is not SFTP", hint=hint, code=Code.BAD_ANSWER)
        if not size or len(packet := self._ssh.stdout.read(size)) < size:
            raise self._lost()
        return _Reply(packet)

    def exchange(self, kind: _Kind, requests: Sequence[Sequence[_Field]]) -> list[_Reply]:
        """Sends all the requests before it reads a reply."""
        packets = [bytes([kind]) + b"".join(map(_encode, (n, *fields))) for n, fields in enumerate(requests)]
        with self._turn:
            if self.has_ended:
                hint = "Run the command again."
                raise Error(f"{self._name}: the connection has ended", hint=hint, code=Code.UNREACHABLE)
            try:
                self._write(*packets)
                return sorted((self._read() for _ in packets), key=lambda reply: reply.id)
            except BaseException:
                self.close()  # a later request would get the replies that are still to come
                raise

    def check(self, reply: _Reply, path: bytes) -> _Reply:
        if reply.status != _OK:
            reason = reply.string().decode(errors="replace") if reply.rest else f"status {reply.status}"
            hint = "Check the path, the login's rights, and the free space on that host."
            raise Error(f"{self._name}: {os.fsdecode(path)}: {reason}", hint=hint, code=Code.REFUSED)
        return reply

    def ask(self, kind: _Kind, *fields: _Field) -> _Reply:
        return self.exchange(kind, [fields])[0]

    @contextmanager
    def handle(self, opening: _Reply, path: bytes) -> Iterator[bytes]:
        handle = self.check(opening, path).string()
        try:
            yield handle
        except Error:
            with log.ignoring("closing a file on the host"):
                self.ask(_Kind.CLOSE, handle)
            raise
        self.check(self.ask(_Kind.CLOSE, handle), path)


class Sftp(Server):
    def __init__(self, location: Location) -> None:
        self.name, self._location = location.name, location
        first, _, rest = location.path.partition("/")
        # A path that is not absolute starts in the home folder.
        self._folder = PurePosixPath(
            rest.lstrip("/") if first == "~" else location.path and f"/{location.path}"
        )
        self._session: _Session | None = None
        self._connecting, self._login_has_failed = threading.Lock(), False

    def _connect(self) -> _Session:
        """Logs in again if the connection has ended, so that the lock can still be deleted."""
        with self._connecting:
            if self._login_has_failed:  # another attempt would prompt again, and count towards a ban
                hint = "Run the command again."
                raise Error(f"{self.name}: the login has failed", hint=hint, code=Code.UNREACHABLE)
            if not self._session or self._session.has_ended:
                self._login_has_failed = True
                self._session = _Session(self._location)
                self._login_has_failed = False
            return self._session

    def close(self) -> None:
        if self._session:
            self._session.close()

    def _path(self, name: str = "") -> bytes:
        return os.fsencode(self._folder / name)

    def list(self) -> dict[str, Stored]:
        session, path = self._connect(), self._path()
        files: dict[str, Stored] = {}
        if (opening := session.ask(_Kind.OPENDIR, path)).status == _NO_SUCH_FILE:
            return files
        with session.handle(opening, path) as handle:
            while (reply := session.ask(_Kind.READDIR, handle)).status != _END_OF_FILE:
                for _ in range(session.check(reply, path).number()):
                    name, _line, (mode, stored) = (
                        os.fsdecode(reply.string()),
                        reply.string(),
                        reply.attributes(),
                    )
                    if (
                        stat.S_ISLNK(mode)
                        and not (target := session.ask(_Kind.STAT, self._path(name))).status
                    ):
                        mode, stored = target.attributes()
                    if stat.S_ISREG(mode) and "/" not in name:
                        files[name] = stored
        return files

    def download(self, name: str, path: Path) -> None:
        session, source = self._connect(), self._path(name)
        opening = session.ask(_Kind.OPEN, source, _FOR_READING, _NO_ATTRIBUTES)
        with session.handle(opening, source) as handle, path.open("wb") as file:
            while True:
                requests = [(handle, (file.tell() + n * _BLOCK,), _BLOCK) for n in range(_AT_ONCE)]
                for reply in session.exchange(_Kind.READ, requests):
                    if reply.status == _END_OF_FILE or not (data := session.check(reply, source).string()):
                        return
                    if file.write(data) < _BLOCK:
                        break  # the next block would leave a gap

    def upload(self, path: Path, name: str, *, caching: str) -> None:
        session, target = self._connect(), self._path(name)
        if (opening := session.ask(_Kind.OPEN, target, _FOR_WRITING, _NO_ATTRIBUTES)).status == _NO_SUCH_FILE:
            for folder in (*reversed(self._folder.parents), self._folder):
                if session.ask(_Kind.STAT, os.fsencode(folder)).status == _NO_SUCH_FILE:
                    made = session.ask(_Kind.MKDIR, os.fsencode(folder), _NO_ATTRIBUTES)
                    if session.ask(_Kind.STAT, os.fsencode(folder)).status:  # another job may have made it
                        session.check(made, os.fsencode(folder))
            opening = session.ask(_Kind.OPEN, target, _FOR_WRITING, _NO_ATTRIBUTES)
        with session.handle(opening, target) as handle, path.open("rb") as file:
            while data := file.read(_BLOCK * _AT_ONCE):
                start = file.tell() - len(data)
                requests = [(handle, (start + n,), data[n : n + _BLOCK]) for n in range(0, len(data), _BLOCK)]
                for reply in session.exchange(_Kind.WRITE, requests):
                    session.check(reply, target)

    def replace(self, path: Path, name: str, *, caching: str) -> None:
        self.upload(path, draft := f".{name}.part", caching=caching)
        session, paths = self._connect(), (self._path(draft), self._path(name))
        if session.renames_atomically:
            session.check(session.ask(_Kind.EXTENDED, _ATOMIC_RENAME, *paths), paths[1])
        else:
            # Some servers replace a file so. Deleting it first could leave the channel without an index.
            session.check(session.ask(_Kind.RENAME, *paths), paths[1])

    def delete(self, name: str) -> None:
        session = self._connect()
        if (reply := session.ask(_Kind.REMOVE, self._path(name))).status != _NO_SUCH_FILE:
            session.check(reply, self._path(name))
