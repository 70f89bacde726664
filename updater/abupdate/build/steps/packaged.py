"""Which files of a tree are exactly as Debian, or a package index, has published them."""

import base64
import csv
import hashlib
import os
from collections.abc import Collection, Iterator
from pathlib import Path

_DPKG = ("usr/lib/sysimage/dpkg/info", "var/lib/dpkg/info")


def _digest(path: Path, algorithm: str) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.new(algorithm, usedforsecurity=False)).digest()


def _lines(path: Path) -> list[str]:
    return os.fsdecode(path.read_bytes()).split("\n")


class Packaged:
    """`own` names the Debian packages that the project has made itself. They do not count."""

    def __init__(self, tree: Path, own: Collection[str] = ()) -> None:
        self._tree, self._own = tree, own
        self._sums: dict[Path, dict[str, str]] = {}

    def has(self, path: Path) -> bool:
        """Each folder above may have packages of its own, as a container's root and a venv do."""
        folders = (folder for folder in path.parents if folder.is_relative_to(self._tree))
        for folder in folders:
            if folder not in self._sums:
                self._sums[folder] = dict((*self._of_dpkg(folder), *self._of_pip(folder)))
            algorithm, _, known = self._sums[folder].get(str(path.relative_to(folder)), "").partition("=")
            if algorithm == "md5":
                return _digest(path, algorithm).hex() == known
            if algorithm == "sha256":
                return base64.urlsafe_b64encode(_digest(path, algorithm)).decode().rstrip("=") == known
        return False

    def of_system(self) -> Iterator[str]:
        """The files that Debian's packages have put into the tree itself."""
        return (name for name, _ in self._of_dpkg(self._tree))

    def _of_dpkg(self, root: Path) -> Iterator[tuple[str, str]]:
        for sums in (path for info in _DPKG for path in (root / info).glob("*.md5sums")):
            if sums.stem.partition(":")[0] not in self._own:
                for digest, _, name in (line.partition("  ") for line in _lines(sums)):
                    # An older package names /lib, which is a link into /usr.
                    merged = name.startswith(("bin/", "sbin/", "lib/")) and (root / "lib").is_symlink()
                    yield f"usr/{name}" if merged else name, f"md5={digest}"

    def _of_pip(self, site: Path) -> Iterator[tuple[str, str]]:
        for record in site.glob("*.dist-info/RECORD"):
            if not record.with_name("direct_url.json").exists():  # pip writes it for a folder, file or URL
                yield from ((row[0], row[1]) for row in csv.reader(_lines(record)) if row[1:])
