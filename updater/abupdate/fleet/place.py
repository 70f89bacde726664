"""Where the reports lie, or the channels: a folder on this machine, or on a server."""

import os
import posixpath
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Protocol

from abupdate.errors import Code, Error
from abupdate.fleet.states import Channels, Published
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
    if not location.is_remote(text):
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


def check_is_outside(text: str, channel_place: str | None) -> None:
    """Refuses a place or a file inside the channels' folder, which everyone may read."""
    own = identity(text)
    if not channel_place or not own.startswith(identity(channel_place)):
        around = () if location.is_remote(text) else (Path(own), *Path(own).parents)
        channel_place = next((str(folder) for folder in around if _holds_a_channel(folder)), None)
    if channel_place:
        problem = f"{text} lies inside {channel_place}, the folder from which devices take their updates"
        raise Error(problem, hint=_ELSEWHERE, code=Code.NOT_ALLOWED)


def at(text: str, channel_place: str | None) -> Place:
    if not text:
        raise Error("--reports names no place", hint="Name a folder or a URL.", code=Code.INVALID_ARGUMENT)
    location.is_remote(text, "--reports")  # for the option's name in its refusal
    check_is_outside(text, channel_place)
    return opened(text)


def opened(text: str) -> Place:
    if not location.is_remote(text):
        return _Folder(text)
    from abupdate.publish.remote import server_at

    return server_at(text)


def check_is_private(place: Place, sample: str | None) -> None:
    if place.is_public(sample):
        raise Error(f"anyone can read {place.name}, without a login", hint=_ELSEWHERE, code=Code.NOT_ALLOWED)


def channels(text: str, only: str | None) -> Channels:
    """The indexes are only shown, so any signer will do."""
    with closing(opened(text)) as place:
        files = {name: stored for name, stored in place.list().items() if name.endswith(channel.SUFFIX)}
        names = [name for name in files if only in (None, name.removesuffix(channel.SUFFIX))]
        if not names:
            problem = f"{place.name} has no channel {only or ''}".strip()
            raise Error(problem, hint="Check --to and --channel.", code=Code.NOT_FOUND)
        found = {}
        for name, data in place.read(names, channel.MAX_SIZE):
            index = channel.decode(f"{place.name}/{name}", data, None, name.removesuffix(channel.SUFFIX))
            found[index.channel, index.compatible] = Published(index, files[name].time)
        return found
