"""Decoding ahead in further processes saves time, and never changes the result."""

import os
from array import array

import pytest

from abupdate.release import delta, helpers
from abupdate.release.bundle import open_bundle
from abupdate.release.extract import extract
from abupdate.release.helpers import Helpers
from trees import delta_of, noise, picture, put


@pytest.fixture(autouse=True)
def three(monkeypatch):
    monkeypatch.setattr(helpers, "_count", lambda: 3)


def chunk(place):
    return place.to_bytes(4) * 60_000


def test_chunks_come_in_turn_and_other_requests_disturb_nothing():
    ahead = Helpers(array("q", range(0, 200, 2)))
    with ahead.running(chunk):
        assert [ahead.take(place) for place in (150, 1, 999)] == [None] * 3
        assert [ahead.take(place) for place in (0, 2, 12, 4, 14)] == [
            *map(chunk, (0, 2, 12)),
            None,
            chunk(14),
        ]
    assert ahead.take(16) is None


def test_a_helper_that_dies_leaves_its_share_to_the_writer():
    ahead = Helpers(range(9))
    with ahead.running(lambda place: os._exit(1) if place == 1 else chunk(place)):
        assert [place for place in range(9) if ahead.take(place) != chunk(place)] == [1, 4, 7]


def test_no_helper_outlives_a_writer_that_stops_early():
    ahead = Helpers(range(999))
    with ahead.running(lambda place: b"%9d" % os.getpid() * 20_000):
        pids = {int(ahead.take(place)[:9]) for place in range(3)}
    assert [os.path.exists(f"/proc/{pid}") for pid in pids] == [False] * 3


@pytest.mark.parametrize(("most", "started"), [(41, 3), (40, 0)])
def test_a_release_with_many_paths_spends_no_memory_on_helpers(tmp_path, key, monkeypatch, most, started):
    for number in range(40):
        put(tmp_path / "old", str(number), noise(number, 100))
        put(tmp_path / "new", str(number), noise(number, 100) + b"more")
    made = delta_of(tmp_path / "old", tmp_path / "new", tmp_path / "delta.abu", key)
    forks, fork = [], os.fork
    monkeypatch.setattr(delta, "_MOST_PATHS_HELPED", most)
    monkeypatch.setattr(os, "fork", lambda: forks.append(1) or fork())
    with open_bundle(str(made), None) as bundle:
        extract(bundle, tmp_path / "out", base=tmp_path / "old")
    assert (len(forks), picture(tmp_path / "out")) == (started, picture(tmp_path / "new"))
