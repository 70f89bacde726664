"""A committed release whose boots never finish. `card.start()` alone is such a boot."""

import pytest

import app
from abupdate.device.lifecycle import boot_count
from abupdate.errors import Error
from abupdate.service import supervisor
from cards import Releases, enter_private_mounts, sh
from trees import put

pytestmark = pytest.mark.strategy("snapshot")
LIMIT = 5


@pytest.fixture(scope="module")
def releases(tmp_path_factory, key):
    enter_private_mounts()
    return Releases(tmp_path_factory.mktemp("releases"), key, lambda number: app.DECLARED)


def unfinished(card, times):
    return [card.start()["title"].split()[1] for _ in range(times)]


def set_count(card, text):
    """Saves the boots that lead there."""
    with card.device(write=False) as device:
        put(device.state_folder, f"unfinished-boots/{device.running.id}", text)


def reboot_leads_on(card):
    with card.device(write=False) as device:
        return boot_count.reboot_leads_on(device)


def demote(card):
    set_count(card, f"{card.this_boot.number} {LIMIT} 0\n")
    assert card.boot() == 1


@pytest.mark.parametrize("strategy", ["snapshot", pytest.param("seed", marks=pytest.mark.full)])
def test_power_cuts_do_not_demote_a_good_release_for_good(card):
    card.update(2)
    app.start(card.root, 2, "kept")
    assert unfinished(card, LIMIT + 4) == ["2"] * LIMIT + ["1"] * 4
    assert card.boot() == 1
    status = card.status()
    assert (status["rejected"], status["fallback"]["reason"]) == ([], boot_count.REASON)
    assert status["trial"] == {"version": "2", "try": 1, "tries": 3, "armed": True}
    assert (card.boot(), card.commit(), card.boot()) == (2, "done", 2)
    assert (app.start(card.root, 2), card.status()["warnings"]) == (["kept"], [])

    # That boot has finished, so the next run of cuts is no second offence.
    assert unfinished(card, LIMIT) == ["2"] * LIMIT
    assert (card.boot(), card.status()["rejected"], card.boot()) == (1, [], 2)


@pytest.mark.parametrize("in_the_new_trial", [False, True])
def test_a_demoted_releases_data_is_copied_first_and_a_rollback_can_restore_the_old(card, in_the_new_trial):
    app.start(card.root, 1, "old")
    card.update(2)
    app.start(card.root, 2, "new")
    demote(card)
    app.start(card.root, 2, "ruined")
    assert app.notes(card.run / "data/set-aside/data-1/after") == (2, ["old", "new"])
    if in_the_new_trial:
        assert card.boot() == 2
    with pytest.raises(Error, match="copy as 1 left it"):
        card.rollback()
    assert card.rollback(with_data=True) == "reboot-needed"
    assert (card.boot(), app.start(card.root, 1)) == (1, ["old"])
    failed = [path.parent.name for path in card.run.glob("data/set-aside/*/failed-trial")]
    assert failed == ["data-2"] * in_the_new_trial


@pytest.mark.parametrize("held", [False, pytest.param(True, marks=pytest.mark.full)])
def test_a_demoted_release_is_tried_again_at_once_and_only_once(card, held):
    def boot():
        card.start()
        card.this_boot.hold_reboot(60 * held)
        supervisor.run(card.access("supervisor"))
        return card.this_boot.version, card.status()["next_boot"], card.systemd.rebooting

    card.update(2)
    set_count(card, f"2 {LIMIT} 0\n")
    assert boot() == ("1", "2", not held)
    assert card.boot() == 2  # and the power fails again
    assert boot() == ("1", "2", False)


def test_a_release_that_passes_only_its_trials_is_rejected_and_the_next_is_taken(card):
    card.update(2)
    demote(card)
    assert (card.boot(), card.commit()) == (2, "done")
    assert unfinished(card, LIMIT) == ["2"] * LIMIT
    assert (card.boot(), card.boot()) == (1, 1)
    [rejected] = card.status()["rejected"]
    assert (rejected["version"], "second time" in rejected["reason"]) == ("2", True)
    card.update(3)
    assert (card.boot(), list(card.run.glob("state/unfinished-boots/*"))) == (3, [])


def test_the_next_release_replaces_one_that_waits_for_its_new_trial(card):
    card.update(2)
    demote(card)
    card.update(3)
    assert card.states() == {"3": "committed", "1": "committed"}


def test_the_only_release_keeps_booting_and_asks_for_no_reboot(card):
    card.start()
    assert not reboot_leads_on(card)
    set_count(card, f"1 {LIMIT} 1\n")
    assert (card.boot(), card.status()["rejected"]) == (1, [])


def test_a_count_that_is_damaged_or_cannot_be_kept_demotes_nothing(card):
    card.update(2)
    for text in ("", "2 09 0\n", "2 99\n", "\0\0\0", "2 $(true) 0\n", "7 99 0\n"):
        set_count(card, text)
        assert (unfinished(card, 1), reboot_leads_on(card)) == (["2"], True)

    set_count(card, "2 1 0\n")
    (card.run / "counted").unlink()
    sh("mount", "-o", "remount,ro", card.run / "state")
    assert card.count_boot(card.entries()[0]) == b""
    assert not reboot_leads_on(card)
