"""A disk that turns read-only under a running device."""

import signal
import subprocess
import time
from contextlib import contextmanager

import pytest

from abupdate.errors import Error
from cards import CHECKOUT, sh
from trees import put

pytestmark = pytest.mark.strategy("snapshot")
REBOOT = signal.SIGRTMIN + 5  # see systemd(1)


def wait_until(condition):
    end = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < end
        time.sleep(0.05)


class Watch:
    """A process of the test's stands where systemd would, and ends by the signal that it gets."""

    def __init__(self, card, patience, settling, renewal):
        self.manager = subprocess.Popen(["cat"], stdin=subprocess.PIPE)
        arguments = [CHECKOUT / "mkosi.extra/usr/lib/abupdate/watch-disk", card.run, self.manager.pid]
        self.script = subprocess.Popen(list(map(str, [*arguments, 1, patience, settling, renewal])))

    def has_rebooted(self):
        assert self.script.wait(60) == 0
        self.manager.communicate()
        assert self.manager.returncode in (0, -REBOOT)
        return self.manager.returncode == -REBOOT


@contextmanager
def watching(card, count, *, on="state", patience=600, settling=3600, renewal=86400):
    """From the moment at which it has stored `count`."""
    watch, file = Watch(card, patience, settling, renewal), card.run / on / "watched-boots"
    try:
        wait_until(lambda: count is None or (file.exists() and file.read_text() == f"{count}\n"))
        yield watch
    finally:
        for process in (watch.script, watch.manager):
            process.kill()
            process.communicate()


def turn_read_only(card, partition):
    # The script's own write may still be under way.
    wait_until(lambda: not sh("mount", "-o", "remount,ro", card.run / partition, check=False).returncode)


def test_it_reboots_three_times_in_a_row_and_then_says_so(card):
    reboots = []
    for count, partition in enumerate(("data", "state", "data", "data"), 1):
        with watching(card, count) as watch:
            turn_read_only(card, partition)
            reboots.append(watch.has_rebooted())
        warnings = card.status()["warnings"]
        card.boot()
    assert reboots == [True, True, True, False]
    assert "3 reboots have not helped" in warnings[0]


def test_a_day_without_a_failure_starts_the_count_anew(card):
    put(card.run, "state/watch-reboots", "3\n")
    put(card.run, "state/watched-boots", "3\n")
    with watching(card, 1, settling=1, renewal=1) as watch:
        turn_read_only(card, "data")
        assert watch.has_rebooted()
    assert (card.run / "state/watch-reboots").read_text() == "1\n"


@pytest.mark.parametrize("answers", [True, False])
def test_switching_the_mains_off_is_no_reboot_of_its_own(card, answers):
    """A disk that stays away can note no reboot. There it helps that the boot has lasted."""
    settling = 3600 if answers else 0
    put(card.run, "state/watch-reboots", "3\n")
    for count in (1, 2, 3):
        with watching(card, count):
            pass
    if not answers:
        (card.run / "partitions/state").unlink()
    with watching(card, 4 if answers else 1, settling=settling, patience=1) as watch:
        turn_read_only(card, "data")
        assert watch.has_rebooted()


def test_reboots_that_no_partition_can_note_are_bounded_too(card):
    put(card.run, "state/watched-boots", "3\n")
    (card.run / "partitions/state").unlink()  # the disk stays away
    with watching(card, 4, patience=1) as watch:
        turn_read_only(card, "data")
        assert not watch.has_rebooted()
    assert "the last 3 boots were cut short" in card.status()["warnings"][0]


def test_without_the_state_partition_it_counts_on_the_other(card):
    put(card.run, "conditions/no-state", "")
    with watching(card, 1, on="data") as watch:
        turn_read_only(card, "data")
        assert watch.has_rebooted()


def test_an_orderly_shutdown_starts_the_count_anew(card):
    count = put(card.run, "state/watched-boots", "2\n")
    with watching(card, 3) as watch:
        watch.script.terminate()
        assert (watch.has_rebooted(), count.exists()) == (False, False)


def test_without_a_count_it_never_reboots(card):
    turn_read_only(card, "state")
    with watching(card, None) as watch:
        assert not watch.has_rebooted()


@pytest.mark.parametrize("comes_back", [True, False])
def test_it_waits_a_while_for_a_disk_that_is_away(card, comes_back):
    link = card.run / "partitions/state"
    away = link.rename(link.with_name("away"))
    with watching(card, 1, patience=600 if comes_back else 1) as watch:
        turn_read_only(card, "data")
        if comes_back:
            wait_until((card.run / "warnings/read-only").exists)
            with pytest.raises(subprocess.TimeoutExpired):
                watch.script.wait(1.2)
            away.rename(link)
        assert watch.has_rebooted()


def test_a_system_partition_that_cannot_be_made_writable_leads_to_a_reboot(card):
    card.power_off()
    card.plug_in()
    sh("btrfstune", "-S", 1, f"{card.loop}p4")  # a seed refuses it just as a filesystem with errors does
    card.boot()
    with watching(card, 1) as watch:
        with pytest.raises(Error, match="the system partition cannot be made writable"):
            card.apply(2)
        assert watch.has_rebooted()


@pytest.mark.parametrize("partition", ["state", "data"])
def test_status_answers_when_nothing_on_a_partition_can_be_looked_up(card, partition):
    """As after an aborted transaction. A FUSE mount without its server fails every call, too."""
    card.update(2)
    with open("/dev/fuse", "r+b", buffering=0) as fuse:
        options = f"fd={fuse.fileno()},rootmode=40000,user_id=0,group_id=0"
        sh("mount", "-i", "-t", "fuse", "-o", options, "dead", card.run / partition, pass_fds=[fuse.fileno()])
    try:
        status = card.status()
    finally:
        sh("umount", card.run / partition)
    assert (status["running"], status["default"], status["rollback_to"]) == ("2", "2", "1")
