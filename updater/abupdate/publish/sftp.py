"""A folder on an SSH host. `ssh` itself logs in, once, so all of its configuration holds.

Paramiko speaks SFTP through it. The program `sftp` would take names for patterns, and lists no exact times.
"""

import socket
import stat
import subprocess
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path, PurePosixPath

import paramiko

from abupdate import process
from abupdate.errors import Code, Error
from abupdate.publish.location import Location
from abupdate.publish.server import Server, Stored

# Much as `sftp` does, it switches off what a host's entry sets up for a shell.
_OPTIONS = ["-T", "-x", "-a", "-oRemoteCommand=none", "-oPermitLocalCommand=no", "-oClearAllForwardings=yes"]
_OPTIONS += ["-oControlMaster=no", "-oServerAliveInterval=30"]


class _Link(socket.socket):
    """With what Paramiko asks of one of its own channels."""

    def get_name(self) -> str:
        return "ssh"

    def recv_ready(self) -> bool:
        return False


class Sftp(Server):
    def __init__(self, location: Location) -> None:
        self.name, self._host = location.name, location.host
        first, _, rest = location.path.partition("/")
        # A path that is not absolute starts in the home folder.
        self._folder = PurePosixPath(
            rest.lstrip("/") if first == "~" else location.path and f"/{location.path}"
        )
        self._turn, self._stack = threading.Lock(), ExitStack()
        self._client: paramiko.SFTPClient | None = None
        self._failure: Error | None = None  # a further login would prompt again, and count towards a ban

    def _log_in(self) -> paramiko.SFTPClient:
        user, _, address = self._host.rpartition("@")
        host, port = (address, "") if address[-1] == "]" or ":" not in address else address.rsplit(":", 1)
        login = [*(["-l", user] if user else []), *(["-p", port] if port else [])]
        command = ["ssh", *_OPTIONS, *login, "-s", "--", host.strip("[]"), "sftp"]
        self._errors = self._stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        ours, theirs = socket.socketpair()
        with theirs:
            self._ssh = self._stack.enter_context(
                process.connected(*command, link=theirs.fileno(), errors=self._errors)
            )
        return paramiko.SFTPClient(self._stack.enter_context(_Link(fileno=ours.detach())))

    @contextmanager
    def _session(self, name: str = "") -> Iterator[tuple[paramiko.SFTPClient, str]]:
        """With the path of that file. It logs in again after a signal, so that the lock can be deleted."""
        with self._turn:
            if self._failure:
                raise self._failure
            try:
                self._client = self._client or self._log_in()
                yield self._client, str(self._folder / name)
            except (paramiko.SSHException, paramiko.SFTPError, EOFError, ConnectionError) as error:
                with suppress(subprocess.TimeoutExpired):
                    self._ssh.wait(5)
                self._errors.seek(0)
                cause = process.failure(
                    "ssh", self._ssh.returncode or 0, self._errors.read() or str(error).encode()
                )
                hint = "Check that 'sftp' can log in to that host, and that the host is in known_hosts."
                self._failure = Error(f"{self.name}: {cause}", hint=hint, code=Code.UNREACHABLE)
                raise self._failure from None
            except OSError as error:
                hint = "Check the path, the login's rights, and the free space on that host."
                cause_text = f"{self._folder / name}: {error.strerror or error}"
                raise Error(f"{self.name}: {cause_text}", hint=hint, code=Code.REFUSED) from None
            except BaseException:
                self.close()  # a later request would get the replies that are still to come
                raise

    def close(self) -> None:
        self._client = None
        self._stack.close()

    def list(self) -> dict[str, Stored]:
        files = {}
        with self._session() as (client, folder), suppress(FileNotFoundError):
            for item in client.listdir_attr(folder):
                name = item.filename
                with suppress(FileNotFoundError):
                    item = client.stat(f"{folder}/{name}") if stat.S_ISLNK(item.st_mode or 0) else item
                if stat.S_ISREG(item.st_mode or 0) and "/" not in name:
                    files[name] = Stored(item.st_size or 0, item.st_mtime or 0)
        return files

    def download(self, name: str, path: Path) -> None:
        with self._session(name) as (client, source):
            client.get(source, path)

    def read(self, names: Sequence[str], limit: int) -> Iterator[tuple[str, bytes]]:
        for name in names:
            data = None
            with (
                self._session(name) as (client, path),
                suppress(FileNotFoundError),
                client.open(path) as file,
            ):
                data = file.read(limit)
            if data is not None:
                yield name, data

    def upload(self, path: Path, name: str, *, caching: str) -> None:
        with self._session(name) as (client, target):
            try:
                client.put(path, target)
            except FileNotFoundError:
                for folder in (*reversed(self._folder.parents), self._folder):
                    with suppress(OSError):  # it is there, or else the second attempt fails
                        client.mkdir(str(folder))
                client.put(path, target)

    def replace(self, path: Path, name: str, *, caching: str) -> None:
        self.upload(path, draft := f".{name}.part", caching=caching)
        with self._session(name) as (client, target):
            try:
                client.posix_rename(str(self._folder / draft), target)
            except OSError:
                # Some servers replace a file so. Deleting it first could lose the index.
                client.rename(str(self._folder / draft), target)

    def delete(self, name: str) -> None:
        with self._session(name) as (client, path), suppress(FileNotFoundError):
            client.remove(path)
