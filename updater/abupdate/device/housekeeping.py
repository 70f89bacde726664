"""Work that must never stand in the way of an update."""

from collections.abc import Iterator
from contextlib import contextmanager

from abupdate import log, progress
from abupdate.errors import Error, explain


@contextmanager
def housekeeping(what: str) -> Iterator[None]:
    """Turns any failure into a warning, also one that is a bug: only an update can mend that."""
    try:
        yield
    except Exception as error:
        cause = explain(error) if isinstance(error, Error | OSError) else type(error).__name__
        progress.warn(f"{what} failed: {cause}")
        log.causes(error)
