"""Finding damage, and repairing it."""

import json
import mmap
import os

import pytest

from abupdate.device.install import verify
from abupdate.disk import table
from abupdate.errors import Error
from cards import sh
from trees import noise, put

snapshot_only = pytest.mark.strategy("snapshot")
PLUGIN, LARGE = noise("plugin", 9000), noise("large", 1_500_000)


def findings(card):
    with card.device(write=False) as device:
        return {found.path: found.what for found in verify.verify(device, device.running)}


def url(server, file):
    return f"http://127.0.0.1:{server.server_port}{server.offer(file)}"


def scrub(card, cli):
    cli("boot", "scrub", card.run)
    return card.status()["scrub"]["partitions"]


def test_rot_is_found_and_repaired_by_a_trial(card, cli, releases):
    card.update(2)
    assert (findings(card), card.repair(releases.bundle(2))) == ({}, "nothing-to-do")
    assert {result["errors"] for result in scrub(card, cli).values()} == {0}
    card.rot(LARGE)
    assert "/usr/large: unreadable\n" in cli("verify", "--disk", card.path, status=1).stdout
    card.boot()
    assert scrub(card, cli)[card.booted] == {"finished": True, "errors": 1, "repaired": 0}
    assert findings(card) == {"/usr/large": ["unreadable"]}
    assert card.status()["disk_errors"][card.booted]["corruption"] > 0

    with pytest.raises(Error, match="release 1 is not the running 2"):
        card.repair(releases.bundle(1))
    with pytest.raises(Error, match="a delta cannot repair"):
        card.repair(releases.delta(1, 2))
    for _ in range(2):
        assert card.repair(releases.bundle(2)) == "reboot-needed"
    assert card.start()["abupdate.trial"] == "1"
    card.settle()
    assert (card.commit(), findings(card)) == ("done", {})
    card.expect_whole(card.entries()[:1])
    assert card.status()["rollback_to"] == ("1" if card.booted == "system" else None)
    card.power_off()
    assert "has errors (1 found, 0 repaired)" in cli("status", "--disk", card.path).stdout


@snapshot_only
def test_every_kind_of_difference_is_named_and_only_that_is_fetched(card, cli, releases, server):
    with card.system() as top:
        root = top / "releases/1/root"
        sh("btrfs", "property", "set", "-ts", root, "ro", "false")
        times = (root / "etc/shipped.conf").stat().st_mtime_ns
        (root / "etc/shipped.conf").write_text("from 9")
        os.utime(root / "etc/shipped.conf", ns=(times, times))
        os.chown(root / "usr/bin/ping", 5, 5)
        put(root, "usr/bin/twin", "marked")
        put(root, "usr/bin/stranger", "")
        sh("rm", "-r", root / "usr/shared")
        (root / "usr/shared").symlink_to("/etc")
    assert findings(card) == {
        "/etc/shipped.conf": ["content"],
        "/usr": ["time"],
        "/usr/bin": ["time"],
        "/usr/bin/ping": ["mode", "owner", "attributes"],
        "/usr/bin/stranger": ["extra"],
        "/usr/bin/twin": ["links"],
        "/usr/shared": ["type"],
        "/usr/shared/new1": ["missing"],
    }
    card.power_off()
    assert len(json.loads(cli("verify", "--json", "--disk", card.path, status=1).stdout)["damaged"]) == 8
    cli("verify", "--disk", card.path, "--repair", url(server, releases.bundle(1)))
    assert server.bytes_sent < releases.bundle(1).stat().st_size / 2
    card.boot()
    card.expect_whole(card.entries()[1:])


@snapshot_only
def test_rot_behind_the_page_cache_is_found(card, releases):
    with (card.root / "opt/app/plugins/same").open("rb") as file:
        assert file.read() == PLUGIN
        part = table.read(card.path)["system"]
        with card.path.open("r+b") as image, mmap.mmap(image.fileno(), 0) as disk:
            disk[disk.find(PLUGIN[:64], part.offset)] ^= 1
        assert os.pread(file.fileno(), 9000, 0) == PLUGIN
        assert findings(card) == {"/opt/app/plugins/same": ["unreadable"]}
        card.repair(releases.bundle(1))
    card.boot()
    assert findings(card) == {}


@snapshot_only
def test_a_damaged_boot_file_and_manifest(card, releases):
    kernel = card.entries()[0]["linux"]
    card.put_on_esp(kernel.lstrip("/"), b"rotten")
    assert findings(card) == {kernel: ["content"]}
    assert (card.repair(releases.bundle(1)), findings(card)) == ("done", {})
    with card.system() as top:
        put(top, "releases/1/manifest", "rotten")
    assert findings(card) == {"manifest": ["content"]}
    assert card.repair(releases.bundle(1)) == "reboot-needed"
    card.boot()
    assert findings(card) == {}


def test_an_update_does_not_inherit_rot_that_a_scrub_has_found(card, cli):
    card.rot(PLUGIN)
    card.boot()
    scrub(card, cli)
    card.boot()
    card.update(2)
    card.boot()
    assert findings(card) == {}


@snapshot_only
def test_a_scrub_repairs_the_state_partition_from_its_second_copy(card, cli):
    content = noise("calibration", 100_000)  # too large for the copy, whose reading would repair it
    put(card.run, "state/calibration", content)
    card.rot(content, "state")
    card.boot()
    assert scrub(card, cli)["state"] == {"finished": True, "errors": 1, "repaired": 1}
    assert scrub(card, cli)["state"]["errors"] == 0
