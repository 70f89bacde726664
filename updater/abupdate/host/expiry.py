"""Valid-Until. An expired index is still signed, but may hide newer versions, such as security fixes.

apt cannot be left to check it: mkosi turns that off, and locked versions need no current index.
"""

import re
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from pathlib import Path
from urllib.parse import unquote

from abupdate import progress
from abupdate.errors import Code, Error
from abupdate.host.indexes import fields_of

_WAIVED = re.compile(r"check-valid-until(=|:\s*)(no|false)\b", re.I)
_HINT = (
    "Check this machine's clock, or name a current mirror with --apt-sources. "
    "For a snapshot, write [check-valid-until=no] on its line there."
)


class Expired(Error):
    def __init__(self, message: str) -> None:
        super().__init__(message, hint=_HINT, code=Code.STALE_INDEX)


def _waived(sources: Iterable[str]) -> Iterator[str]:
    """The URLs that have apt's option against the check, as apt's names for their indexes start."""
    for text in (re.sub(r"(?m)(^|[ \t])#.*\n?", lambda m: "\n" * bool(m[1]), text) for text in sources):
        lines = re.findall(r"(?m)^\s*deb(?:-src)?\s+\[(.*?)\]\s*(\S+)", text)
        stanzas = [
            (stanza, uri)
            for stanza in re.split(r"\n\s*\n", text)
            for name, uris in fields_of(stanza).items()
            if name.lower() == "uris"
            for uri in uris.split()
        ]
        for options, uri in (*lines, *stanzas):
            if _WAIVED.search(options):
                yield re.sub(r"^[\w+]+:(//([^/]*@)?)?", "", unquote(uri)).rstrip("/").replace("/", "_")


def _expired(lists: Path, sources: Iterable[str]) -> Iterator[str]:
    waived = list(_waived(sources))
    for path in sorted(lists.glob("*Release")):
        url, has_suite, _ = unquote(path.name).rpartition("_dists_")
        if url in waived if has_suite else unquote(path.name).startswith(tuple(f"{w}_" for w in waived)):
            continue
        fields = fields_of(path.read_text(errors="replace"))
        if "Valid-Until" in fields:
            until = parsedate_to_datetime(fields["Valid-Until"])
            if until.replace(tzinfo=until.tzinfo or UTC) < datetime.now(UTC):
                suite = fields.get("Codename") or fields.get("Suite") or path.name
                yield f"{suite} expired on {until:%Y-%m-%d}"


def check(lists: Path, sources: Iterable[str], *, first_choice: bool = False) -> None:
    """Raises if one of the indexes that apt has fetched is expired. `sources` are the texts of its lists.

    A first choice of versions replaces none, and does not claim to be the newest. It goes on, and says so.
    """
    if not (found := ", and that of ".join(dict.fromkeys(_expired(lists, sources)))):
        return
    message = f"the mirror's index of {found}, so it may hide newer versions"
    if not first_choice:
        raise Expired(message)
    progress.warn(f"{message}. Before you ship, build with --refresh from a current mirror")
