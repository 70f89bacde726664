"""The reboot window."""

import time

import pytest

from abupdate.parsing import weekly_times
from abupdate.service import policy

HOUR = 3600


def at(text):
    return time.strptime(f"2026-06-0{'MoTuWeThFrSaSu'.index(text[:2]) // 2 + 1} {text[3:]}", "%Y-%m-%d %H:%M")


@pytest.mark.parametrize(
    ("text", "now", "hours_until", "hours_open"),
    [
        ("02:00-04:00", "Mo 01:00", 1, 2),
        ("02:00-04:00", "Mo 02:00", 0, 2),
        ("2:00 \u2013 4:00", "Mo 03:30", 0, 0.5),
        ("02:00-04:00", "Su 04:00", 22, 2),
        ("Sun\u00a023:00-01:00", "Mo 00:30", 0, 0.5),
        ("SAT, sunday 23:00-01:00", "Tu 00:00", 4 * 24 + 23, 2),
        ("Mon..Fri 22:00-24:00", "Sa 00:00", 2 * 24 + 22, 2),
        ("Fri-Mon 00:00-24:00", "Su 12:00", 0, 12),
    ],
)
def test_when_it_opens(text, now, hours_until, hours_open):
    assert policy.opens(weekly_times(text), at(now)) == (hours_until * HOUR, hours_open * HOUR)


def test_always_and_never():
    assert policy.opens(weekly_times("Always"), at("Su 23:59"))[0] == 0
    assert policy.opens(weekly_times("never"), at("Su 23:59")) is None


@pytest.mark.parametrize(
    "text", ["2-4", "02:00", "03:00-03:00", "24:00-01:00", "22:00-24:30", "Mo 1:00-2:00", "Sat"]
)
def test_what_is_not_a_window(text):
    with pytest.raises(ValueError, match="02:00-04:00"):
        weekly_times(text)
