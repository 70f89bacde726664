"""A device that was flashed with an earlier release updates to today's, and can fall back."""

import json
from pathlib import Path

import pytest

import app
import changelog
from abupdate.errors import Error
from cards import Releases, enter_private_mounts, sh
from released import FIRST, LAST, RELEASES, TODAY, lost
from trees import put

# A plain run has the first release with both strategies, and the last with one.
EVERY_RELEASE = pytest.mark.parametrize(
    ("released", "strategy"),
    [
        pytest.param(name, strategy, marks=[] if is_plain else [pytest.mark.full])
        for name in RELEASES
        for strategy in ("snapshot", "seed")
        for is_plain in [name == FIRST or (name, strategy) == (LAST, "snapshot")]
    ],
    indirect=["released"],
)


@pytest.fixture
def releases(tmp_path, key):
    """Whichever version first asks for a tree or a bundle makes it."""
    enter_private_mounts()
    (tmp_path / "releases").mkdir()
    return Releases(tmp_path / "releases", key, lambda number: app.DECLARED)


@pytest.fixture
def image(tmp_path):
    return tmp_path / "card.img"


@pytest.fixture
def earlier(released, image, releases, key_file):
    """Has the earlier release take steps on the card. Returns the last one's result."""

    def live(*steps):
        words = [json.dumps(step if isinstance(step, tuple) else [step]) for step in steps]
        script = Path(__file__).with_name("lives.py")
        return json.loads(released.python(script, image, releases.folder, key_file, *words).stdout)[-1]

    return live


def a_life(strategy):
    """It ends with 2 committed, 3 rejected and its data set aside, and 4 staged."""
    return [
        *[("flash", strategy), "boot", ("note", 1, "first"), ("edit", "etc/shipped.conf", "mine")],
        *[("apply", 2), "boot", ("note", 2, "second"), "commit", ("edit", "etc/added", "later")],
        *[("apply", 3), "boot", ("note", 3, "lost"), ("edit", "etc/added", "on trial"), "fail"],
        *["boot", ("apply", 4)],
    ]


@EVERY_RELEASE
def test_a_card_that_it_has_lived_on_opens_whole_and_carries_on(earlier, cards, image, strategy):
    delta = earlier(*a_life(strategy), ("delta", 4, 5))
    card = cards(image)
    assert card.boot() == 4
    assert card.status()["trial"] == {"version": "4", "try": 1, "tries": 3, "armed": False}
    assert app.start(card.root, 4, "fourth") == ["first", "second", "fourth"]
    assert card.commit() == "done"
    assert [(card.root / "etc" / name).read_text() for name in ("shipped.conf", "added")] == ["mine", "later"]
    aside = {
        item["name"]: card.run / item["path"].removeprefix("/run/abupdate/")
        for item in card.status()["set_aside"]
    }
    assert app.start(aside["data-1"], 3) == ["first", "second", "lost"]
    assert (aside["etc-1"] / "added").read_text() == "on trial"
    with pytest.raises(Error, match="release 3 was rejected: a check failed"):
        card.apply(3, allow_downgrade=True)

    assert card.rollback(with_data=True) == "reboot-needed"
    assert card.boot() == 2
    assert app.start(card.root, 2) == ["first", "second"]
    assert card.rollback("4") == "reboot-needed"
    assert card.boot() == 4
    assert card.apply(delta) == "reboot-needed"
    assert card.boot() == 5
    assert card.commit() == "done"
    card.expect_whole()
    card.expect_tidy()


@pytest.mark.strategy("snapshot", full="seed")
@pytest.mark.parametrize("released", [LAST], indirect=True)
def test_the_devices_verbs_give_its_json_and_exit_statuses(
    released, earlier, image, releases, site, key_file, strategy
):
    flash, boot, *rest = a_life(strategy)
    earlier(flash, boot, ("channel", f"{site.url}/stable"), *rest, ("delta", 4, 5))
    released.run("publish", releases.bundle(5), "--to", site.folder, "--channel", "stable", "--key", key_file)
    sh("cp", "--sparse=always", image, copy := image.with_name("copy.img"))
    with site.serve():
        for *command, status in (
            ("status", 0),
            ("etc", 0),
            ("data", 0),
            ("data", "--path", "data-1", 0),
            ("verify", 0),
            ("check", 0),
            ("commit", 1),
            ("commit", "--force", 0),
            ("apply", releases.bundle(3), 1),
            ("apply", releases.bundle(5), "--dry-run", 0),
            ("apply", 0),
            ("rollback", 0),
            ("etc", "--drop", "added", 0),
            ("data", "--delete", "etc-1", 0),
            ("factory-reset", "--yes", 0),
            ("status", 0),
        ):
            old, new = released.answer(*command, "--disk", image), TODAY.answer(*command, "--disk", copy)
            assert old["exit status"] == new["exit status"] == status, (command, old, new)
            assert changelog.lost_answers(command[0], lost(old, new)) == [], command


@EVERY_RELEASE
def test_its_updater_follows_todays_channel_and_reads_todays_state(
    earlier, cards, image, releases, site, strategy
):
    earlier(("flash", strategy), "boot", ("note", 1, "first"), ("channel", f"{site.url}/stable"))
    card = cards(image)
    site.publish(releases.bundle(1))
    notes = put(site.work, "notes", "What is new")
    [delta] = site.publish(releases.bundle(2), "--urgent", "--notes", notes)["releases"][-1]["deltas"]
    with site.serve():
        assert earlier("boot", "follow") == ["reboot-needed", "2"]
        assert {hit.name for hit in site.hits()} == {"stable.index", delta["file"]}

        assert card.boot() == 2
        app.start(card.root, 2, "lost")
        put(card.root, "etc/added", "on trial")
        card.fail()
        card.power_off()
        status = earlier("boot", "status")
        assert (status["running"], status["trial"], status["warnings"]) == ("1", None, [])
        assert (status["fallback"]["reason"], status["fallback"]["log"]) == (
            "a check failed",
            ["the last line"],
        )
        assert [(item["name"], item["version"]) for item in status["set_aside"]] == [
            ("data-1", "2"),
            ("etc-1", "2"),
        ]

        site.publish(releases.bundle(3), "--deltas", 0)
        assert earlier("boot", ("note", 1, "back"), "follow") == ["reboot-needed", "3"]
        assert card.boot() == 3
        assert app.start(card.root, 3) == ["first", "back"]
        assert card.commit() == "done"
        assert card.rollback(with_data=True) == "reboot-needed"
        card.power_off()
        status = earlier("boot", "status")
        assert (status["running"], [failure["version"] for failure in status["rejected"]]) == (
            "1",
            ["2", "3"],
        )

        site.publish(releases.bundle(4))
        assert earlier("boot", ("note", 1, "again"), "follow") == ["reboot-needed", "4"]
    assert card.boot() == 4
    assert app.start(card.root, 4) == ["first", "back", "again"]
    assert card.commit() == "done"
    card.expect_whole()
    card.expect_tidy()
