"""Reading the indexes that apt has fetched and verified."""

import re
import time
from collections.abc import Collection, Iterator
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import NamedTuple

DEBIAN, SECURITY, OTHER = (
    "debian",
    "debian-security",
    "other",
)  # the first two are the snapshot service's names
DATE = "%Y%m%dT%H%M%SZ"

Fields = dict[str, str]


class File(NamedTuple):
    """A file of an archive. The lock file has it as these five words."""

    sha256: str
    date: str  # of the archive, when it had the file
    archive: str
    suite: str
    path: str

    def __str__(self) -> str:
        return " ".join(self)

    @classmethod
    def decode(cls, text: str) -> "File":
        if not re.fullmatch(r"[0-9a-f]{64} \d{8}T\d{6}Z [a-z-]+ \w[\w.+-]* \S*\w", text):
            raise ValueError(f"{text!r} is not a hash, a date, an archive, a suite and a path")
        file = cls(*text.split())
        time.strptime(file.date, DATE)
        return file

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]


Files = dict[str, File]


def fields_of(stanza: str) -> Fields:
    return {name: value.strip() for name, value in re.findall(r"^([\w-]+):(.*(?:\n[ \t].*)*)", stanza, re.M)}


def _origin(index: Path) -> tuple[str, str, str]:
    """The date, the archive and the suite. apt names an index, and its Release file, after their URLs."""
    releases = {re.sub("(In)?Release$", "", path.name): path for path in index.parent.glob("*Release")}
    above = max((start for start in releases if index.name.startswith(start)), key=len, default=None)
    fields = fields_of(releases[above].read_text(errors="replace")) if above else {}
    date = parsedate_to_datetime(fields["Date"]).utctimetuple() if "Date" in fields else time.gmtime()
    archive = OTHER
    if fields.get("Origin", "").startswith("Debian"):
        archive = SECURITY if fields.get("Label") == "Debian-Security" else DEBIAN
    suite = re.sub(r"[^\w.+-]", "-", fields.get("Codename") or fields.get("Suite") or "flat")
    return time.strftime(DATE, date), archive, suite


def _stanzas(lists: Path, kind: str, names: Collection[str]) -> Iterator[tuple[Fields, tuple[str, str, str]]]:
    for index in sorted(lists.glob(f"*_{kind}")):
        origin = _origin(index)
        for stanza in index.read_text(errors="replace").split("\n\n"):
            if (name := re.search(r"^Package: *(\S+)", stanza, re.M)) and name[1] in names:
                yield fields_of(stanza), origin


def binaries(lists: Path, names: Collection[str]) -> Iterator[tuple[str, str, File]]:
    """The name, the version and the file of each package of these names."""
    for fields, origin in _stanzas(lists, "Packages", names):
        if "SHA256" in fields:
            yield fields["Package"], fields["Version"], File(fields["SHA256"], *origin, fields["Filename"])


def sources(lists: Path, names: Collection[str]) -> Iterator[tuple[str, str, Files]]:
    """Likewise for source packages, each of which has several files."""
    for fields, origin in _stanzas(lists, "Sources", names):
        rows = map(str.split, fields.get("Checksums-Sha256", "").splitlines())
        files = {name: File(sha256, *origin, f"{fields['Directory']}/{name}") for sha256, _, name in rows}
        yield fields["Package"], fields["Version"], files
