"""A clock that certificates move. This machine's is left alone."""

import time
from datetime import UTC, datetime
from types import SimpleNamespace

import pytest

from abupdate.sources import clock

DAY = 86400
TODAY, FAR = (int(datetime(year, 1, 1, tzinfo=UTC).timestamp()) for year in (2027, 2099))


@pytest.fixture
def device(monkeypatch, tmp_path):
    device = SimpleNamespace(
        now=TODAY, meets=lambda start: clock.Clock(tmp_path).move_into(start, start + 90 * DAY)
    )
    own = {"time": lambda: device.now, "clock_settime": lambda _, moment: setattr(device, "now", moment)}
    monkeypatch.setattr(clock, "time", SimpleNamespace(**vars(time) | own))
    return device


@pytest.mark.parametrize(("start", "expected"), [(-10, 5), (20, 20)])
def test_a_jump_is_taken_back_by_the_next_real_certificate(device, start, expected):
    assert device.meets(FAR)
    device.now += 5 * DAY
    assert device.meets(FAR + 400 * DAY)
    assert device.meets(TODAY + start * DAY)
    assert device.now == TODAY + expected * DAY


def test_what_has_expired_by_the_devices_own_count_stays_expired(device):
    assert not device.meets(TODAY - 91 * DAY)
    assert device.meets(FAR)
    device.now += 100 * DAY
    assert (device.meets(TODAY), device.now) == (False, FAR + 100 * DAY)


def test_a_valid_certificate_moves_nothing(device):
    assert (device.meets(TODAY - DAY), device.now) == (False, TODAY)


def test_a_time_server_has_the_last_word(device, tmp_path):
    assert device.meets(TODAY + 200 * DAY)
    clock.Clock(tmp_path).confirm()
    assert not device.meets(TODAY)
