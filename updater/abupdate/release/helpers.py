"""Further processes that decode chunks ahead of the one that writes them.

They only save time. Whatever one of them does not deliver, the writer decodes itself.
"""

import fcntl
import os
import signal
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import BinaryIO

_PIPE = 1024**2
_MEMORY_EACH = 400 * 1024**2  # of the machine's, so that a small Pi has just one
_SKIP = 16  # a request further ahead than this is out of turn


def machine_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def _count() -> int:
    cores = len(os.sched_getaffinity(0))
    return min(cores, 4, machine_memory() // _MEMORY_EACH) if cores > 1 else 0


class Helpers:
    """Of N, each takes every Nth of the `places`, which rise."""

    def __init__(self, places: Sequence[int]) -> None:
        self._places, self._next = places, 0
        self._pipes: list[BinaryIO] = []

    def _serve(self, pipe: int, places: Sequence[int], decode: Callable[[int], bytes]) -> None:
        for other in self._pipes:  # or it would outlive a writer that is killed
            other.close()
        with open(pipe, "wb") as results:
            for chunk in map(decode, places):
                results.write(len(chunk).to_bytes(4) + chunk)

    @contextmanager
    def running(self, decode: Callable[[int], bytes]) -> Iterator[None]:
        pids, count = [], _count()
        try:
            with suppress(OSError):
                for number in range(count):
                    ours, theirs = os.pipe()
                    self._pipes.append(open(ours, "rb"))  # noqa: SIM115
                    try:
                        fcntl.fcntl(ours, fcntl.F_SETPIPE_SZ, _PIPE)
                        if not (pid := os.fork()):
                            try:
                                self._serve(theirs, self._places[number::count], decode)
                            finally:
                                os._exit(0)
                    finally:
                        os.close(theirs)
                    pids.append(pid)
            self._next = 0 if 0 < count == len(pids) else len(self._places)
            yield
        finally:
            for pid in pids:
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)
            while self._pipes:
                self._pipes.pop().close()

    def take(self, place: int) -> bytes | None:
        turn = bisect_left(self._places, place)
        if not (self._pipes and 0 <= turn - self._next < _SKIP and place in self._places[turn : turn + 1]):
            return None
        for number in range(self._next, turn + 1):
            pipe = self._pipes[number % len(self._pipes)]
            chunk = pipe.read(size := int.from_bytes(pipe.read(4)))
        self._next = turn + 1
        return chunk if 0 < size == len(chunk) else None
