"""The times of the week at which a device may reboot by itself."""

import time

from abupdate.parsing import WEEK, WeeklyTimes


def opens(window: WeeklyTimes, now: time.struct_time) -> tuple[int, int] | None:
    """In how many seconds it is open, and for how long from then. None if it never is."""
    second = now.tm_wday * 86400 + now.tm_hour * 3600 + now.tm_min * 60 + now.tm_sec
    passed = [((second - start) % WEEK, length) for start, length in window]
    return min(((0, n - at) if at < n else (WEEK - at, n) for at, n in passed), default=None)
