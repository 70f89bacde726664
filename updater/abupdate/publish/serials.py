"""An index's serial. Devices never accept a lower one again, so a clock that is ahead must not set it."""

import time

from abupdate import progress
from abupdate.errors import Code, Error

_DAY = 86400
_DOUBTFUL = 366 * _DAY
# Devices read up to twice as much, which leaves room for every later change.
_HIGHEST = 2**52


def following(last: int, asked: int | None, *, bundle_date: float | None = None) -> int:
    """By the clock, so that a channel can go on after its folder was lost or restored."""
    now = int(time.time())
    if asked is not None:
        if asked > _HIGHEST:
            raise Error(f"a serial can be at most {_HIGHEST}", code=Code.INVALID_ARGUMENT)
        return max(last + 1, asked)
    says = f"this machine's clock says {time.strftime('%Y-%m-%d', time.gmtime(now))}"
    if last and now > last + _DOUBTFUL:
        progress.warn(
            f"{says}, over a year after the channel's serial, so it does not set the next one; "
            f"if the date is right, run 'abupdate publish --serial {now}'"
        )
        return last + 1
    if not last and bundle_date is not None and now > bundle_date + _DOUBTFUL:
        progress.warn(
            f"{says}, over a year after the bundle was written; "
            "if the date is wrong, delete the new index before any device sees it"
        )
    if last > now + _DAY:
        progress.warn(
            f"{says}, and the channel's serial is ahead of that; "
            f"should you lose this folder, publish with a --serial well above {last}"
        )
    return max(last + 1, now)
