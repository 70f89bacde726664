"""Where the reports lie: a folder on this machine, or on a server."""

import os
import posixpath
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from abupdate.errors import Code, Error
from abupdate.publish import location
from abupdate.publish.server import Stored
from abupdate.release import channel

_ELSEWHERE = "Reports tell who runs what, and where. Keep them in a private bucket or folder of their own."


class Place(Protocol):
    """The part of a `Server` that only reads."""

    name: str

    def list(self) -> dict[str, Stored]: ...

    def read(self, names: Sequence[str], limit: int) -> Iterator[tuple[str, bytes]]: ...

    def is_public(self, name: str | None) -> bool: ...

    def close(self) -> None: ...


class _Folder:
    """Whoever can write there may have left a link or a pipe, so only regular files are read."""

    def __init__(self, path: str) -> None:
        self.name, self._fd = path, os.open(path, os.O_RDONLY | os.O_DIRECTORY)

    def list(self) -> dict[str, Stored]:
        files = {}
        with os.scandir(self._fd) as entries:
            for entry in entries:
                try:
                    if entry.is_file(follow_symlinks=False):
                        found = entry.stat(follow_symlinks=False)
                        files[entry.name] = Stored(found.st_size, found.st_mtime, str(found.st_ctime_ns))
                except FileNotFoundError:
                    continue
        return files

    def read(self, names: Sequence[str], limit: int) -> Iterator[tuple[str, bytes]]:
        for name in names:
            try:
                fd = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=self._fd)
            except FileNotFoundError:
                continue
            with open(fd, "rb") as file:
                yield name, file.read(limit) or b""

    def is_public(self, name: str | None) -> bool:
        return False

    def close(self) -> None:
        os.close(self._fd)


def identity(text: str) -> str:
    """The same for two ways to write one place. It ends with a slash, so what lies inside starts with it."""
    if not location.is_remote(text, "--reports"):
        return f"{Path(text).resolve()}/".replace("//", "/")
    _, scheme, host, path = location.parse(text, "read reports from")
    if scheme == "ssh":
        host = host.rpartition("@")[2].lower().removesuffix(":22")
    elif scheme == "s3":
        host += f"@{os.environ.get('AWS_ENDPOINT_URL_S3') or os.environ.get('AWS_ENDPOINT_URL', '')}"
    return f"{scheme}://{host}{posixpath.normpath('/' + path.lstrip('/')).rstrip('/')}/"


def _holds_a_channel(folder: Path) -> bool:
    for path in folder.glob(f"*{channel.SUFFIX}"):
        with suppress(OSError):
            if path.is_file():
                with path.open("rb") as file:
                    if file.read(17) == b"abupdate-channel ":
                        return True
    return False


def at(text: str, channel_place: str | None) -> Place:
    """Refuses one that lies inside the channels' folder, which everyone may read."""
    if not text:
        raise Error("--reports names no place", hint="Name a folder or a URL.", code=Code.INVALID_ARGUMENT)
    own, is_remote = identity(text), location.is_remote(text)
    if not channel_place or not own.startswith(identity(channel_place)):
        around = () if is_remote else (Path(own), *Path(own).parents)
        channel_place = next((str(folder) for folder in around if _holds_a_channel(folder)), None)
    if channel_place:
        problem = f"{text} lies inside {channel_place}, the folder from which devices take their updates"
        raise Error(problem, hint=_ELSEWHERE, code=Code.NOT_ALLOWED)
    if not is_remote:
        return _Folder(text)
    from abupdate.publish.remote import server_at

    return server_at(text)


def check_is_private(place: Place, sample: str | None) -> None:
    if place.is_public(sample):
        raise Error(f"anyone can read {place.name}, without a login", hint=_ELSEWHERE, code=Code.NOT_ALLOWED)
