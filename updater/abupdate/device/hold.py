"""An application's request that the device does not reboot by itself for a while."""

import math
import time
from contextlib import suppress

from abupdate.device.thisboot import ThisBoot

LONGEST = 86400  # seconds. It must end even if the application has died.
_FILE = "hold"


def set_for(boot: ThisBoot, seconds: int) -> None:
    (boot.folder / _FILE).write_text(f"{time.monotonic() + seconds}\n")


def seconds_left(boot: ThisBoot) -> int:
    with suppress(OSError, ValueError):
        return max(0, math.ceil(float((boot.folder / _FILE).read_text()) - time.monotonic()))
    return 0
