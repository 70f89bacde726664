"""The login with which a device stores its reports. It is one line, on the state partition."""

import re
from pathlib import Path
from typing import NamedTuple

from abupdate import parsing
from abupdate.errors import Code, Error

FILE = "report-login"
FORMS = "s3:KEY_ID:SECRET, basic:USER:PASSWORD or bearer:TOKEN"


class Login(NamedTuple):
    kind: str
    user: str  # empty for a token
    secret: str

    def __str__(self) -> str:
        return ":".join(filter(None, self))


def parse(text: str) -> Login:
    kind, _, rest = text.partition(":")
    kind = kind.strip().lower()
    user, _, secret = map(str.strip, ("", "", rest) if kind == "bearer" else rest.partition(":"))
    pattern = {"s3": r"[!-~]+:[!-~]+", "basic": r".+:.+", "bearer": r":[!-~]+"}.get(kind)
    both = f"{user}:{secret}"
    if not (pattern and len(both) <= 4096 and both.isprintable()):
        raise ValueError(FORMS)
    if not re.fullmatch(pattern, both):
        raise ValueError(FORMS)
    return Login(kind, user, secret)


def in_lines(lines: list[str], name: object) -> Login:
    try:
        [line] = filter(None, (line.strip("\0").strip() for line in lines))
        return parse(parsing.unquoted(line))
    except ValueError:
        hint = f"It must be one line: {FORMS}."
        raise Error(f"{name} does not hold a login", hint=hint, code=Code.BAD_SETTING) from None


def load(state: Path, name: str = FILE) -> Login | None:
    path = state / name
    return in_lines(parsing.all_lines_on_device(path.read_bytes()), name) if path.exists() else None
