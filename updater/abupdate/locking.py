"""File locks, with a bound on the wait."""

import fcntl
import time


def acquire(fd: int, *, timeout: float) -> bool:
    """Returns whether it got the lock, which lasts until every copy of `fd` is closed."""
    deadline = time.monotonic() + timeout
    while True:
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        except BlockingIOError:
            if time.monotonic() >= deadline:
                return False
            time.sleep(0.05)
