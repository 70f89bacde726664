"""The user who has run abupdate through sudo."""

import os
from pathlib import Path


def ids() -> tuple[int, int] | None:
    if not os.geteuid() and "SUDO_UID" in os.environ and "SUDO_GID" in os.environ:
        return int(os.environ["SUDO_UID"]), int(os.environ["SUDO_GID"])
    return None


def give(*paths: Path) -> None:
    if owner := ids():
        for path in paths:
            os.chown(path, *owner, follow_symlinks=False)
