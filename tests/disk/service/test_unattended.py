"""The timer's runs: they follow the channel, repair what the scrub has found, and never end."""

import pytest

from abupdate.device.install import verify
from abupdate.errors import Error
from abupdate.process import BASE_ENVIRONMENT
from abupdate.service import scrub, timer
from abupdate.service.access import Access
from trees import noise, put
from user_manager import UserManager

pytestmark = pytest.mark.strategy("snapshot")
LARGE = noise("large", 1_500_000)


@pytest.fixture
def publish(card, site, releases):
    card.configure(Channel=f"{site.url}/stable", RebootWindow="always")
    with site.serve():
        yield lambda number: site.publish(releases.bundle(number), "--deltas", 0)


def findings(card):
    with card.device(write=False) as device:
        return verify.verify(device, device.running)


def rot_and_scrub(card):
    card.rot(LARGE)
    card.boot()
    scrub.run(card.access("timer"))


@pytest.mark.strategy("snapshot", "seed")
def test_what_the_scrub_finds_is_repaired_from_the_channel(card, site, publish):
    publish(1)
    rot_and_scrub(card)
    assert [card.run_timer() for _ in range(2)] == [True, True]
    assert card.start()["abupdate.trial"] == "1"
    card.settle()
    assert not card.run_timer()
    assert (card.commit(), findings(card)) == ("done", [])

    scrub.run(card.access("timer"))  # it meets the bad block again, in the copy that was replaced
    site.hits()
    assert not card.run_timer()
    assert [hit.name for hit in site.hits()] == ["stable.index"]


def test_a_repaired_copy_that_fails_is_not_tried_again_and_the_next_release_is(card, publish):
    publish(1)
    rot_and_scrub(card)
    assert card.run_timer()
    card.boot()
    card.fail()
    card.boot()
    assert not card.run_timer()
    assert "release 1 is damaged, and its repaired copy was rejected" in card.status()["warnings"][0]
    publish(2)
    assert card.run_timer()
    assert (card.boot(), findings(card)) == (2, [])


def test_the_scrub_repairs_the_boot_files_of_each_committed_release(card):
    card.update(2)
    for name in {entry[kind] for entry in card.entries() for kind in ("linux", "initrd")}:
        card.put_on_esp(name.lstrip("/"), b"rotten")
    scrub.run(card.access("timer"))
    card.expect_whole(roots=False)


def test_a_rollback_without_its_reboot_does_not_hold_up_the_next_release(card, publish):
    card.update(2)
    card.rollback()
    publish(2)
    assert not card.run_timer()
    publish(3)
    assert card.run_timer()
    assert card.boot() == 1
    assert card.run_timer()
    assert card.boot() == 3


def test_the_timer_leads_on_from_a_release_that_was_demoted(card, publish):
    publish(2)
    card.update(2)
    put(card.run, f"state/unfinished-boots/{card.entries()[0]['abupdate.id']}", "2 5 0\n")
    assert card.boot() == 1
    assert (card.run_timer(), card.status()["next_boot"]) == (True, "2")
    publish(3)
    assert (card.run_timer(), card.boot()) == (True, 3)


@pytest.fixture
def manager(card, monkeypatch):
    made = UserManager(card)
    monkeypatch.setitem(BASE_ENVIRONMENT, "PATH", f"{made.bin}:/usr/sbin:/usr/bin")
    yield made
    made.close()


def expect_timer(manager):
    """And takes it away, for the next to be seen."""
    shown = manager.systemctl("show", "abupdate-auto.timer").stdout.decode().splitlines()
    assert {"ActiveState=active", "DefaultDependencies=no"} <= set(shown)
    manager.systemctl("stop", "abupdate-auto.timer")


def test_nothing_ends_the_chain_of_timers(card, site, manager):
    boot = card.this_boot
    card.configure(Channel=f"{site.url}/stable", MetricsFile="/usr/large/metrics.prom")
    put(boot.state, "scrub.json", '{"format": 1, "time": "", "partitions": {"data": 1}}')
    put(boot.state, "state.json", '{"format": 99}')
    timer.start(Access(boot))
    expect_timer(manager)

    # The supervisor has died before its verdict, and the device cannot even be read.
    (boot.folder / "healthy").unlink()
    (boot.folder / "partition").unlink()
    timer.start(Access(boot))
    expect_timer(manager)
    with pytest.raises(FileNotFoundError):
        timer.run(Access(boot))
    expect_timer(manager)


@pytest.mark.parametrize("automatic", ["check", "download"])
def test_the_timer_can_leave_the_installation_to_the_application(card, site, publish, tmp_path, automatic):
    card.configure(Channel=f"{site.url}/stable", Automatic=automatic, RebootWindow="always")
    put(
        card.root,
        "etc/abupdate/hooks.d/log",
        f"#!/bin/sh\n[ $1 != after-check ] || echo $2 >>{tmp_path}/log\n",
        0o755,
    )
    with pytest.raises(Error, match="404"):
        card.run_timer()
    publish(2)
    assert not card.run_timer()
    last = card.status()["last_check"]
    assert (last["result"], last["version"], card.states()) == ("update-available", "2", {"1": "committed"})
    assert (tmp_path / "log").read_text() == "1\n1\n"
    assert bool(list(card.run.glob("data/downloads/*/" + "?" * 64))) == (automatic == "download")
    card.follow()
    assert card.run_timer()
