"""Files and values as people type them. Each parser's ValueError says what it takes."""

import re
from collections.abc import Iterator


def _text(data: bytes) -> str:
    """Windows editors add a byte order mark, or save as UTF-16 or in their own code page."""
    if data.startswith((b"\xff\xfe", b"\xfe\xff")):
        return data.decode("utf-16", errors="replace")
    if b"\0" in data[:2]:
        return data.decode("utf-16-le" if data[0] else "utf-16-be", errors="replace")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        return data.decode("cp1252", errors="replace")


def all_lines(data: bytes) -> list[str]:
    return re.split(r"\r*\n|\r", _text(data).strip("\0\x1a"))


def lines(data: bytes) -> Iterator[tuple[int, str]]:
    """The lines that hold more than a comment, with their numbers."""
    for number, raw in enumerate(all_lines(data), 1):
        if line := re.sub(r"(^|\s)[#;].*", "", raw).strip():
            yield number, line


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
