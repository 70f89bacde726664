"""Work that must never stand in the way of an update."""

from collections.abc import Iterator
from contextlib import contextmanager

from abupdate import log, progress
from abupdate.device.thisboot import ThisBoot
from abupdate.errors import Error, explain


@contextmanager
def housekeeping(what: str, boot: ThisBoot | None = None) -> Iterator[None]:
    """Turns any failure into a warning, also one that is a bug: only an update can mend that.

    With `boot`, `status` shows the warning until the same work succeeds.
    """
    text = None
    try:
        yield
    except Exception as error:
        cause = explain(error) if isinstance(error, Error | OSError) else type(error).__name__
        progress.warn(text := f"{what} failed: {cause}")
        log.causes(error)
    if boot:
        with log.ignoring("noting a warning"):
            boot.warn("-".join(what.replace("/", "").split()), text)
