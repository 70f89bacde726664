"""The times of the week at which a device may reboot by itself."""

import re
import time
from typing import NamedTuple

_DAY = 86400
_WEEK = 7 * _DAY
_DAYS = ["monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday"]
_FORM = "always, never, or times such as 02:00-04:00 or Sat,Sun 23:00-01:00"


class Window(NamedTuple):
    spans: tuple[tuple[int, int], ...] = ()  # the second of the week at which each starts, and its length

    def opens(self, now: time.struct_time) -> tuple[int, int] | None:
        """In how many seconds it is open, and for how long from then."""
        second = now.tm_wday * _DAY + now.tm_hour * 3600 + now.tm_min * 60 + now.tm_sec
        passed = [((second - start) % _WEEK, length) for start, length in self.spans]
        return min(((0, n - at) if at < n else (_WEEK - at, n) for at, n in passed), default=None)


ALWAYS = Window(((0, _WEEK),))


def _day(name: str) -> int:
    for number, day in enumerate(_DAYS):
        if len(name) >= 3 and day.startswith(name):
            return number
    raise ValueError(_FORM)


def parse(text: str) -> Window:
    text = re.sub(r"\s*(\.\.|[-\u2013\u2014])\s*", "-", " ".join(text.lower().split()))
    if text in ("", "never", "always"):
        return ALWAYS if text == "always" else Window()
    clock = r"([01]?[0-9]|2[0-4]):([0-5][0-9])"
    if not (match := re.fullmatch(rf"([a-z, -]*){clock}-{clock}", text)):
        raise ValueError(_FORM)
    start, end = (int(match[at]) * 3600 + int(match[at + 1]) * 60 for at in (2, 4))
    if start == end or start >= _DAY or end > _DAY:
        raise ValueError(_FORM)
    days: set[int] = set()
    for word in match[1].replace(",", " ").split() or ["mon-sun"]:
        first, dash, last = word.partition("-")
        count = (_day(last) - _day(first)) % 7 if dash else 0
        days.update((_day(first) + step) % 7 for step in range(count + 1))
    return Window(tuple((day * _DAY + start, (end - start) % _DAY or _DAY) for day in sorted(days)))
