"""Trials without a reboot. The vm tier has the real systemd."""

import errno
import itertools
import os
import time
from functools import cache

import pytest

import app
from abupdate.device.userdata import copying
from abupdate.device.userdata import live as live_data
from abupdate.errors import Error
from abupdate.service import live, operations, push
from cards import Card, in_memory, sh
from kills import killed_at
from live_cards import BROKEN, LiveReleases
from trees import put

MORE = {
    3: BROKEN,
    4: {"opt/db/version": "4"},
    5: {"etc/app/settings": "5"},
    6: {"usr/bin/tool": "new"},
}


@pytest.fixture(scope="module")
def apps(releases):
    return LiveReleases(releases.folder / "live", releases.key, lambda number: MORE.get(number, {}))


@cache
def image_of(apps):
    return apps.image(apps.folder / "first.img", "snapshot")


@pytest.fixture
def box(apps, tmp_path):
    with in_memory(tmp_path / "card") as memory:
        sh("cp", image_of(apps), memory / "card.img")
        card = Card(memory / "card.img", apps, tmp_path / "mounts")
        card.boot()
        card.systemd.units = ["app.service", "db.service"]
        app.start(card.root, 1, "old")
        yield card
        card.power_off()


def shown(card, name="opt/app/version"):
    return (card.root / name).read_text()


def go_live(card, number):
    assert card.apply(number) == "reboot-needed"
    assert card.activate().result.value == "done"


def mounts(card):
    return sh("findmnt", "--submounts", "--noheadings", card.root).stdout.count(b"\n")


def trees(card):
    return sorted(map(int, os.listdir(card.run / "system/releases")))


def test_a_changed_application_is_committed_without_a_reboot(box):
    box.apply(2)
    assert box.status()["live"] == {
        "possible": True,
        "obstacle": None,
        "path": None,
        "units": ["app.service"],
    }
    assert shown(box) == "1"
    assert box.activate().result.value == "done"

    assert box.systemd.calls == [("stop", "app.service"), ("freeze", "db.service"), ("start", "app.service")]
    assert (shown(box), shown(box, "usr/lib/os-release")) == ("2", "IMAGE_VERSION=2\n")
    status = box.status()
    facts = [status[name] for name in ("running", "booted", "default", "health", "result", "rollback_to")]
    assert facts == ["2", "1", "2", "passed", "nothing-to-do", "1"]
    assert not box.systemd.rebooting and not box.one_shot()
    assert 'abupdate_booted_info{version="1"} 1' in (box.run / "metrics/abupdate.prom").read_text()
    assert operations.preview_report(box.access())["booted"]["version"] == "1"
    assert box.activate().result.value == "nothing-to-do"

    app.start(box.root, 2, "new")
    put(box.root, "etc/mine", "since the commit")
    assert box.boot() == 2
    assert (app.start(box.root, 2), shown(box, "etc/mine")) == (["old", "new"], "since the commit")
    assert not box.status()["set_aside"]
    box.rollback(with_data=True)
    assert (box.boot(), app.start(box.root, 1)) == (1, ["old"])


def test_a_failed_migration_ends_with_the_last_release_on_its_data(box):
    go_live(box, 2)
    app.start(box.root, 2, "new")
    put(box.root, "etc/mine", "before")
    checks = box.systemd.await_checks

    def migrate(*arguments):
        app.start(box.root, 3, "lost")
        put(box.root, "etc/mine", "during")
        return checks(*arguments)

    box.apply(3)
    box.systemd.await_checks = migrate
    with pytest.raises(Error, match="release 3 failed: the health check live failed"):
        box.activate()
    assert box.systemd.rebooting
    box.systemd.await_checks = checks
    assert box.boot() == 2
    assert (app.start(box.root, 2), shown(box, "etc/mine")) == (["old", "new"], "before")
    assert box.states()["3"] == "rejected"
    assert sorted(item["name"] for item in box.status()["set_aside"]) == ["data-1", "etc-1"]


def test_updates_follow_one_another_in_bounded_room_and_spare_what_is_in_use(box):
    sh("mount", "-t", "tmpfs", "tmpfs", box.root / "run")
    (units := box.root / "run/systemd/units").mkdir(parents=True)
    go_live(box, 2)
    (units / "invocation:db.service").symlink_to("started-under-2")
    held, seen = os.open(box.root / "opt/app", os.O_RDONLY), []
    try:
        for number in range(10, 15):
            go_live(box, number)
            seen.append((mounts(box), len(trees(box)), len(list(box.run.glob("data/kept/*")))))
        assert "version" in os.listdir(held)
    finally:
        os.close(held)
    assert seen[-1] == seen[-2] == seen[-3]
    assert (trees(box), list(box.states()), shown(box)) == ([1, 2, 6, 7], ["14", "13"], "14")
    assert operations.verify(box.access(), None).result.value == "nothing-to-do"

    (units / "invocation:db.service").unlink()
    go_live(box, 15)
    assert trees(box) == [1, 7, 8]
    with box.system() as top:
        sh("btrfs", "property", "set", "-ts", top / "releases/1/root", "ro", "false")
        put(top, "releases/1/root/usr/large", "rotten")
    with pytest.raises(Error, match="release 1 is damaged, and the running system still uses"):
        operations.verify(box.access(), None)
    assert (box.boot(), trees(box)) == (15, [7, 8])


def test_what_is_mounted_follows_from_the_active_release(box):
    go_live(box, 4)
    assert box.systemd.calls[0] == ("stop", "app.service", "db.service")
    go_live(box, 10)  # whose database is that of the booted release again
    assert (box.systemd.calls[-1], shown(box, "opt/db/version")) == (
        ("start", "app.service", "db.service"),
        "1",
    )


def test_a_push_shows_the_active_release_beneath_it(box):
    go_live(box, 5)
    with box.device(write=False) as device:
        file = {"content": "aGk=", "mode": 0o644}
        push.lay_over(box.this_boot, device.tree(device.running), {"/opt/app/new": file, "/etc/new": file})
    assert [shown(box, name) for name in ("opt/app/version", "opt/app/new", "etc/app/settings")] == [
        "5",
        "hi",
        "5",
    ]
    box.apply(10)
    assert box.status()["live"]["obstacle"] == "files have been pushed"


def test_in_doubt_it_takes_a_reboot_and_says_why(box, monkeypatch):
    def obstacle():
        outcome = box.activate()
        assert (outcome.result.value, shown(box), box.systemd.calls) == ("reboot-needed", "1", [])
        assert box.status()["live"]["obstacle"] in outcome.message
        return box.status()["live"]["obstacle"]

    box.apply(5)
    put(box.root, "etc/app/settings", "mine")
    assert obstacle() == "/etc/app/settings has a local change"
    box.apply(6)
    assert (obstacle(), box.status()["live"]["path"]) == ("/usr/bin/tool differs", "/usr/bin/tool")
    assert operations.preview_report(box.access())["live"] == "needs a reboot, since /usr/bin/tool differs"
    box.apply(10)
    monkeypatch.setattr(live_data, "MOST_FILES", 0)
    assert obstacle() == "/home/kiosk/.app is too large for its first snapshot"
    monkeypatch.undo()
    (box.run / "healthy").unlink()
    assert obstacle() == "this boot has not passed its health checks"


@pytest.mark.parametrize("strategy", ["seed"])
def test_the_seed_strategy_reboots(apps, cards, tmp_path, strategy):
    card = cards(apps.image(tmp_path / "seed.img", strategy))
    card.releases = apps
    card.boot()
    card.apply(2)
    assert "second partition" in card.activate().message


def test_without_a_snapshot_the_old_application_goes_on(box, monkeypatch):
    def full(source, target):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    box.apply(2)
    monkeypatch.setattr(copying, "copy", full)
    assert "could not be saved" in box.activate().message
    status = box.status()
    assert (status["running"], status["health"], status["trial"]["armed"]) == ("1", "passed", True)
    assert "app.service" in box.systemd.started and not box.systemd.rebooting
    app.start(box.root, 1, "later")
    put(box.root, "etc/mine", "later")
    assert (box.boot(), box.status()["trial"]["try"]) == (2, 1)
    box.fail()
    assert (box.boot(), app.start(box.root, 1), shown(box, "etc/mine")) == (1, ["old", "later"], "later")


def test_unattended_it_obeys_holds_and_its_window(box, apps, site):
    closed = time.strftime("%H:00-%H:01", time.localtime(time.time() + 7200))
    with site.serve():
        site.publish(apps.bundle(2))

        def run(**settings):
            box.configure(Channel=f"{site.url}/stable", **settings)
            return box.run_timer(), shown(box), box.status()["waiting"]

        assert run() == (False, "1", "Release 2 waits for its live trial: there is no RebootWindow=.")
        assert run(RebootWindow=closed)[:2] == (False, "1")
        assert run(RebootWindow="always", LiveWindow=closed)[:2] == (False, "1")
        assert run(RebootWindow="always", LiveWindow="never")[:2] == (True, "1")
        operations.hold(box.access(), 600)
        assert "holds it back" in run(LiveWindow="always")[2]
        operations.hold(box.access(), 0)
        assert run(LiveWindow="always") == (False, "2", None)
        site.publish(apps.bundle(4))
        assert run(RebootWindow="always") == (False, "4", None)
        site.publish(apps.bundle(6))
        assert run(LiveWindow="always") == (
            False,
            "4",
            "Release 6 waits for the reboot: there is no RebootWindow=.",
        )


@pytest.mark.parametrize("stride", [7, pytest.param(1, marks=pytest.mark.full)])
def test_an_updater_that_is_killed_at_any_step_leaves_one_release_whole(box, stride):
    notes, number = ["old"], 1
    for step, new in zip(itertools.count(0, stride), itertools.count(10)):
        box.apply(new)

        def trial(new=new):
            checks = box.systemd.await_checks
            box.systemd.await_checks = lambda *given: app.start(box.root, new, str(new)) and checks(*given)
            live.run(box.access("supervisor"))

        was_killed = killed_at(step, trial)
        box.boot()
        if box.this_boot.resets_on_failure:  # it had not yet cleared the one-shot
            box.fail()
            box.boot()
        if box.status()["running"] == str(new):
            notes, number = [*notes, str(new)], new
        assert (shown(box), app.start(box.root, number)) == (str(number), notes)
        if not was_killed:
            break
    assert number == new and step > 10
