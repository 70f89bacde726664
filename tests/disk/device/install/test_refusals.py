"""Bad input, full partitions and a damaged boot partition."""

import json
import os
import re
import shutil
import struct
import subprocess

import pytest

from abupdate.disk import table
from abupdate.errors import Error
from abupdate.signing import keys
from cards import fill, make_tree, sh
from trees import bundle_of, flip, noise, picture, put


@pytest.fixture
def variant(tmp_path, key):
    """The bundle of release 3, after `change` has been at its tree."""

    def make(change=lambda tree: None, *, signer=key, **names):
        tree = make_tree(tmp_path / "tree", 3, key)
        change(tree)
        return bundle_of(tree, tmp_path / "variant.abu", signer, **{"version": "3", **names})

    return make


def changed(path, how):
    how(path)
    return path


# The headers of an EFI program with one section, of 5000 bytes at offset 4096.
CUT_KERNEL = struct.pack("<2s58xI4s2xH12xH2x16xII16x", b"MZ", 64, b"PE\0\0", 1, 0, 5000, 4096).ljust(9095)

BAD = {
    "no trusted signature": lambda make, work: make(signer=keys.generate(work / "other")),
    "do not match their hash": lambda make, work: changed(make(), lambda path: flip(path, -20)),
    "should have": lambda make, work: changed(make(), lambda path: os.truncate(path, 99_999)),
    "web page": lambda make, work: put(work, "a.abu", "<html>Not found</html>"),
    "disk image": lambda make, work: work / "cards/card0.img",
    "is for 'toaster'": lambda make, work: make(compatible="toaster"),
    "older than": lambda make, work: make(version="1~rc1"),
    "has no kernel": lambda make, work: make(lambda tree: shutil.rmtree(tree / "usr/lib/modules")),
    "it has 9095 of 9096 bytes": lambda make, work: make(
        lambda tree: put(tree, "usr/lib/modules/6.1/vmlinuz", CUT_KERNEL)
    ),
    "has no initrd": lambda make, work: make(lambda tree: (tree / "usr/lib/modules/6.1/initrd").unlink()),
    "cmdline is not valid": lambda make, work: make(
        lambda t: put(t, "usr/lib/kernel/cmdline", "abupdate.trial=0")
    ),
    "too little space on the system": lambda make, work: make(
        lambda t: put(t, "big", b"12345678" * (128 << 20))
    ),
}


@pytest.mark.strategy("snapshot", full="seed")
@pytest.mark.parametrize("cause", BAD)
def test_a_bad_bundle_gets_one_error_and_the_staged_release_stays(
    cards, releases, variant, tmp_path, cli, cause
):
    card = cards()
    cli("apply", releases.bundle(2), "--disk", card.path)
    before = card.digest("esp", *card.systems), cli("status", "--json", "--disk", card.path).stdout
    result = cli("apply", BAD[cause](variant, tmp_path), "--disk", card.path, status=1)
    assert cause in result.stderr
    assert (card.digest("esp", *card.systems), cli("status", "--json", "--disk", card.path).stdout) == before


def test_an_older_release_is_taken_on_request(card):
    card.update(3)
    card.apply(2, allow_downgrade=True)
    assert card.boot() == 2
    card.expect_whole()


@pytest.mark.strategy("snapshot")
def test_a_bad_setting_is_named_with_its_line_and_stops_no_verb(card, releases, cli):
    lines = "[Update]\nNewSetting=1\nTries=three\nCheckInterval=\nTries=5\nTries=\n"
    put(card.root, "etc/abupdate/abupdate.conf", lines)
    card.update(2)
    card.power_off()
    disk, named = ["--disk", card.path], "/etc/abupdate/abupdate.conf, line 3: Tries cannot be 'three'"
    assert named in cli("apply", releases.bundle(3), *disk).stderr
    status = json.loads(cli("status", "--json", *disk).stdout)
    assert [re.search(r"line (\d)", warning)[1] for warning in status["warnings"]] == list("2346")
    assert status["trial"]["tries"] == 5
    assert named in cli("status", *disk).stdout
    assert named in cli("rollback", *disk).stderr


def test_a_full_boot_partition_is_found_before_anything_is_written(card):
    with card.device() as device:
        card.put_on_esp(
            "filler", bytes(device.loader.entries.space(device.manifest(device.running))[1] - 300_000)
        )
    before = card.digest(*card.systems)
    with pytest.raises(Error, match="too little space on the boot partition"):
        card.apply(3)
    assert (card.digest(*card.systems), card.one_shot(), card.states()) == (before, None, {"1": "committed"})
    card.fat("mdel", "::/filler")
    card.update(3)


@pytest.mark.strategy("snapshot")
def test_a_full_system_partition_is_found_before_anything_is_written(card):
    with card.system() as system:
        fill(system / "filler", 8 << 20)
    with pytest.raises(Error, match="too little space on the system partition"):
        card.apply(2)
    assert (card.one_shot(), card.states()) == (None, {"1": "committed"})


@pytest.mark.strategy("snapshot")
def test_a_full_state_partition_is_found_before_anything_is_written(card):
    (card.run / "state/reserve").unlink()
    sh("sync", "-f", card.run / "state")
    subprocess.run(["dd", "if=/dev/zero", f"of={card.run}/state/filler", "bs=64k"], capture_output=True)
    sh("sync", "-f", card.run / "state")
    with pytest.raises(Error, match="state partition cannot be written: No space"):
        card.apply(2)
    assert (card.one_shot(), card.states()) == (None, {"1": "committed"})


def test_a_damaged_boot_partition_is_repaired_before_it_is_written(card, capsys):
    # The default's kernel loses the end of its chain, which a careless write would then reuse.
    first = int(card.fat("mshowfat", f"::{card.entries()[0]['linux']}").split(b"<")[1].split(b"-")[0])
    with open(f"{card.loop}p2", "r+b") as esp:
        reserved, size = struct.unpack_from("<H20xI", esp.read(512), 14)
        for copy in range(2):
            os.pwrite(esp.fileno(), bytes(4 * 20), (reserved + copy * size) * 512 + 4 * (first + 10))
    card.apply(3)
    assert "needed a repair" in capsys.readouterr().err
    card.expect_whole()
    card.expect_tidy()
    assert b"FSCK" not in card.fat("mdir", "-b", "::")


@pytest.mark.strategy("snapshot")
def test_a_garbled_entry_is_ignored_and_then_removed(card):
    card.put_on_esp("loader/entries/abupdate-2.conf", noise(1, 400))
    assert card.states() == {"1": "committed"}
    card.update(2)
    card.expect_tidy()


def test_content_that_rotted_in_the_running_release_is_fetched_instead(card):
    card.rot(noise("moved", 40_000))
    card.boot()
    with pytest.raises(OSError, match="Input/output"):
        (card.root / "usr/share/1/moved").read_bytes()
    card.update(2)
    assert picture(card.run / "system/releases/2/root") == picture(card.releases.tree(2))


def test_the_verbs_on_a_disk_image(cards, releases, cli):
    card = cards()

    def verb(*arguments, status=0):
        return json.loads(cli(*arguments, "--json", "--disk", card.path, status=status).stdout)

    before = card.digest(*table.read(card.path))
    assert verb("status")["result"] == "nothing-to-do"
    assert verb("apply", releases.bundle(2), "--dry-run")["result"] == "update-available"
    assert card.digest(*table.read(card.path)) == before
    assert verb("apply", releases.bundle(2))["result"] == "reboot-needed"
    assert "2 (staged)" in cli("status", "--disk", card.path).stdout
    assert "has not passed" in verb("commit", status=1)["error"]
    assert verb("commit", "--force")["result"] == "done"
    assert verb("rollback")["result"] == "reboot-needed"
    assert not sh("losetup", "--associated", card.path).stdout
    assert card.boot() == 1


def test_a_card_in_a_reader_is_refused_while_it_is_mounted(card, releases, cli):
    assert "is in use" in cli("apply", releases.bundle(2), "--disk", card.loop, status=1).stderr
    assert "is in use" in cli("apply", releases.bundle(2), "--disk", card.path, status=1).stderr
    card.power_off()
    card.plug_in()
    cli("apply", releases.bundle(2), "--disk", card.loop)
    assert card.boot() == 2


@pytest.mark.strategy("snapshot")
def test_something_else_as_a_disk(cards, releases, cli, tmp_path):
    cut = cards().path
    os.truncate(cut, 400 << 20)
    for path, cause in [
        (releases.bundle(2), "not an abupdate disk"),
        (cut, "it lacks the last 1.5 GB"),
        (tmp_path, "neither a disk nor an image"),
        (tmp_path / "missing", "No such file"),
    ]:
        assert cause in cli("status", "--disk", path, status=1).stderr
    assert "--disk" in cli("status", status=1).stderr
