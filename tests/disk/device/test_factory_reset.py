"""Clearing the data, and keeping the identity."""

import json
import os
import pty

import pytest

from abupdate.disk import table
from cards import script, sh
from trees import put

pytestmark = pytest.mark.strategy("snapshot")
FILES = ["var/lib/mine", "home/me/mine", "root/mine", "etc/mine"]


@pytest.fixture
def used(card):
    for name in FILES:
        put(card.root, name, "mine")
    put(card.run, "state/calibration", "0.97")
    return card


def left(card):
    return [name for name in FILES if (card.root / name).exists()]


@pytest.mark.parametrize("damaged", [False, True])
def test_the_data_goes_once_and_the_identity_stays(used, damaged):
    identity = (used.root / "etc/machine-id").read_text()
    used.update(2)
    if damaged:
        used.power_off()
        with used.path.open("r+b") as disk:
            os.pwrite(disk.fileno(), bytes(1 << 20), table.read(used.path)["data"].offset)
        used.boot()
        assert used.status()["warnings"]
    used.factory_reset()
    assert used.status()["factory_reset"]
    assert used.boot() == 2
    assert (left(used), used.status()["warnings"], used.status()["factory_reset"]) == ([], [], False)
    assert (used.root / "etc/machine-id").read_text() == identity
    assert (used.run / "state/calibration").read_text() == "0.97"
    put(used.root, FILES[0], "new")
    used.boot()
    assert left(used) == FILES[:1]


def test_it_asks_first(used, cli):
    used.power_off()
    command = ["factory-reset", "--disk", used.path]

    def answer(text, status):
        ours, theirs = pty.openpty()
        os.write(ours, text)
        assert "Go on?" in cli(*command, stdin=theirs, status=status).stderr
        os.close(ours)
        os.close(theirs)
        return pending()

    def pending():
        return json.loads(cli("status", "--json", "--disk", used.path).stdout)["factory_reset"]

    assert "--yes" in cli(*command, input="y\n", status=1).stderr
    assert [answer(b"\n", 1), answer(b"no\n", 1), answer(b"Y\n", 0)] == [False, False, True]
    cli(*command, "--cancel")
    used.boot()
    assert left(used) == FILES
    used.power_off()
    cli(*command, "--yes")
    assert pending()


def test_a_request_that_cannot_be_struck_off_clears_nothing(used):
    used.factory_reset()
    sh("umount", *(used.root / name for name in ("etc", "var", "home", "root")), used.run / "data")
    sh("mount", "-o", "remount,ro", used.run / "state")
    before = used.digest("data")
    script("mount-data", used.run, 1, 0, used.root)
    assert "a factory reset waits" in used.status()["warnings"][0]
    assert used.digest("data") == before
