"""The identity and the state, when a partition that holds them is lost."""

import json
import os
from contextlib import contextmanager

import pytest

from abupdate.disk import table
from cards import CHECKOUT, fill, sh
from trees import noise, put

pytestmark = pytest.mark.strategy("snapshot")
FILES = {
    "device-id": (0, 0o600),
    "hostname": (0, 0o600),
    "ssh_host_ed25519_key": (0, 0o600),
    "wifi.conf": (0, 0o600),
    "credentials/network.network.10-wired-static": (0, 0o644),
    "app/a token": (900, 0o640),
}


def copy_identity(card):
    sh(CHECKOUT / "mkosi.extra/usr/lib/abupdate/copy-identity", card.run)


@pytest.fixture
def named(card):
    for name, (owner, mode) in FILES.items():
        os.chown(put(card.run / "state", name, f"pole-{len(name)}\n", mode), owner, owner)
    os.chown(card.run / "state/app", 900, 900)
    for folder in ("app", "credentials"):
        (card.run / "state" / folder).chmod(0o700)
    card.boot()
    return card


def identity(card):
    paths = [card.run / "state" / name for name in (*FILES, "machine-id", "app", "credentials")]
    paths += [card.root / "etc/machine-id", card.root / "etc/hostname"]
    return [(path.is_file() and path.read_text(), path.stat().st_uid, path.stat().st_mode) for path in paths]


@contextmanager
def without(card, partition):
    """Its superblock is away for the time of the block."""
    card.power_off()
    offset = table.read(card.path)[partition].offset + 65536
    with card.path.open("r+b") as disk:
        good = os.pread(disk.fileno(), 4096, offset)
        os.pwrite(disk.fileno(), bytes(4096), offset)
    yield
    card.power_off()
    with card.path.open("r+b") as disk:
        os.pwrite(disk.fileno(), good, offset)


def test_a_device_without_its_state_partition_is_itself_and_remembers(named, cli):
    card, before = named, identity(named)
    card.update(2)
    with without(card, "state"):
        card.boot()
        assert identity(card) == before
        assert "its copy on the data partition stands in" in card.status()["warnings"][0]
        with card.device() as device:
            assert (device.remembers, device.id) == (True, "pole-9")
        card.apply(3)
        for _ in range(3):  # each trial is reset
            assert (card.boot(), card.boot()) == (3, 2)
        assert (card.states()["3"], card.one_shot()) == ("rejected", None)
        history = card.history()
        assert ("2", "committed") in history

        card.power_off()
        status = json.loads(cli("status", "--json", "--disk", card.path).stdout)
        assert [release["state"] for release in status["releases"] if release["version"] == "3"] == [
            "rejected"
        ]
        for refused in (["factory-reset", "--yes"], ["provision", "--hostname", "other"]):
            assert "state partition cannot be mounted" in cli(*refused, "--disk", card.path, status=1).stderr
    card.boot()
    with without(card, "data"):
        card.boot()
        assert (card.history(), identity(card)) == (history, before)
        with without(card, "state"):
            card.boot()
            with card.device() as device:
                assert not device.remembers


def test_a_state_partition_that_is_made_anew_is_filled_from_the_copy(named):
    card, before = named, identity(named)
    card.update(2)
    card.factory_reset(keep_setup=True)
    card.boot()
    history = card.history()
    card.power_off()
    card.plug_in()
    sh("mkfs.btrfs", "--force", "--mixed", f"{card.loop}p3")
    card.boot()
    assert (identity(card), card.history(), card.status()["warnings"]) == (before, history, [])


def test_a_file_that_cannot_be_read_is_set_aside_and_restored(card):
    token = put(card.run, "state/token", content := noise("token", 9000), 0o600)
    machine_id = (card.run / "state/machine-id").read_text()
    copy_identity(card)
    put(card.run, "state/machine-id", "damaged")
    for _ in range(2):  # Btrfs has two copies
        card.rot(content, "state")
    card.boot()
    assert (card.run / "state/machine-id").read_text() == machine_id
    assert token.read_bytes() == content
    warnings = " ".join(card.status()["warnings"])
    assert all(f"{name} on the state partition was damaged" in warnings for name in ("machine-id", "token"))


def test_the_copy_is_private_small_and_written_only_for_a_change(named):
    card, copy = named, named.run / "data/identity.tar"
    before = copy.stat()
    put(card.run, "state/app/large", bytes(100_000))
    card.update(2)
    card.boot()
    assert (copy.stat().st_ino, before.st_mode & 0o777) == (before.st_ino, 0o600)

    (card.run / "state/wifi.conf").unlink()
    copy_identity(card)
    assert b"wifi.conf" not in copy.read_bytes()


def test_a_machine_id_that_was_removed_is_made_anew(card):
    """As from a card that is to be the pattern for others."""
    old = (path := card.run / "state/machine-id").read_text()
    path.unlink()
    card.boot()
    assert old != path.read_text() == (card.root / "etc/machine-id").read_text()


def test_the_machine_id_of_an_earlier_release_stands_in_too(card):
    old = (card.root / "etc/machine-id").read_text()
    (card.run / "data/identity.tar").unlink()
    with without(card, "state"):
        card.boot()
        assert (card.run / "state/machine-id").read_text() == old


def test_a_read_only_state_partition_stops_no_update(card):
    sh("mount", "-o", "remount,ro", card.run / "state")
    card.apply(2)
    assert (card.boot(), card.history()[0]) == (2, ("2", "staged"))


def test_the_reserve_makes_room_for_a_copy_that_stands_in(card):
    card.update(2)
    with without(card, "state"):
        card.boot()
        fill(card.root / "var/filler", spare=0)
        card.rollback()
        assert (card.boot(), card.states()["2"]) == (1, "rejected")


def test_a_device_that_can_remember_nothing_gives_each_release_one_try(card, site, releases):
    settings = {"Channel": f"{site.url}/stable", "RebootWindow": "always"}
    site.publish(releases.bundle(2))
    with site.serve(), without(card, "state"), without(card, "data"):
        card.boot()
        card.configure(**settings)
        assert card.run_timer()
        assert (card.boot(), card.boot()) == (2, 1)
        card.configure(**settings)
        assert not card.run_timer()
        site.publish(releases.bundle(3))
        assert card.run_timer()
        assert (card.boot(), card.commit()) == (3, "done")
