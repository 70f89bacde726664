"""What publishing, and reading reports, need of a folder on a server, whichever protocol reaches it."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple


class Stored(NamedTuple):
    size: int
    time: float  # by the server's clock
    tag: str = ""  # changes with the content, if the server has such a thing


class Server(ABC):
    """Two threads may use it at once, since one of them renews the lock."""

    name: str  # safe to show

    @abstractmethod
    def list(self) -> dict[str, Stored]:
        """The files directly in the folder. There are none if it does not exist."""

    @abstractmethod
    def download(self, name: str, path: Path) -> None: ...

    @abstractmethod
    def read(self, names: Sequence[str], limit: int) -> Iterator[tuple[str, bytes]]:
        """At most `limit` bytes of each of many small files. One that is gone is left out."""

    def is_public(self, name: str | None) -> bool:
        """Whether the folder can be listed, or this file read, without a login. False if nobody can tell."""
        return False

    @abstractmethod
    def upload(self, path: Path, name: str, *, caching: str) -> None:
        """`caching` is the Cache-Control header, for a server that stores one."""

    def replace(self, path: Path, name: str, *, caching: str) -> None:
        """Uploads so that nobody reads half of the file, as any upload to a bucket does."""
        self.upload(path, name, caching=caching)

    @abstractmethod
    def delete(self, name: str) -> None: ...

    def close(self) -> None:  # noqa: B027
        """Ends the connection, if there is one."""
