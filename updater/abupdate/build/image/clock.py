"""The release's date. systemd starts the clock no earlier than the time of /usr/lib/clock-epoch."""

import os
import re
import time
from datetime import UTC, datetime
from pathlib import Path

from abupdate.build.image import kernel
from abupdate.errors import Code, Error

VARIABLE = "ABUPDATE_DATE"
_EPOCH = "usr/lib/clock-epoch"
# As in "#1 SMP Debian 6.12.57-1 (2025-11-05)".
_BANNER = re.compile(rb"Linux version [^\0\n]*\((\d{4}-\d\d-\d\d)\)")


def set_epoch(tree: Path, named: str) -> None:
    """From the sources alone, and never from the builder's clock, so that a build can be repeated."""
    banner = _BANNER.search((kernel.folder(tree) / "vmlinuz").read_bytes())
    dates = [_seconds(banner[1].decode())] if banner else []
    if named:
        try:
            dates.append(_seconds(named))
        except ValueError:
            raise Error(f"{VARIABLE} must be a date such as 2026-12-31", code=Code.BAD_PROJECT) from None
        if dates[-1] > time.time() + 86400:
            hint = "No device would set its clock back from there."
            raise Error(f"{VARIABLE}={named} lies in the future", hint=hint, code=Code.BAD_PROJECT)
    # mkosi has made the file, with the date that it gives every file.
    if (path := tree / _EPOCH).exists():
        os.utime(path, (max([int(path.stat().st_mtime), *dates]),) * 2)


def _seconds(date: str) -> int:
    return int(datetime.strptime(date, "%Y-%m-%d").replace(tzinfo=UTC).timestamp())
