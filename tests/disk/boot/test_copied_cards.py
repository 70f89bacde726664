"""A card that was copied to a disk that does not suit it."""

import os
from pathlib import Path

import pytest

from abupdate.disk import table
from abupdate.errors import Error
from cards import sh

pytestmark = pytest.mark.strategy("snapshot")


def test_the_cause_is_named(cards, cli):
    path = cards().path
    loop = (
        sh("losetup", "--find", "--show", "--read-only", "--sector-size=4096", path).stdout.decode().strip()
    )
    try:
        with pytest.raises(Error, match="has sectors of 4096 bytes"):
            table.read(Path(loop))
    finally:
        sh("losetup", "--detach", loop)
    os.truncate(path, path.stat().st_size - 64_000_000)
    assert "cut short: it lacks the last 64.0 MB" in cli("status", "--disk", path, status=1).stderr
