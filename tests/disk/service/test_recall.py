"""A recalled release, and the trial of the one before it."""

import itertools
import json
from functools import partial
from pathlib import Path
from unittest import mock

import pytest

import app
from abupdate.device.userdata import restore
from abupdate.errors import Error
from abupdate.service import operations
from cards import Releases, enter_private_mounts, script, sh
from kills import killed_at
from released import LAST
from trees import put

snapshot_only = pytest.mark.strategy("snapshot")


@pytest.fixture(scope="module")
def releases(tmp_path_factory, key):
    enter_private_mounts()
    return Releases(tmp_path_factory.mktemp("releases"), key, lambda number: app.DECLARED)


@pytest.fixture
def channel(site, releases):
    site.publish(releases.bundle(2), "--deltas", 0)
    with site.serve():
        yield site


def run_second(card, channel):
    """Each release has written a note, and the second has migrated the database."""
    card.configure(Channel=f"{channel.url}/stable", RebootWindow="always")
    app.start(card.root, 1, "one")
    card.apply(2)
    card.boot()
    app.start(card.root, 2, "two")
    card.commit()


@pytest.fixture
def second(card, channel):
    run_second(card, channel)
    return card


def set_aside(card):
    """The notes in each copy of the second release's data."""
    folders = (path.parents[3] for path in card.run.glob("data/set-aside/*/after/var/lib/app/app.db"))
    return [notes for schema, notes in map(app.notes, folders) if schema == 2]


def test_it_goes_back_with_the_old_data_in_its_window_and_only_once(second, channel, releases):
    card = second
    channel.recall(2, with_data=True)
    card.configure(Channel=f"{channel.url}/stable")
    assert card.follow(dry_run=True)[:2] == (operations.Result.UPDATE_AVAILABLE, "1")
    assert (card.status()["recall"], card.run_timer()) == (None, False)
    assert card.status()["recall"] == {"to": "1", "with_data": True, "problem": None}
    card.configure(Channel=f"{channel.url}/stable", RebootWindow="always")
    operations.hold(card.access(), 600)
    assert not card.run_timer()
    operations.hold(card.access(), 0)
    app.start(card.root, 2, "late")
    assert card.run_timer()

    assert (card.boot(), app.start(card.root, 1, "lost")) == (1, ["one", "lost"])
    assert (card.boot(), app.start(card.root, 2, "later")) == (2, ["one", "two", "late", "later"])  # a reset
    assert (card.boot(), card.this_boot.resets_on_failure) == (1, True)
    assert (app.start(card.root, 1, "back"), card.commit()) == (["one", "back"], "done")
    assert (card.boot(), app.start(card.root, 1), card.run_timer()) == (1, ["one", "back"], False)
    assert set_aside(card) == [["one", "two", "late", "later"]]
    assert (card.states(), card.status()["recall"]) == ({"1": "committed", "2": "rejected"}, None)
    card.expect_whole()

    with pytest.raises(Error, match="recalled"):
        card.apply(2)
    card.apply(2, retry=True)
    assert (card.boot(), card.commit(), card.run_timer()) == (2, "done", False)
    assert "gone back from it once" in card.status()["recall"]["problem"]
    channel.publish(releases.bundle(3), "--deltas", 0)
    assert (card.run_timer(), card.boot(), card.commit()) == (True, 3, "done")
    assert (app.start(card.root, 3), card.status()["warnings"]) == (["one", "back"], [])


def test_a_return_that_fails_leaves_all_as_it_was_until_the_maker_recalls_again(second, channel):
    card = second
    channel.recall(2, with_data=False)
    assert (card.run_timer(), card.boot()) == (True, 1)
    assert (app.notes(card.root), set_aside(card)) == ((2, ["one", "two"]), [["one", "two"]])
    (card.root / "var/lib/app/app.db").unlink()
    card.fail()
    assert (card.boot(), app.start(card.root, 2), card.run_timer()) == (2, ["one", "two"], False)
    assert (card.states(), card.status()["rejected"]) == ({"2": "committed", "1": "committed"}, [])
    said = "release 2 is recalled, and stays: the return to release 1 has failed: a check failed"
    assert card.status()["warnings"] == operations.preview_report(card.access())["problems"] == [said]

    channel.recall(2, with_data=True)
    assert (card.run_timer(), card.boot(), app.start(card.root, 1)) == (True, 1, ["one"])
    card.fail()
    assert (card.boot(), app.start(card.root, 2), card.run_timer()) == (2, ["one", "two"], False)
    assert card.rollback(with_data=True) == "reboot-needed"
    assert (card.boot(), app.start(card.root, 1)) == (1, ["one"])


@snapshot_only
def test_a_recall_is_called_off_and_a_newer_release_comes_first(second, channel, releases):
    card = second
    before = card.entries()
    channel.recall(2, with_data=True)
    card.follow()
    operations.cancel(card.access())
    assert (card.entries(), card.status()["rejected"], card.one_shot()) == (before, [], None)
    card.follow()
    channel.recall(2, with_data=None)
    assert (card.run_timer(), card.entries(), card.one_shot()) == (False, before, None)

    channel.recall(2, with_data=True)
    card.follow()
    channel.publish(releases.bundle(3), "--deltas", 0)
    assert (card.run_timer(), card.boot(), app.start(card.root, 3)) == (True, 3, ["one", "two"])
    card.fail()
    assert (card.boot(), card.run_timer(), card.boot(), app.start(card.root, 1)) == (2, True, 1, ["one"])


@snapshot_only
def test_it_leads_to_no_release_that_is_recalled_or_was_never_committed_here(card, channel, releases, cli):
    def problem():
        assert not card.run_timer()
        return card.status()["recall"]["problem"]

    card.configure(Channel=f"{channel.url}/stable", RebootWindow="always")
    channel.publish(releases.bundle(1), "--deltas", 0)
    channel.recall(2, with_data=False)
    channel.recall(1, with_data=False)
    assert problem() == "the device has no earlier release"
    run_second(card, channel)
    assert "neither recalled nor rejected" in problem()

    channel.recall(1, with_data=None)
    channel.recall(2, with_data=True)
    card.power_off()
    assert "go back to 1" in cli("apply", "--disk", card.path).stdout
    cli("commit", "--force", "--disk", card.path)
    assert (card.boot(), app.start(card.root, 1), set_aside(card)) == (1, ["one"], [["one", "two"]])


def copies(cards, saved):
    saved.power_off()
    for step in itertools.count():
        sh("cp", "--sparse=always", saved.path, path := saved.path.with_name("copy.img"))
        yield step, (card := cards(path))
        card.power_off()
        path.unlink()


def start_until_data_is_mounted(card):
    def until_then(name, *arguments, **options):
        if name == "mount-data":
            raise InterruptedError
        return script(name, *arguments, **options)

    with mock.patch("cards.script", until_then), pytest.raises(InterruptedError):
        card.start()
    (card.run / "data").mkdir()
    sh("mount", card.run / "partitions/data", card.run / "data")


def expect_return(card):
    """Whichever release boots has its own data, and the device gets there by itself."""
    for _ in range(4):
        number = card.boot()
        assert app.start(card.root, number) == ["one", "two"][:number]
        if number == 1:
            assert (card.commit(), set_aside(card)) == ("done", [["one", "two"]])
            return
        card.run_timer()
    raise AssertionError("it never goes back")


@pytest.mark.full
@snapshot_only
def test_a_recall_killed_at_any_step(cards, second, channel):
    channel.recall(2, with_data=True)
    for step, card in copies(cards, second):
        card.boot()
        if not killed_at(step, card.follow):
            break
        expect_return(card)
    assert step > 10


@pytest.mark.full
@snapshot_only
@pytest.mark.parametrize("number", [1, 2], ids=["giving the old data", "taking its own back"])
def test_an_initrd_killed_at_any_step_of_a_recall(cards, second, channel, number):
    channel.recall(2, with_data=True)
    second.follow()
    if number == 2:
        second.boot()
    for step, card in copies(cards, second):
        start_until_data_is_mounted(card)
        assert card.this_boot.version == str(number)
        if not killed_at(step, partial(restore.restore_and_save, card.this_boot)):
            break
        expect_return(card)
    assert step > 5


@pytest.mark.strategy("snapshot", full="seed")
@pytest.mark.parametrize("released", [LAST], indirect=True)
def test_the_previous_release_may_have_an_updater_that_knows_no_recall(
    released, cards, site, key, key_file, strategy, tmp_path
):
    def earlier(*steps):
        card and card.power_off()
        words = [json.dumps(step if isinstance(step, tuple) else [step]) for step in steps]
        script = Path(__file__).parents[1] / "compatibility/lives.py"
        return json.loads(released.python(script, image, own.folder, key_file, *words).stdout)

    own = Releases(put(tmp_path, "own/.keep", "").parent, key, lambda number: app.DECLARED)
    card, image = None, tmp_path / "old.img"
    earlier(("flash", strategy), "boot", ("note", 1, "one"), ("channel", f"{site.url}/stable"), ("apply", 2))
    (card := cards(image)).boot()
    app.start(card.root, 2, "two")
    card.commit()
    site.publish(own.bundle(2), "--deltas", 0)
    site.recall(2, with_data=True)
    with site.serve():
        card.follow()
        assert earlier("boot", ("note", 1, "lost")) == [1, ["one", "lost"]]
        assert (card.boot(), app.start(card.root, 2)) == (2, ["one", "two"])
        assert earlier("boot", ("note", 1, "back"), "commit") == [1, ["one", "back"], "done"]
        site.publish(own.bundle(3), "--deltas", 0)
        status, followed = earlier("boot", "status", "follow")[1:]
    assert ([failure["version"] for failure in status["rejected"]], followed) == (
        ["2"],
        ["reboot-needed", "3"],
    )
    assert (card.boot(), app.start(card.root, 3), card.commit()) == (3, ["one", "back"], "done")
    assert (set_aside(card), card.status()["warnings"]) == ([["one", "two"]], [])
