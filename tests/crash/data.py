"""The steps of the scenarios in which an application's data moves. `app.start` fails on a later release's."""

import shutil

import app
from crash.replay import finish_update
from trees import put


def shipped(number):
    return {**app.DECLARED, "etc/group": "root:x:0:\n" + "app:x:990:\n" * (number > 1)}


def prepare(card):
    app.start(card.root, 1, "old")
    put(card.root, "etc/group", "root:x:0:\nme:x:1000:\n")
    put(card.run, "state/calibration", "0.97")


def stage(card):
    prepare(card)
    # So that one folder is the trial's own making, and no subvolume.
    shutil.rmtree(card.root / "home/kiosk")
    card.apply(2)


def migrate(card):
    app.start(card.root, 2, "new")


def migrate_and_commit(card):
    card.boot()
    migrate(card)
    card.commit()


def update(card):
    stage(card)
    migrate_and_commit(card)


def roll_back(card):
    card.rollback("1", with_data=True)
    card.boot()


def reset(card):
    card.factory_reset()
    card.boot()


def finish_migration(card, running):
    committed = card.states()["2"] == "committed"
    assert app.start(card.root, running) == ["old", "new"][: 1 + committed]
    finish_update(2)(card, running)
    assert app.start(card.root, 2)[0] == "old"
    assert (card.root / "etc/group").read_text() == "root:x:0:\nme:x:1000:\napp:x:990:\n"


def finish_restore(card, running):
    assert (running, app.start(card.root, 1)) == (1, ["old"])
    [aside] = card.run.glob("data/set-aside/data-*/after")
    assert (aside / "home/kiosk/.app/2").exists()
    assert app.start(aside, 2) == ["old", "new"]
    card.rollback("1")


def finish_rollback(card, running):
    if running == 2:
        assert app.start(card.root, 2) == ["old", "new"]
        roll_back(card)
    finish_restore(card, 1)


def finish_reset(card, running):
    if (card.root / "var/mine").exists():
        # The request was not yet on the card, so all is as it was.
        assert app.start(card.root, 1) == ["old"]
        reset(card)
    assert (app.start(card.root, 1), (card.root / "etc/mine").exists()) == ([], False)
    assert (card.run / "state/calibration").read_text() == "0.97"
    card.boot()
    assert (card.root / "var/lib/app").exists()


def go_live_twice(card):
    """So that the recorded trial finds /etc as an earlier one has left it."""
    card.apply(2)
    card.activate()
    card.apply(3)


def migrate_live(card):
    checks = card.systemd.await_checks
    card.systemd.await_checks = lambda *given: app.start(card.root, 3, "new") and checks(*given)
    assert card.activate().result.value == "done"


def finish_live(card, running):
    committed = card.states()["3"] == "committed"
    assert (card.root / "opt/app/version").read_text() == str(running)
    assert app.start(card.root, running) == ["old", "new"][: 1 + committed]
    finish_update(3)(card, running)
    assert app.start(card.root, 3)[0] == "old"
