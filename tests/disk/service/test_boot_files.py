"""A boot file with the right name is not trusted: it is checked at the staging, or at the shutdown."""

import hashlib

import pytest

from abupdate.boot.entries import boot_file
from abupdate.errors import Error
from abupdate.service import boot_files
from trees import noise

pytestmark = pytest.mark.strategy("snapshot")
ROT = noise("rot", 300_000)


def kernel(card):
    """Releases 1 and 2 have the same."""
    return card.entries()[0]["linux"]


@pytest.mark.parametrize("since", ["staged", "armed again", "cancelled"])
def test_the_running_kernel_is_repaired_at_the_shutdown(card, capsys, since):
    card.put_on_esp(kernel(card), ROT)
    card.apply(2)
    if since == "armed again":
        card.rollback()
        card.systemd.started.clear()
        card.apply(2, retry=True)
    elif since == "cancelled":
        card.unstage()
    assert card.fat("mtype", f"::{kernel(card)}") == ROT
    assert boot_files.UNIT in card.systemd.started
    boot_files.at_shutdown(card.access("system"))
    card.expect_whole()
    assert "were damaged, and are repaired" in capsys.readouterr().err


def test_the_shutdown_writes_nothing_if_all_is_sound(card):
    card.apply(2)
    before = card.digest("esp")
    boot_files.at_shutdown(card.access("system"))
    assert card.digest("esp") == before


def test_it_is_repaired_at_once_if_the_unit_cannot_start(card):
    def refuse(unit):
        raise Error("the system is shutting down")

    card.systemd.start = refuse
    card.put_on_esp(kernel(card), ROT)
    card.apply(2)
    card.expect_whole()


def test_it_is_repaired_at_once_on_a_workstation(cards, releases, cli):
    card = cards()
    card.put_on_esp(kernel(card), ROT)
    cli("apply", releases.bundle(2), "--disk", card.path)
    card.expect_whole(roots=False)


def test_a_missing_kernel_and_a_leftover_initrd_are_copied_at_once(card):
    initrd = (card.releases.tree(2) / "usr/lib/modules/6.1/initrd").read_bytes()
    card.put_on_esp(boot_file("initrd", hashlib.sha256(initrd).digest()), initrd[:999])
    card.fat("mdel", f"::{kernel(card)}")
    card.apply(2)
    card.expect_whole()
