"""Watchdog times that a Pi's timer would cut short."""

from pathlib import Path

import pytest

from abupdate.build.steps import systemd
from trees import put

CHECKOUT = Path(__file__).parents[4]


@pytest.mark.parametrize(
    ("value", "armed", "rather"),
    [("120", 8, 127), ("2min", 8, 127), ("180s", 4, 191), ("16", 0, 31), ("1min 4s", 0, 79)],
)
def test_a_time_with_a_small_remainder_is_named(tmp_path, value, armed, rather):
    put(tmp_path, "etc/systemd/system.conf", f"[Manager]\nRuntimeWatchdogSec = {value}\n")
    [finding] = systemd.check_watchdog(tmp_path)
    assert finding.message.startswith("/etc/systemd/system.conf, line 2: RuntimeWatchdogSec=")
    assert f"for only {armed} s" in finding.message
    assert finding.hint == f"Write {rather}s."


@pytest.mark.parametrize("value", ["off", "default", "0", "5s", "15", "30", "1min", "63s", "127s"])
def test_other_times_pass(tmp_path, value):
    put(tmp_path, "etc/systemd/system.conf", f"RebootWatchdogSec={value}\n#RuntimeWatchdogSec=120")
    assert systemd.check_watchdog(tmp_path) == []


def test_only_the_time_that_systemd_takes_counts(tmp_path):
    put(tmp_path, "etc/systemd/system.conf", "RuntimeWatchdogSec=120")
    put(tmp_path, "usr/lib/systemd/system.conf.d/50-a.conf", "RuntimeWatchdogSec=63")
    assert systemd.check_watchdog(tmp_path) == []
    put(tmp_path, "usr/lib/systemd/system.conf.d/60-b.conf", "RuntimeWatchdogSec=180")
    assert len(systemd.check_watchdog(tmp_path)) == 1
    put(tmp_path, "etc/systemd/system.conf.d/60-b.conf", "")
    assert systemd.check_watchdog(tmp_path) == []


def test_our_own_times_pass():
    assert (
        "WatchdogSec="
        in (CHECKOUT / "mkosi.extra/usr/lib/systemd/system.conf.d/50-abupdate.conf").read_text()
    )
    assert systemd.check_watchdog(CHECKOUT / "mkosi.extra") == []
