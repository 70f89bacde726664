"""Progress on standard error: a bar on a terminal, plain lines elsewhere."""

import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

Advance = Callable[[int], None]
Listener = Callable[[dict[str, object]], None]

_LISTENERS_PACE = 0.5  # seconds
_listeners: list[Listener] = []


@contextmanager
def heard_by(listener: Listener) -> Iterator[None]:
    """Gives it each step as an event, at the start, at the end, and twice a second between."""
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)


def format_size(size: int) -> str:
    for unit, name in ((10**9, "GB"), (10**6, "MB"), (10**3, "kB")):
        if size >= unit:
            return f"{size / unit:.1f} {name}"
    return f"{size} B"


def say(text: str, end: str = "\n") -> None:
    # A dropped SSH session must not end an update.
    with suppress(OSError):
        print(text, end=end, file=sys.stderr, flush=True)


def warn(text: str) -> None:
    say(f"warning: {text}")


def _bar(label: str, done: int, total: int) -> str:
    columns = os.get_terminal_size(sys.stderr.fileno()).columns or 80
    figures = f"{done * 100 // total:3}% of {format_size(total)}"
    width = max(0, min(40, columns - len(label) - len(figures) - 5))
    filled = width * done // total
    return f"\r{label} [{'#' * filled}{'-' * (width - filled)}] {figures}"[:columns] + "\x1b[K"


@contextmanager
def step(label: str, total: int) -> Iterator[Advance]:
    """Shows a step of `total` bytes. The caller reports each amount done."""
    terminal = sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
    done = 0
    shown = told = time.monotonic()

    def tell(amount: int) -> None:
        for listener in _listeners if total else ():
            listener({"event": "progress", "phase": label.split()[0].lower(), "done": amount, "total": total})

    def show() -> None:
        if terminal:
            with suppress(OSError):
                say(_bar(label, done, total), end="")
        else:
            say(f"{label}: {done * 100 // total}% of {format_size(total)}")

    def advance(size: int) -> None:
        nonlocal done, shown, told
        done = min(total, done + size)
        if _listeners and time.monotonic() - told >= _LISTENERS_PACE:
            told = time.monotonic()
            tell(done)
        if total and time.monotonic() - shown >= (0.1 if terminal else 5):
            shown = time.monotonic()
            show()

    if total:
        show() if terminal else say(f"{label} {format_size(total)}")
    try:
        tell(0)
        yield advance
        tell(total)
        if total and terminal:
            done = total
            show()
    finally:
        if total and terminal:
            say("")
