"""Decoding ahead in further processes saves time, and never changes the result."""

import os
from array import array

import pytest

from abupdate.release import helpers
from abupdate.release.helpers import Helpers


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
