"""Clearing the data, and keeping the identity."""

import json
import os
import pty

import pytest

from abupdate.device.setup.apply import set_up
from abupdate.disk import table
from abupdate.disk.fat import Fat
from abupdate.errors import Error
from cards import Releases, enter_private_mounts, script, sh
from trees import put

pytestmark = pytest.mark.strategy("snapshot")
FILES = ["var/lib/mine", "home/me/mine", "root/mine", "etc/mine"]
KEY = "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIOMqqnkVzrm0SdG6UOoqKLsabgH5C9okWi0dh2l9GKJl"
SETUP = ["root.authorized_keys", "wifi.conf", "credentials/network.network.10-wired-static"]


@pytest.fixture(scope="module")
def releases(tmp_path_factory, key):
    """Release 1 stands for one whose initrd clears only the data."""
    enter_private_mounts()
    mark = {"usr/lib/abupdate/forgets-owner": ""}
    return Releases(tmp_path_factory.mktemp("releases"), key, lambda number: mark if number > 1 else {})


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


def set_up_as_owner(card):
    text = f"SSHKey={KEY} owner@laptop\nWifiName=home\nWifiPassword=open sesame\nAddress=10.1.2.3/24\n"
    Fat(card.run / "partitions/firmware").create("setup.txt", text.encode())
    set_up(card.this_boot, card.root)


def left_of_setup(card):
    return [name for name in SETUP if (card.run / "state" / name).exists()]


def test_what_an_owner_has_set_up_goes_with_the_data(card):
    card.update(2)
    set_up_as_owner(card)
    card.factory_reset(keep_setup=True)
    card.boot()
    card.factory_reset()
    assert left_of_setup(card) == SETUP  # until the boot, since the reset can be cancelled
    card.boot()
    assert (left_of_setup(card), card.status()["warnings"]) == ([], [])
    assert b"owner@laptop" not in (card.run / "data/identity.tar").read_bytes()

    # An older initrd would leave it, so it goes as soon as one is to boot next.
    set_up_as_owner(card)
    card.factory_reset()
    card.rollback()
    assert left_of_setup(card) == []
    set_up_as_owner(card)
    card.factory_reset()
    assert left_of_setup(card) == []


def test_a_card_that_cannot_tell_the_owners_from_the_factorys_lists_them_and_asks(card, cli):
    card.update(2)
    set_up_as_owner(card)
    (card.run / "state/factory-setup").rmdir()  # as an earlier release leaves a card
    set_up_as_owner(card)
    with pytest.raises(Error, match=r"root.authorized_keys \(owner@laptop\), wifi.conf \(home\)"):
        card.factory_reset()
    assert not card.status()["factory_reset"]

    def reset(*options, answers=b""):
        card.power_off()
        ours, theirs = pty.openpty()
        os.write(ours, answers)
        said = cli("factory-reset", "--disk", card.path, *options, stdin=theirs).stderr
        os.close(ours)
        os.close(theirs)
        card.boot()
        return said

    assert "\n  wifi.conf (home)\nRemove them?" in reset(answers=b"\ny\n")
    assert left_of_setup(card) == SETUP
    reset(answers=b"y\ny\n")
    assert left_of_setup(card) == []
    put(card.run, f"state/{SETUP[0]}", KEY)
    reset("--yes", "--forget-setup")
    assert left_of_setup(card) == []
