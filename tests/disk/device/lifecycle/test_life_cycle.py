"""Apply, trial, commit, fallback, rollback and clean-up."""

import os

import pytest

from abupdate.device.lifecycle.commit import commit
from abupdate.errors import Error
from cards import sh
from trees import picture, put


def test_the_factory_release_and_each_update_are_identical_to_the_built_tree(card):
    card.expect_whole()
    for number in (2, 3, 4, 5):
        card.update(number)
        card.expect_whole()
        assert card.states() == {str(number): "committed", str(number - 1): "committed"}
        card.expect_tidy()


def test_the_old_release_stays_the_default_until_the_commit(card):
    card.apply(2)
    assert card.states() == {"1": "committed", "2": "staged"}
    assert card.status()["result"] == "reboot-needed"
    with pytest.raises(Error, match="has not booted yet"):
        card.commit()
    assert card.boot() == 2
    assert card.states() == {"1": "committed", "2": "trial"}
    with card.device() as device, pytest.raises(Error, match="has not passed its health checks"):
        commit(device)
    assert card.entries()[0]["title"] == "box 1"
    assert card.commit() == "done"
    assert card.commit() == "nothing-to-do"
    assert card.boot() == 2


def test_the_commit_writes_one_sector_of_the_boot_partition(card):
    card.apply(2)
    card.boot()

    def sectors_written():
        with open(f"/sys/class/block/{os.path.basename(card.loop)}p2/stat") as counters:
            return int(counters.read().split()[6])

    before = sectors_written()
    card.commit()
    assert sectors_written() - before == 1


def test_arming_rewrites_the_variable_file_in_place_and_leaves_the_rest_alone(card):
    def places():
        return card.fat("mshowfat", "::/ubootefi.var", "::/loader/loader.conf"), card.digest("firmware")

    before = places()
    card.apply(2)
    assert card.one_shot() == "abupdate-2.conf"
    card.rollback()
    assert card.one_shot() is None
    assert places() == before


def test_applying_the_running_release_changes_nothing(card):
    card.apply(2)
    before = card.digest("esp", "state", *card.systems)
    assert card.apply(1) == "nothing-to-do"
    assert card.digest("esp", "state", *card.systems) == before


def test_applying_the_staged_release_only_arms_it(card):
    card.apply(2)
    before = card.digest(*card.systems)
    assert card.apply(2) == "reboot-needed"
    assert card.status()["trial"]["try"] == 1
    card.fat("mdel", "::/ubootefi.var")
    assert not card.status()["trial"]["armed"]
    assert card.apply(2) == "reboot-needed"
    assert card.digest(*card.systems) == before
    assert card.boot() == 2


def test_another_release_replaces_the_staged_one(card):
    card.apply(3)
    card.apply(2)
    assert card.states() == {"1": "committed", "2": "staged"}
    card.expect_tidy()
    assert card.boot() == 2


def test_apply_is_refused_unless_the_running_release_is_the_default(card):
    card.apply(2)
    card.boot()
    with pytest.raises(Error, match="2 is running, but 1 is the default"):
        card.apply(3)
    card.commit()
    card.rollback()
    with pytest.raises(Error, match="2 is running, but 1 is the default"):
        card.apply(3)


def test_unexplained_resets_get_three_tries(card):
    card.apply(2)
    assert [card.boot() for _ in range(8)] == [2, 1, 2, 1, 2, 1, 1, 1]
    assert "try 3 of 3" in card.status()["fallback"]["reason"]
    assert card.states()["2"] == "rejected"


def test_a_one_shot_that_was_not_consumed_costs_no_try(card):
    card.apply(2)
    for _ in range(4):
        assert card.boot(consume=False) == 1
    assert card.status()["trial"] == {"version": "2", "try": 1, "tries": 3, "armed": True}
    assert "ignored the one-shot" in card.status()["warnings"][0]


def test_a_trial_clears_a_one_shot_that_is_still_there(card):
    card.apply(2)
    armed = card.fat("mtype", "::/ubootefi.var")
    card.start()
    card.put_on_esp("ubootefi.var", armed)
    card.settle()
    assert card.boot() == 1


def test_a_rejected_release_is_remembered_after_it_is_gone_from_the_disk(card):
    card.apply(3)
    card.boot()
    card.fail()
    with pytest.raises(Error, match="a check failed"):
        card.commit()
    assert card.boot() == 1
    assert card.status()["fallback"]["log"] == ["the last line"]
    card.update(2)
    assert (card.states().keys(), card.status()["fallback"]) == ({"1", "2"}, None)
    with pytest.raises(Error, match="3 was rejected: a check failed"):
        card.apply(3)
    card.apply(3, retry=True)
    assert card.boot() == 3


def test_a_release_that_was_rolled_back_is_not_installed_again_unasked(card):
    card.update(2)
    assert card.status()["rollback_to"] == "1"
    assert card.rollback() == "reboot-needed"
    assert card.rollback() == "reboot-needed"
    assert card.boot() == 1
    with pytest.raises(Error, match="rolled back"):
        card.apply(2)
    assert card.status()["rollback_to"] is None
    with pytest.raises(Error, match="no earlier release"):
        card.rollback()
    card.apply(2, retry=True)
    assert card.boot() == 2
    card.commit()
    assert card.status()["rollback_to"] == "1"


def test_rollback_rejects_a_staged_release_and_a_trial(card):
    card.apply(2)
    assert card.rollback() == "done"
    assert card.boot() == 1
    card.apply(3)
    card.boot()
    assert card.rollback() == "reboot-needed"
    with pytest.raises(Error, match="was rejected"):
        card.commit()
    assert [card.boot(), card.boot()] == [1, 1]
    assert [rejected["version"] for rejected in card.status()["rejected"]] == ["2", "3"]


@pytest.mark.strategy("snapshot")
def test_rollback_to_a_named_version_with_more_releases_kept(card):
    put(card.root, "etc/abupdate/abupdate.conf", "Keep=3")
    for number in (2, 3, 4):
        card.update(number)
    with pytest.raises(Error, match="no committed release has the version '1'"):
        card.rollback("1")
    card.rollback("2")
    assert card.boot() == 2
    assert card.rollback("2") == "nothing-to-do"
    card.rollback("4")
    assert card.boot() == 4
    assert card.states() == {"4": "committed", "2": "rejected", "3": "committed"}


def test_rollback_repairs_the_kernel_that_it_is_about_to_depend_on(card):
    card.update(3)
    card.put_on_esp(card.entries()[1]["linux"], b"rot")
    card.rollback()
    card.expect_whole()


@pytest.mark.strategy("snapshot")
def test_clean_up_handles_nested_subvolumes(card):
    with card.system() as system:
        root = system / "releases/1/root"
        sh("btrfs", "property", "set", "-ts", root, "ro", "false")
        (root / "tmp").rmdir()
        for nested in ("tmp", "usr/share/nested", "usr/share/nested/deeper"):
            sh("btrfs", "subvolume", "create", root / nested)
        for subvolume in (root / "usr/share/nested", root):
            sh("btrfs", "property", "set", "-ts", subvolume, "ro", "true")
    card.update(2)
    card.update(3)
    assert card.states().keys() == {"2", "3"}
    card.expect_whole()
    card.expect_tidy()


def test_a_fallback_leaves_every_subvolume_old(card):
    card.apply(3)
    assert card.boot() == 3
    assert picture(card.root / "opt") == picture(card.releases.tree(3) / "opt")
    card.fail()
    assert card.boot() == 1
    for folder in ("usr", "opt"):
        assert picture(card.root / folder) == picture(card.releases.tree(1) / folder)
    with pytest.raises(OSError, match="Read-only"):
        (card.root / "opt/app/plugins/new").touch()


def test_one_update_runs_at_a_time(card):
    busy = "another update is running: 'install', started by api"
    with card.access("api").updating("install"), pytest.raises(Error, match=busy):
        card.apply(2)
    with card.device():
        assert card.status()["default"] == "1"


def test_a_large_file_changed_in_one_place_shares_the_rest(card):
    card.apply(2)
    line = sh("btrfs", "filesystem", "du", "--raw", card.run / "system/releases/2/root/usr/large").stdout
    total, exclusive = map(int, line.splitlines()[1].split()[:2])
    assert exclusive <= 128 << 10 < total / 10


def test_a_dry_run_writes_nothing(card):
    before = card.digest("esp", "state", *card.systems)
    assert card.apply(2, dry_run=True) == "update-available"
    assert card.digest("esp", "state", *card.systems) == before
