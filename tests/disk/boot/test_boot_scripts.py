"""The shell that runs in the initrd and early in the boot."""

import itertools
import os
import random
import shutil

import pytest

from abupdate.build.image import disk_image
from abupdate.disk import table
from abupdate.encode import pack
from abupdate.errors import Error
from abupdate.release.version import compare
from abupdate.service import metrics
from cards import make_tree, script, sh
from trees import put


def clone_of(card, cards):
    sh("cp", "--sparse=always", card.path, card.path.with_name("clone.img"))
    return cards(card.path.with_name("clone.img"))


@pytest.mark.strategy("snapshot")
def test_two_copies_of_one_card_are_refused(cards, tmp_path):
    card = cards()
    clone = clone_of(card, cards)
    result = script(
        "find-disk", card.esp_uuid(), tmp_path / "run", card.plug_in(), clone.plug_in(), check=False
    )
    assert result.returncode == 1
    assert b"copies of one disk" in result.stderr
    assert not (tmp_path / "run").exists()


def test_after_its_first_boot_a_card_is_told_from_its_clones(cards, tmp_path):
    card = cards()
    clone = clone_of(card, cards)
    card.boot()
    card.fit_disk()
    for disks in itertools.permutations([card.plug_in(), clone.plug_in()]):
        script("find-disk", card.esp_uuid(), tmp_path / "run", *disks)
        assert os.readlink(tmp_path / "run/partitions" / card.booted) == f"{card.loop}p4"
    before = clone.digest(*table.read(clone.path))
    card.update(2)
    assert clone.digest(*table.read(clone.path)) == before


def test_the_data_partition_grows_once_and_the_hybrid_mbr_stays(cards):
    card = cards()
    before = table.read(card.path)
    with card.path.open("r+b") as disk:
        mbr = disk.read(512)
        disk.truncate(4 << 30)
    card.boot()
    card.fit_disk()
    after = table.read(card.path)
    assert {**after, "data": None} == {**before, "data": None}
    assert after["data"].size % 4096 == 0  # or LUKS refuses it
    assert (4 << 30) - after["data"].offset - shutil.disk_usage(card.root / "var").total < 2 << 20
    with card.path.open("rb") as disk:
        assert disk.read(512) == mbr

    sh("blockdev", "--setro", card.loop)
    try:
        card.fit_disk()  # so it writes nothing
    finally:
        sh("blockdev", "--setrw", card.loop)


@pytest.mark.parametrize("offset", [512, 1024, -512, -33 * 512])
@pytest.mark.strategy("snapshot")
def test_a_damaged_copy_of_the_table_is_repaired(card, offset):
    card.fit_disk()
    card.power_off()
    with card.path.open("r+b", buffering=0) as disk:
        position = disk.seek(offset, os.SEEK_END if offset < 0 else os.SEEK_SET)
        good = disk.read(512)
        os.pwrite(disk.fileno(), bytes(512), position)
        card.boot()
        card.fit_disk()
        assert os.pread(disk.fileno(), 512, position) == good


@pytest.mark.parametrize("partition", ["data", "state"])
def test_without_a_partition_the_device_boots_says_so_and_takes_an_update(card, server, releases, partition):
    identity = (card.root / "etc/machine-id").read_text()
    card.power_off()
    with card.path.open("r+b") as disk:
        os.pwrite(disk.fileno(), bytes(1 << 20), table.read(card.path)[partition].offset)
    card.boot()
    assert partition in card.status()["warnings"][0]
    assert (card.root / "etc/machine-id").read_text() == identity
    put(card.root, "etc/writable", "yes")
    put(card.root, "var/writable", "yes")
    card.apply(f"http://127.0.0.1:{server.server_port}{server.offer(releases.bundle(2))}")
    assert card.boot() == 2
    card.commit()
    assert card.boot() == 2


def test_etc_follows_the_release_except_where_it_was_changed(card):
    card.apply(2)
    put(card.root, "etc/late", "after staging")
    (card.root / "etc/shipped.conf").unlink()
    card.boot()
    assert (card.root / "etc/late").read_text() == "after staging"
    assert not (card.root / "etc/shipped.conf").exists()
    put(card.root, "etc/late", "in the trial")
    card.fail()
    card.boot()
    assert (card.root / "etc/late").read_text() == "after staging"
    assert [path.read_text() for path in card.run.glob("data/set-aside/*/upper/late")] == ["in the trial"]


@pytest.mark.strategy("snapshot")
def test_an_entry_is_demoted_only_if_another_is_committed(card, tmp_path):
    card.update(2)
    card.apply(3)
    card.fat("mcopy", "-s", "::/loader/entries", tmp_path)
    before = (tmp_path / "entries/abupdate-2.conf").read_bytes()
    results = [script("demote", tmp_path / "entries", n, check=False).returncode for n in (3, 2, 1)]
    assert results == [1, 0, 1]
    assert (tmp_path / "entries/abupdate-2.conf").read_bytes() == before.replace(b"sort-key a", b"sort-key y")


def test_an_image_refuses_what_it_would_lose(tmp_path, key):
    tree = make_tree(tmp_path / "tree", 2, key)
    with pytest.raises(Error, match="device node /dev/node"):
        disk_image.fit_for_mkfs(tree, pack.describe(tree, version="2", compatible="box"))


def test_versions_are_ordered_as_systemd_orders_them():
    rng = random.Random(1)
    parts = ["0", "1", "01", "2", "10", "a", "B", "rc", ".", ".", "-", "~", "^", "+", "_"]
    for _ in range(400):
        common = "1" + "".join(rng.choices(parts, k=rng.randrange(3)))
        a, b = (common + "".join(rng.choices(parts, k=rng.randrange(4))) for _ in "ab")
        expected = {0: 0, 11: 1, 12: -1}[
            sh("systemd-analyze", "compare-versions", a, b, check=False).returncode
        ]
        assert compare(a, b) == expected, (a, b)


@pytest.mark.strategy("snapshot")
def test_a_user_reaches_the_metrics_and_their_own_folder_and_nothing_else(card):
    def readable():
        """By user 900, who knows every name."""
        names = [str(path.relative_to(card.run)) for path in card.run.rglob("*") if path.is_file()]
        script = 'for name; do [ ! -r "$name" ] || echo "$name"; done'
        command = ["setpriv", "--reuid=900", "--regid=900", "--clear-groups", "sh", "-c", script, "sh"]
        return set(sh("env", "-C", card.run, *command, *names).stdout.decode().split())

    # With the modes that a closed folder above them used to make safe.
    for name, owner in {"token": 0, ".hidden": 0, "other/key": 901, "app/key": 900}.items():
        path = put(card.run / "state", name, "secret")
        os.chown(path.parent if "/" in name else path, owner, owner)
    card.apply(2)
    assert card.boot() == 2
    card.commit()
    card.this_boot.note_check("error", "a message with an address")
    with card.device(write=False) as device:
        metrics.write(device)
    harmless = {"install", "partition", "etc-changes", "healthy", "counted", "trial"}
    assert readable() - harmless == {"metrics/abupdate.prom", "state/app/key"}
