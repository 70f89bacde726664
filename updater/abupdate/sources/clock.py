"""Moving the clock of a device that reaches no time server."""

import time
from collections.abc import Callable
from pathlib import Path

from abupdate import durable, log, progress
from abupdate.device.record.device import Device
from abupdate.disk.reserve import Reserve

_SYNCHRONIZED = Path("/run/systemd/timesync/synchronized")


class Clock:
    """A certificate's dates may be wrong, so each move is noted in `folder`, and another can take it back."""

    def __init__(self, folder: Path) -> None:
        self._note = folder / "clock-moved"

    def _unmoved(self, now: int) -> int:
        """What the clock would say if no certificate had moved it."""
        with log.ignoring("reading how the clock was moved", OSError, ValueError):
            unmoved, moved = map(int, self._note.read_text().split())
            return min(now, unmoved + max(0, now - moved))
        return now

    def move_into(self, start: int, end: int) -> bool:
        """To the first moment between the two that is not before the unmoved time.

        So no certificate that has expired by the device's own count comes back. timesyncd keeps the time
        for the next boot.
        """
        unmoved = self._unmoved(now := int(time.time()))
        if start <= now < end or (moment := max(start, unmoved)) >= end:
            return False
        with log.ignoring("noting how the clock is moved"):  # without the move, no update would come at all
            note = f"{unmoved} {moment}\n".encode()
            Reserve(self._note.parent).lend(lambda: durable.write(self._note, note, private=True))
        with log.ignoring("setting the clock", OSError):
            time.clock_settime(time.CLOCK_REALTIME, moment)
            date, where = time.strftime("%Y-%m-%d", time.gmtime(moment)), "behind" if now < start else "past"
            progress.warn(f"the clock was {where} the server's certificate, and now says {date}")
            return True
        return False

    def confirm(self) -> None:
        """No move is taken back from here on."""
        with log.ignoring("forgetting how the clock was moved", OSError):
            self._note.unlink(missing_ok=True)


def mover(device: Device) -> Callable[[int, int], bool] | None:
    """None for a workstation's clock, and for one that a time server has set."""
    if device.root != Path("/"):
        return None
    clock = Clock(device.state_folder)
    if not _SYNCHRONIZED.exists():
        return clock.move_into
    clock.confirm()
    return None
