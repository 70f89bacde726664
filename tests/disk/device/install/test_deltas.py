"""Deltas on a device, and what an update fetches, reads and writes."""

import gzip
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from abupdate.errors import Error
from abupdate.service import operations
from abupdate.vm.server import FileServer, RangeHandler
from cards import Card, Releases, fill, make_tree, request, sh
from trees import bundle_of, delta_of, noise, picture, put


def offer(server, file):
    return f"http://127.0.0.1:{server.server_port}{server.offer(file)}"


def test_a_chain_of_deltas_gives_each_built_tree(card, releases):
    for number in (2, 3, 4):
        assert card.apply(releases.delta(number - 1, number)) == "reboot-needed"
        assert card.boot() == number
        card.commit()
        card.expect_whole()
    assert card.apply(releases.delta(3, 4)) == "nothing-to-do"
    card.expect_tidy()


def test_a_delta_of_an_archive_leaves_no_file_open_on_a_disk(releases, key, strategy, tmp_path, cli):
    def files(number):
        text = noise("text", 400_000).hex() + str(number)
        return {"usr/zz.gz": gzip.compress(text.encode(), mtime=0)}

    (tmp_path / "releases").mkdir()
    own = Releases(tmp_path / "releases", key, files)
    card = Card(own.image(tmp_path / "card.img", strategy), own)
    try:
        answer = cli("apply", own.delta(1, 2), "--disk", card.path, "--json")
        assert json.loads(answer.stdout)["result"] == "reboot-needed"
        assert not sh("losetup", "--associated", card.path).stdout
        assert card.boot() == 2
        card.expect_whole()
    finally:
        card.power_off()


def test_a_delta_from_another_release_is_not_downloaded(card, releases, server, capsys):
    url = offer(server, releases.delta(2, 3))
    with pytest.raises(Error, match="delta from release 2, and the running release 1 differs"):
        card.apply(url)
    assert server.bytes_sent <= 2048
    assert card.states() == {"1": "committed"}

    server.offer(releases.bundle(3))
    assert card.apply(url, dry_run=True) == "update-available"
    assert card.apply(url) == "reboot-needed"
    assert "taking http" in capsys.readouterr().err
    card.expect_whole()


@pytest.mark.parametrize(
    ("name", "content"),
    [("large", noise("large", 1_500_000)[6 * 2**18 - 2**18 :]), ("moved", noise("moved", 40_000))],
    ids=["patched", "moved"],
)
def test_a_rotten_base_is_found_before_the_patches_are_fetched(card, releases, server, capsys, name, content):
    card.rot(content)
    card.boot()
    url = offer(server, releases.delta(1, 2))
    with pytest.raises(Error, match=f"/{name} is damaged in the running release 1"):
        card.apply(url)
    assert "Downloading" not in capsys.readouterr().err
    server.offer(releases.bundle(2))
    assert card.apply(url) == "reboot-needed"
    assert card.boot() == 2
    card.expect_whole([card.entries()[-1]])


class WithoutRange(RangeHandler):
    def do_GET(self):
        del self.headers["Range"]
        super().do_GET()


@pytest.mark.strategy("snapshot")
@pytest.mark.parametrize("handler", [RangeHandler, WithoutRange])
@pytest.mark.parametrize("as_delta", [True, False])
def test_a_dry_run_gives_the_bytes_that_are_then_fetched(card, releases, handler, as_delta):
    with FileServer(handler) as server:
        url = offer(server, releases.delta(1, 3) if as_delta else releases.bundle(3))
        figures = operations.apply(card.access(), url, request(dry_run=True)).figures
        assert not list(card.run.glob("data/downloads/*"))
    with FileServer(handler) as server:
        card.apply(offer(server, releases.delta(1, 3) if as_delta else releases.bundle(3)))
    assert abs(figures["bytes_to_fetch"] - server.bytes_sent) <= 2048


def traffic(card):
    sh("sync", "-f", card.run / "system")
    fields = (
        Path("/sys/class/block", (card.run / "partitions/system").resolve().name, "stat").read_text().split()
    )
    return int(fields[2]) * 512, int(fields[6]) * 512


@pytest.mark.strategy("snapshot")
@pytest.mark.parametrize("as_delta", [True, False])
def test_a_change_in_a_large_file_is_all_that_is_read_and_written(card, key, tmp_path, as_delta):
    content = noise("huge", 40 << 20)
    for name, data in (("old", content), ("new", content[: 9 << 20] + b"!" + content[(9 << 20) + 1 :])):
        put(make_tree(tmp_path / name, 2, key), "usr/huge", data)
    delta = delta_of(tmp_path / "old", tmp_path / "new", tmp_path / "delta.abu", key)
    card.apply(tmp_path / "old.abu")
    card.boot()
    card.commit()
    card.boot()
    boot_files, (read, written) = card.fat("mdir", "-b", "::/abupdate"), traffic(card)
    card.apply(delta if as_delta else tmp_path / "new.abu")
    assert traffic(card)[0] - read < 8 << 20
    assert traffic(card)[1] - written < 3 << 20
    assert card.fat("mdir", "-b", "::/abupdate") == boot_files
    assert picture(card.run / "system/releases/3/root") == picture(tmp_path / "new")


@pytest.mark.strategy("snapshot")
def test_space_that_runs_out_while_writing_comes_back(card, key, tmp_path):
    """Something else takes the space after the check, while the download runs."""
    put(make_tree(tmp_path / "tree", 2, key), "usr/payload", noise("payload", 30 << 20))
    system = card.run / "system"

    class Filling(RangeHandler):
        def send_part(self, file, start, end):
            if end - start > 1 << 20 and not (system / "filler").exists():
                with card.system():
                    fill(system / "filler", 16 << 20)
            super().send_part(file, start, end)

    with FileServer(Filling) as server:
        url = offer(server, bundle_of(tmp_path / "tree", tmp_path / "2.abu", key, version="2"))
        with pytest.raises(OSError, match="No space left"):
            card.apply(url)
        assert (card.one_shot(), card.states()) == (None, {"1": "committed"})
        assert sorted(os.listdir(system)) == ["filler", "releases"]
        with card.system():
            put(system, "room", noise(1, 12 << 20)).unlink()
            (system / "filler").unlink()
        server.bytes_sent = 0
        assert card.apply(url) == "reboot-needed"
    assert server.bytes_sent <= 2048


@pytest.mark.strategy("snapshot")
def test_apply_runs_at_the_lowest_priority(cards, releases):
    seen = []

    class Looking(RangeHandler):
        def do_GET(self):
            while not started:
                time.sleep(0.01)
            seen.append((os.getpriority(os.PRIO_PROCESS, started[0]), sh("ionice", "-p", started[0]).stdout))
            super().do_GET()

    started = []
    with FileServer(Looking) as server:
        command = [
            sys.executable,
            "-m",
            "abupdate",
            "apply",
            offer(server, releases.bundle(2)),
            "--disk",
            cards().path,
        ]
        with subprocess.Popen(command, start_new_session=True) as process:
            started.append(process.pid)
    assert (process.returncode, set(seen)) == (0, {(19, b"idle\n")})
