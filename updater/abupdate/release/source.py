"""Where a bundle's bytes come from."""

import os
import re
import stat
from pathlib import Path
from typing import Protocol

from abupdate.errors import Code, Error
from abupdate.net.settings import HttpSettings


class Source(Protocol):
    name: str  # safe to show
    remote: bool
    size: int | None  # a server tells it with its first answer, or never
    seeks: bool  # otherwise all that lies before an offset is sent too

    def read(self, offset: int, size: int, *, until: int = 0) -> bytes:
        """Gives fewer bytes only at the end. `until` says how far the caller will read on from here."""

    def beside(self, name: str) -> str:
        """The location of another file in the same folder."""

    def close(self) -> None: ...


class FileSource:
    remote, seeks = False, True

    def __init__(self, path: Path) -> None:
        self.name = str(path)
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise Error(
                f"{path} is not a file",
                hint="Name a bundle, a file that ends in .abu.",
                code=Code.INVALID_ARGUMENT,
            )
        self.size: int | None = status.st_size
        self._file = path.open("rb", buffering=0)

    def read(self, offset: int, size: int, *, until: int = 0) -> bytes:
        try:
            return os.pread(self._file.fileno(), size, offset)
        except OSError as error:
            error.filename = self.name
            raise

    def beside(self, name: str) -> str:
        return str(Path(self.name).parent / name)

    def close(self) -> None:
        self._file.close()


def is_web(location: str) -> bool:
    return location.lower().startswith(("http://", "https://"))


def open_source(location: str, link: HttpSettings) -> Source:
    scheme = re.match(r"([A-Za-z][A-Za-z0-9+.-]*)://", location)
    if not scheme:
        return FileSource(Path(location))
    if scheme[1].lower() == "file":
        from urllib.parse import unquote, urlsplit

        return FileSource(Path(unquote(urlsplit(location).path)))
    if is_web(location):
        from abupdate.net.web import WebSource

        return WebSource(location, link)
    raise Error(
        f"{scheme[1]}:// is not supported",
        hint="Give a path, or an http or https URL.",
        code=Code.INVALID_ARGUMENT,
    )
