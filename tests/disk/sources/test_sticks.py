"""Which bundle of a USB stick is taken. FAT and exFAT are in the vm tier, with the device's kernel."""

import shutil

import pytest

from abupdate.service.update import update
from abupdate.signing import keys
from abupdate.sources import usb
from cards import request, sh
from trees import bundle_of, flip, put

pytestmark = pytest.mark.strategy("snapshot")


@pytest.fixture
def stick(tmp_path):
    (tmp_path / "stick/ABUpdate").mkdir(parents=True)
    return tmp_path / "stick"


def insert(card, stick):
    with card.access("usb").updating("install") as device:
        outcome = update(device, usb.Stick(device, stick), request(), manual=True).outcome
    return outcome.result.value, outcome.version


def test_the_newest_bundle_that_fits_wins(card, releases, stick, key, tmp_path, capsys):
    shutil.copy(releases.bundle(2), stick / "z.abu")
    shutil.copy(releases.bundle(3), stick / "ABUpdate/A.ABU")
    shutil.copy(releases.delta(3, 4), stick / "from another.abu")
    bundle_of(releases.tree(2), stick / "kiosk.abu", key, version="9", compatible="kiosk")
    bundle_of(releases.tree(2), stick / "stranger.abu", keys.generate(tmp_path / "key"), version="9")
    put(stick, "._z.abu", b"\0\5\26\7")
    put(stick, "empty.abu", "")
    (stick / "folder.abu").mkdir()
    assert insert(card, stick) == ("reboot-needed", "3")
    said = capsys.readouterr().err
    assert all(name in said for name in ("from another", "kiosk", "stranger", "empty"))
    assert "._" not in said


def test_a_stick_that_stays_in_causes_no_loop(card, releases, stick):
    for number in (1, 2, 3):
        shutil.copy(releases.bundle(number), stick)
    assert insert(card, stick) == ("reboot-needed", "3")
    # No try gets a verdict, as when the kernel panics.
    for _ in range(3):
        assert insert(card, stick) == ("reboot-needed", "3")
        assert (card.boot(), card.boot()) == (3, 1)
    assert insert(card, stick) == ("reboot-needed", "2")
    card.boot()
    card.commit()
    assert insert(card, stick) == ("nothing-to-do", "2")
    card.rollback()
    assert card.boot() == 1
    assert insert(card, stick) == ("nothing-to-do", "1")


def test_an_ext4_stick_is_not_written_to(card, releases, stick, tmp_path):
    shutil.copy(releases.delta(1, 2), stick)
    sh("mkfs.ext4", "-d", stick, image := tmp_path / "stick.img", "16M")
    before = image.read_bytes()
    with usb.mounted(image) as top:
        assert insert(card, top) == ("reboot-needed", "2")
    assert (top.exists(), image.read_bytes() == before) == (False, True)


def test_the_bundle_serves_if_the_delta_is_damaged(card, releases, stick, capsys):
    shutil.copy(releases.bundle(2), stick / "ABUpdate/renamed.abu")
    delta = stick / "delta.abu"
    shutil.copy(releases.delta(1, 2), delta)
    flip(delta, delta.stat().st_size - 1)
    assert insert(card, stick) == ("reboot-needed", "2")
    assert "delta.abu is damaged" in capsys.readouterr().err
