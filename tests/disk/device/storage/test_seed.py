"""What only the seed strategy does."""

import fcntl
import os
import shutil
import signal
import time
from pathlib import Path

import pytest

from abupdate.device.storage import seed
from abupdate.errors import Error
from abupdate.process import BASE_ENVIRONMENT
from cards import make_tree, script, sh
from trees import bundle_of, flip, noise, picture, put

pytestmark = pytest.mark.strategy("seed")


def superblock(card, partition):
    return sh("btrfs", "inspect-internal", "dump-super", card.run / "partitions" / partition).stdout.decode()


@pytest.fixture
def large(tmp_path, key):
    """The bundle of a release with further bytes, which are different in each release."""

    def make(number, content):
        tree = make_tree(tmp_path / f"tree{number}", number, key)
        put(tree, "usr/payload", content)
        return bundle_of(tree, tmp_path / f"{number}.abu", key, version=str(number))

    return make


def test_the_running_partition_is_never_written(card):
    card.update(2)
    assert (card.booted, card.status()["strategy"]) == ("system-b", "seed")
    assert "SEEDING" in superblock(card, "system-b")
    proven = card.digest("system-b")
    card.apply(3)
    assert card.digest("system-b") == proven
    card.apply(4)  # in the same boot, when the sprout serves the running root
    assert card.digest("system-b") == proven
    assert picture(card.root / "usr") == picture(card.releases.tree(2) / "usr")
    assert (card.boot(), card.booted) == (4, "system-a")
    card.fail()
    assert card.boot() == 2
    assert card.digest("system-b") == proven
    card.expect_whole()


def test_each_partition_stands_without_the_other(card):
    card.update(2)
    card.power_off()
    card.plug_in()
    sh("blkdiscard", "--force", f"{card.loop}p4")
    assert card.boot() == 2
    assert picture(card.root / "usr") == picture(card.releases.tree(2) / "usr")
    with pytest.raises(Error):
        card.rollback()
    assert card.status()["default"] == "2"
    card.update(3)


def test_twenty_cycles_do_not_creep(card):
    used = []
    for number in range(2, 22):
        card.update(number)
        assert card.booted == ("system-a", "system-b")[number % 2 == 0]
        used.append(shutil.disk_usage(card.run / "system").used)
    card.expect_whole()
    card.expect_tidy()
    assert max(used[10:]) <= max(used[:10]) + 65536, used


def test_status_says_when_the_fallback_is_gone(card):
    card.update(2)
    assert card.status()["rollback_to"] == "1"
    card.apply(3)
    assert (card.status()["rollback_to"], card.states()) == (None, {"2": "committed", "3": "staged"})
    card.rollback()
    with pytest.raises(Error, match="no earlier release"):
        card.rollback()


def test_a_bad_bundle_a_dead_link_or_a_large_release_does_not_cost_the_fallback(card, large, server):
    card.update(2)
    before = card.digest("esp", *card.systems)
    damaged = large(3, noise(1, 3 << 20))
    flip(damaged, -(1 << 20))
    url = f"http://127.0.0.1:{server.server_port}"
    for source, cause in [
        (damaged, "damaged"),
        (url + server.offer(damaged), "damaged"),
        (url + "/gone.abu", "404"),
        (large(4, b"12345678" * (56 << 20)), "too little space on the system partition"),
    ]:
        with pytest.raises(Error, match=cause):
            card.apply(source)
        assert card.digest("esp", *card.systems) == before
    assert card.status()["rollback_to"] == "1"


def test_a_release_that_fits_only_alone_gets_a_fresh_filesystem(card, large):
    card.apply(large(2, os.urandom(1 << 20) * 200))
    card.boot()
    card.commit()
    card.apply(large(3, os.urandom(1 << 20) * 200))
    assert card.boot() == 3
    assert os.listdir(card.run / "system/releases") == ["3"]


def test_a_seed_with_a_bad_block_is_not_merged(card, capsys):
    card.rot(noise("plugin", 9000))  # a file that the next release has too
    card.boot()
    damaged = card.digest("system-a")
    card.apply(2)
    card.apply(3)
    assert "is damaged" in capsys.readouterr().err
    assert card.digest("system-a") == damaged
    assert card.boot() == 3
    assert picture(card.run / "system/releases/3/root") == picture(card.releases.tree(3))
    card.commit()
    card.update(4)
    card.expect_whole()


@pytest.mark.parametrize("reboot", [False, True])
def test_a_merge_that_is_killed_midway_is_finished(card, large, releases, reboot):
    card.apply(large(2, noise(1, 1 << 20) * 150))
    card.boot()
    card.commit()
    proven, bundle = card.digest("system-b"), releases.bundle(3)
    counters = Path(f"/sys/class/block/{Path(card.loop).name}p4/stat")
    start = int(counters.read_text().split()[6])
    child = os.fork()
    if not child:
        os.setpgid(0, 0)
        try:
            card.apply(bundle)
        finally:
            os._exit(1)
    while int(counters.read_text().split()[6]) - start < (20 << 20) / 512:
        assert os.waitpid(child, os.WNOHANG) == (0, 0)
        time.sleep(0.001)
    os.killpg(child, signal.SIGKILL)
    os.waitpid(child, 0)
    sh("btrfs", "filesystem", "resize", "--enqueue", "0:+0", card.run / "system", check=False)  # waits for it
    assert sh("btrfs", "device", "stats", card.run / "system").stdout.count(b"write_io_errs") == 2
    assert card.states() == {"2": "committed"}

    if reboot:
        card.power_off()
        card.plug_in()
        refusal = script("mark-seed", f"{card.loop}p4", card.work, check=False)
        assert b"merge was not finished" in refusal.stderr
        assert card.boot() == 2
    card.update(3)
    assert picture(card.run / "system/releases/3/root") == picture(releases.tree(3))
    assert card.digest("system-b") == proven


def test_no_wait_for_the_kernel_is_endless(card, monkeypatch, tmp_path):
    monkeypatch.setattr(seed, "_STALL_LIMIT", 0.5)
    earlier = os.open(card.run / "partitions", os.O_RDONLY)
    fcntl.flock(earlier, fcntl.LOCK_EX)  # as a `btrfs device add` does that a killed updater has left
    with pytest.raises(Error, match="earlier 'btrfs device add' has not ended"):
        card.apply(2)
    os.close(earlier)

    stuck = f'#!/bin/sh\n[ "$2" != remove ] || exec sleep 600\nexec {shutil.which("btrfs")} "$@"\n'
    programs = put(tmp_path, "bin/btrfs", stuck, 0o755).parent
    with monkeypatch.context() as patch, pytest.raises(Error, match="merge has written nothing"):
        patch.setitem(BASE_ENVIRONMENT, "PATH", f"{programs}:{BASE_ENVIRONMENT['PATH']}")
        card.apply(2)
    monkeypatch.undo()
    card.update(2)
    card.expect_whole()
