"""Whether a tree could take an update. The build runs this inside it, with the tree's own Python."""

import os
import shutil
from pathlib import Path

from abupdate.device.lifecycle import startup
from abupdate.device.record import config
from abupdate.device.userdata import declared
from abupdate.errors import Code, Error
from abupdate.process import BASE_ENVIRONMENT

_PROGRAMS = ("btrfs", "fsck.fat", "mcopy", "mkfs.btrfs", "mount", "mtype", "sfdisk", "systemctl")
_UNITS = {
    "abupdate-supervisor.service": "sysinit.target.wants",
    "abupdate-fallback.service": "emergency.target.wants",
    "abupdate-checks.service": "boot-complete.target.requires",
}


def _check() -> None:
    from abupdate.fleet import (  # noqa: F401 - proves that their libraries load
        by_hand,
        mending,
        server,
        unattended,
    )

    for program in _PROGRAMS:
        if not shutil.which(program, path=BASE_ENVIRONMENT["PATH"]):
            raise Error(f"the program {program} is missing", code=Code.MISSING_DEPENDENCY)
    units = Path("/etc/systemd/system")
    for unit, folder in _UNITS.items():
        if not (units / folder / unit).is_file() or os.path.realpath(units / unit) == os.devnull:
            raise Error(f"{unit} is not enabled", code=Code.NOT_UPDATABLE)
    startup.check_updatable(Path("/"))
    declared.read(Path("/"))
    config.load((name, Path("/", name)) for name in (config.RELEASE_FILE, config.LOCAL_FILE))


def check_built_tree() -> None:
    try:
        _check()
    except (Error, ImportError) as error:
        hint = error.hint if isinstance(error, Error) else ""
        raise Error(
            f"the release could not take the next update: {error}", hint=hint, code=Code.NOT_UPDATABLE
        ) from None
