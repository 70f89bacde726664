"""Moving the clock of a device that reaches no time server."""

import time
from pathlib import Path

from abupdate import log, progress
from abupdate.device.record.device import Device

_SYNCHRONIZED = Path("/run/systemd/timesync/synchronized")


def is_settable(device: Device) -> bool:
    """Not a workstation's, and not one that a time server has set."""
    return device.root == Path("/") and not _SYNCHRONIZED.exists()


def advance(moment: int) -> bool:
    """Never backwards, which would bring expired certificates back. timesyncd keeps it for the next boot."""
    if moment > time.time():
        with log.ignoring("setting the clock", OSError):
            time.clock_settime(time.CLOCK_REALTIME, moment)
            date = time.strftime("%Y-%m-%d", time.gmtime(moment))
            progress.warn(f"the clock was behind the server's certificate, and now says {date}")
            return True
    return False
