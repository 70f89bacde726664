"""Versions and product names, and the order of versions."""

import re

from abupdate.errors import Code, Error

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._+~^-]{0,63}")


def check_name(what: str, text: object) -> str:
    """Versions and product names go into file names and boot entries, so they are kept plain."""
    if not isinstance(text, str) or not _NAME.fullmatch(text):
        raise Error(
            f"the {what} {str(text)[:80]!r} is not valid",
            hint="Use up to 64 letters, digits and . _ + ~ ^ -, starting with a letter or a digit.",
            code=Code.INVALID_ARGUMENT,
        )
    return text


def _order(a: int | str, b: int | str) -> int:
    return (a > b) - (a < b)  # type: ignore[operator]


def _take(pattern: str, text: str) -> tuple[str, str]:
    match = re.match(pattern, text)
    assert match
    return match[0], text[match.end() :]


def compare(a: str, b: str) -> int:
    """Negative if `a` is older, by the UAPI Version Format Specification, which systemd follows."""
    while True:
        a, b = (_take(r"[^A-Za-z0-9~^.-]*", text)[1] for text in (a, b))
        # In rising order: a pre-release mark, the end, then each kind of separator.
        for mark in ("~", "", "-", "^", "."):
            a_has, b_has = a[:1] == mark, b[:1] == mark
            if a_has != b_has:
                return -1 if a_has else 1
            if a_has and not mark:
                return 0
            if a_has:
                a, b = a[1:], b[1:]
        numeric = a[:1].isdigit() or b[:1].isdigit()
        (x, a), (y, b) = (_take("[0-9]*" if numeric else "[A-Za-z]*", text) for text in (a, b))
        if result := _order(int(x or -1), int(y or -1)) if numeric else _order(x, y):
            return result
