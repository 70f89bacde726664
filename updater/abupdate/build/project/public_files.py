"""The list in which a project names what it means to ship, although it looks like a secret."""

import re
from collections.abc import Iterable
from pathlib import Path, PurePath

from abupdate import parsing

FILE = "usr/lib/abupdate/public-files"
_WILDCARDS = {"**/": "(.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}


def _expression(pattern: str) -> str:
    parts = re.split(r"(\*\*/|\*\*|[*?])", pattern.strip("/"))
    return "".join(_WILDCARDS.get(part) or re.escape(part) for part in parts)


class Patterns:
    """Paths in a release, with the wildcards *, ? and **."""

    def __init__(self, patterns: Iterable[str] = ()) -> None:
        self._any = re.compile(either := "|".join(map(_expression, patterns)) or "(?!)", re.S)
        self._within = re.compile(f"({either})(/.*)?", re.S)

    def match(self, path: str | PurePath) -> bool:
        return bool(self._any.fullmatch(str(path).lstrip("/")))

    def cover(self, path: str | PurePath) -> bool:
        """Whether one matches the path, or a folder that it lies in."""
        return bool(self._within.fullmatch(str(path).lstrip("/")))


def read(file: Path | None) -> Patterns:
    data = file.read_bytes() if file and file.is_file() else b""
    return Patterns(parsing.unquoted(line) for _, line in parsing.lines(data, f"/{FILE}"))
