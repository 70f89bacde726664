"""Files and values as people type them. Each parser's ValueError says what it takes."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import webencodings

from abupdate.errors import Code, Error

HOW_TO_SAVE = 'Save the file as UTF-8; a spreadsheet calls that "CSV UTF-8".'


def _decoded(data: bytes, errors: str) -> list[str]:
    """UTF-8, or UTF-16 with its mark. Nothing in a file tells one code page from another."""
    text, _ = webencodings.decode(data, "utf-8", errors=errors)
    text = text.rstrip("\0\x1a")
    return re.split(r"\r*\n|\r", text) if "\r" in text else text.split("\n")  # the second is much faster


def _not_text(name: str | Path, number: int) -> Error:
    return Error(f"{name}, line {number}: this is not UTF-8", hint=HOW_TO_SAVE, code=Code.INVALID_ARGUMENT)


def is_garbled(line: str) -> bool:
    """Whether it has lost a character in decoding, or has the zeros of UTF-16 without its mark."""
    return "\N{REPLACEMENT CHARACTER}" in line or "\0" in line


def check_line(line: str, name: str | Path, number: int) -> None:
    if is_garbled(line):
        raise _not_text(name, number)


def all_lines(data: bytes, name: str | Path) -> list[str]:
    """Refuses the whole file for one bad byte. `name` is for the message."""
    try:
        found = _decoded(data, "strict")
    except UnicodeDecodeError as error:
        raise _not_text(name, len(error.object[: error.start + 1].splitlines())) from None
    for number, line in enumerate(found, 1):
        check_line(line, name, number)
    return found


def all_lines_on_device(data: bytes) -> list[str]:
    """For a file that nobody is there to save again: a bad byte garbles its own line, and no other."""
    return _decoded(data, "replace")


def without_comments(found: Iterable[str]) -> Iterator[tuple[int, str]]:
    for number, raw in enumerate(found, 1):
        if line := re.sub(r"(^|\s)[#;].*", "", raw).strip():
            yield number, line


def lines(data: bytes, name: str | Path) -> Iterator[tuple[int, str]]:
    """The lines that hold more than a comment, with their numbers."""
    return without_comments(all_lines(data, name))


def stored_lines(data: bytes) -> Iterator[tuple[int, str]]:
    """Like `lines`, for a file that an earlier release may have accepted. A line may be garbled.

    Those releases read UTF-16 without its mark. Dropping its zeros keeps a channel that is named in it.
    """
    return without_comments(line.replace("\0", "") for line in all_lines_on_device(data))


def unquoted(text: str) -> str:
    """Without one pair of quotes around it, straight or as an editor curls them."""
    pairs = ('""', "''", "\u201c\u201d", "\u2018\u2019", "\u201e\u201c")
    return text[1:-1] if text[1:] and text[0] + text[-1] in pairs else text


def count(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", text):
        raise ValueError("a whole number")
    return int(text)


def boolean(text: str) -> bool:
    if text.lower() in ("yes", "true", "on", "1"):
        return True
    if text.lower() in ("no", "false", "off", "0"):
        return False
    raise ValueError("yes or no")


_SECONDS = {
    name: factor
    for names, factor in (
        ("s sec second seconds", 1),
        ("m min minute minutes", 60),
        ("h hr hour hours", 3600),
        ("d day days", 86400),
    )
    for name in names.split()
}


def seconds(text: str) -> int:
    if re.fullmatch(r"[0-9]{1,9}", text):
        return int(text)
    part = r"([0-9]{1,9})\s*([a-z]+)\s*"
    parts = re.findall(part, text.lower())
    if not re.fullmatch(f"({part})+", text.lower()) or any(unit not in _SECONDS for _, unit in parts):
        raise ValueError("a time such as 90s, 5min or 1h 30min")
    return sum(int(number) * _SECONDS[unit] for number, unit in parts)


def size(text: str) -> int:
    match = re.fullmatch(r"([0-9]{1,15})\s*(?:([kmgt])i?)?b?", text.lower())
    if not match:
        raise ValueError("a size such as 256M or 2G")
    return int(match[1]) << 10 * " kmgt".index(match[2] or " ")


_DAY = 86400
WEEK = 7 * _DAY
WeeklyTimes = tuple[tuple[int, int], ...]  # the second of the week at which each span starts, and its length
ALWAYS: WeeklyTimes = ((0, WEEK),)
_DAYS = ["monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday"]
_TIMES = "always, never, or times such as 02:00-04:00 or Sat,Sun 23:00-01:00"


def _day(name: str) -> int:
    for number, day in enumerate(_DAYS):
        if len(name) >= 3 and day.startswith(name):
            return number
    raise ValueError(_TIMES)


def weekly_times(text: str) -> WeeklyTimes:
    text = re.sub(r"\s*(\.\.|[-\u2013\u2014])\s*", "-", " ".join(text.lower().split()))
    if text in ("", "never", "always"):
        return ALWAYS if text == "always" else ()
    clock = r"([01]?[0-9]|2[0-4]):([0-5][0-9])"
    if not (match := re.fullmatch(rf"([a-z, -]*){clock}-{clock}", text)):
        raise ValueError(_TIMES)
    start, end = (int(match[at]) * 3600 + int(match[at + 1]) * 60 for at in (2, 4))
    if start == end or start >= _DAY or end > _DAY:
        raise ValueError(_TIMES)
    days: set[int] = set()
    for word in match[1].replace(",", " ").split() or ["mon-sun"]:
        first, dash, last = word.partition("-")
        further = (_day(last) - _day(first)) % 7 if dash else 0
        days.update((_day(first) + step) % 7 for step in range(further + 1))
    return tuple((day * _DAY + start, (end - start) % _DAY or _DAY) for day in sorted(days))
