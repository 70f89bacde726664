"""Folders that fall back with their release."""

import json
import os
from pathlib import Path

import pytest

import app
from abupdate.disk import table, walking
from abupdate.errors import Error
from abupdate.service import supervisor
from cards import Releases, enter_private_mounts, fill, make_tree, sh
from trees import ACL, bundle_of, noise, picture, put

snapshot_only = pytest.mark.strategy("snapshot")


@pytest.fixture(scope="module")
def releases(tmp_path_factory, key):
    enter_private_mounts()
    return Releases(tmp_path_factory.mktemp("releases"), key, lambda number: app.DECLARED)


def boot(card, note=None):
    number = card.boot()
    return number, app.start(card.root, number, note)


def update(card, number):
    card.apply(number)
    boot(card, str(number))
    card.commit()


def on_card(card, path):
    return card.run / Path(path).relative_to("/run/abupdate")


def test_the_old_release_comes_back_to_its_own_schema(card, cli):
    app.start(card.root, 1, "early")
    card.apply(2)
    app.start(card.root, 1, "late")
    assert boot(card, "trial") == (2, ["early", "late", "trial"])
    put(card.root, "var/lib/other/file", "stays")
    put(card.root, "var/log/app.log", "stays")
    card.fail()
    assert boot(card) == (1, ["early", "late"])
    assert {(card.root / "var" / name).read_text() for name in ("lib/other/file", "log/app.log")} == {"stays"}

    for number in (3, 4, 5):
        update(card, number)
    [item] = card.status()["set_aside"]
    assert (item["version"], item["folders"]) == ("2", ["/home/kiosk/.app", "/var/lib/app"])
    assert app.start(on_card(card, item["path"]), 2) == ["early", "late", "trial"]

    card.power_off()
    disk = ["--disk", card.path]
    assert "data-1: /home/kiosk/.app, /var/lib/app from release 2" in cli("status", *disk).stdout
    assert cli("data", "--path", "data-1", *disk).stdout == item["path"] + "\n"
    assert "There is: data-1" in cli("data", "--delete", "data-1", "../var", *disk, status=1).stderr
    listed = json.loads(cli("data", "--json", *disk).stdout)["items"]
    assert [(item["name"], item["size"] > 0) for item in listed] == [("data-1", True), ("rollback-5", True)]
    cli("data", "--delete", "data-1", "rollback-5", *disk)
    assert cli("data", *disk).stdout == "Nothing is set aside.\n"
    assert boot(card) == (5, ["early", "late", "3", "4", "5"])


@snapshot_only
def test_each_try_starts_from_the_data_of_its_day(card):
    app.start(card.root, 1, "first")
    card.apply(2)
    boot(card, "lost try")
    assert boot(card, "between") == (1, ["first", "between"])
    assert boot(card) == (2, ["first", "between"])
    assert card.rollback(with_data=True) == "reboot-needed"
    assert boot(card) == (1, ["first", "between"])
    assert [item["name"] for item in card.status()["set_aside"]] == ["data-1", "data-2"]


def set_aside(card):
    return [(item["version"], app.notes(on_card(card, item["path"]))) for item in card.status()["set_aside"]]


def test_a_rollback_says_which_data_it_wants_and_can_change_its_mind(card):
    app.start(card.root, 1, "old")
    update(card, 2)
    put(card.root, "etc/secret", "today")
    for options, cause in (({}, "copy as 1 left it"), ({"with_data": True, "keep_data": True}, "exclude")):
        with pytest.raises(Error, match=cause):
            card.rollback(**options)
    assert (card.states(), card.status()["rejected"]) == ({"2": "committed", "1": "committed"}, [])

    for with_data in (True, False):
        assert card.rollback(with_data=with_data, keep_data=not with_data) == "reboot-needed"
        assert card.status()["restores_data"] == with_data
    # The target's initrd may be too old to take a copy. One that can replaces this with a later one.
    assert set_aside(card) == [("2", (2, ["old", "2"]))]
    app.start(card.root, 2, "late")
    assert card.boot() == 1
    assert app.start(card.root, 2, "ruined") == ["old", "2", "late", "ruined"]
    card.boot()
    assert set_aside(card) == [copy := ("2", (2, ["old", "2", "late"]))]

    assert card.rollback(with_data=True) == "reboot-needed"
    assert card.rollback(keep_data=True) == "done"
    for version in (None, "1"):
        assert card.rollback(version, with_data=True) == "reboot-needed"
    with pytest.raises(Error, match="to have its data back"):
        card.apply(3)
    assert boot(card) == (1, ["old"])
    assert (card.root / "etc/secret").read_text() == "today"
    assert set_aside(card) == [copy, ("2", (2, ["old", "2", "late", "ruined"]))]
    with pytest.raises(Error, match="no data is kept from release 1"):
        card.rollback("1", with_data=True)


@snapshot_only
def test_a_rollback_over_two_releases_and_one_after_a_detour(card, cli, key, tmp_path):
    put(card.root, "etc/abupdate/abupdate.conf", "Keep=4")
    app.start(card.root, 1, "1")
    update(card, 2)
    update(card, 3)
    card.rollback("1", with_data=True)
    assert boot(card) == (1, ["1"])

    update(card, 4)
    card.power_off()
    assert "--keep-data" in cli("rollback", "1", "--disk", card.path, status=1).stderr
    cli("rollback", "1", "--keep-data", "--disk", card.path)
    card.boot()
    # This one declares nothing, and what was kept before 4 is stale by now.
    card.apply(bundle_of(make_tree(tmp_path / "5", 5, key), tmp_path / "5.abu", key, version="5"))
    card.boot()
    card.commit()
    with pytest.raises(Error, match="no data is kept"):
        card.rollback("1", with_data=True)
    assert card.boot() == 5


def awkward_folder(folder):
    put(folder, "deep/er/file", noise("file", 300_000))
    put(folder, os.fsdecode(b"odd \xff\n name"), "")
    os.link(put(folder, "one", "linked"), folder / "deep/two")
    os.mkfifo(folder / "fifo")
    for nested in ("top", "deep/nested", "deep/nested/again"):
        sh("btrfs", "subvolume", "create", folder / nested)
        put(folder, f"{nested}/inside", nested)
    os.chown(folder, 990, 991)
    os.setxattr(folder, "system.posix_acl_default", ACL)
    folder.chmod(0o2750)


def timeless(folder):
    return {
        name: {**entry, "mtime": entry["content"] and entry["mtime"]}
        for name, entry in picture(folder).items()
    }


@snapshot_only
@pytest.mark.parametrize("deed", ["empties", "removes", "replaces", "links", "moves-parent"])
def test_the_folders_come_back_exactly_whatever_the_trial_did(card, deed):
    folder = card.root / "home/kiosk/.app"
    awkward_folder(folder)
    put(card.root, "var/elsewhere/.app/bystander", "")
    before = timeless(folder)
    card.apply(2)
    card.boot()
    assert timeless(folder) == before
    put(card.root, "var/lib/app/new", "made in the trial")
    for path in list(folder.iterdir()) if deed == "empties" else [folder]:
        walking.remove(path)
    if deed == "replaces":
        put(folder, "other", "")
    elif deed == "links":
        folder.symlink_to("../../var/elsewhere")
    elif deed == "moves-parent":
        folder.parent.rmdir()
        folder.parent.symlink_to("../var/elsewhere")
    card.fail()
    card.boot()
    assert timeless(folder) == before
    assert not (card.root / "var/lib/app").exists()
    assert (card.root / "var/elsewhere/.app/bystander").exists()
    [item] = card.status()["set_aside"]
    assert (on_card(card, item["path"]) / "var/lib/app/new").read_text() == "made in the trial"


@snapshot_only
@pytest.mark.parametrize("target", ["private/app", "/var/opt/app"])
def test_a_folder_behind_a_link_falls_back(card, target):
    real = card.root / str(Path("/var/lib", target)).lstrip("/")
    put(real, "file", "old")
    (card.root / "var/lib").mkdir(exist_ok=True)
    (card.root / "var/lib/app").symlink_to(target)
    card.apply(2)
    card.boot()
    put(real, "file", "migrated")
    card.fail()
    card.boot()
    assert ((real / "file").read_text(), os.readlink(card.root / "var/lib/app")) == ("old", target)


@snapshot_only
def test_a_trial_that_fills_the_disk_still_falls_back(card):
    app.start(card.root, 1, "old")
    card.apply(2)
    boot(card, "trial")
    fill(card.root / "var/lib/app/huge", 0)
    card.fail()
    assert card.boot() == 1
    assert card.status()["warnings"] == []
    assert sorted(os.listdir(card.root / "var/lib/app")) == ["app.db"]


@snapshot_only
def test_folders_that_cannot_be_restored_are_kept_from_the_old_release(card):
    app.start(card.root, 1, "old")
    card.apply(2)
    boot(card)
    card.fail()
    put(card.run, "data/trials/2/about.json", '{"format": 2}')
    assert (card.boot(), os.listdir(card.root / "var/lib/app")) == (1, [])
    expect_refusal(card.root / "var/lib/app/app.db")
    assert "trials/2 has format 2" in card.status()["warnings"][0]


@snapshot_only
def test_folders_come_back_though_their_list_is_damaged(card):
    app.start(card.root, 1, "old")
    card.apply(2)
    boot(card, "trial")
    card.fail()
    put(card.run, "data/trials/2/about.json", "rotten")
    assert (boot(card), card.status()["warnings"]) == ((1, ["old"]), [])


def expect_refusal(path):
    with pytest.raises(OSError, match="Read-only"):
        put(path.parent, path.name, "lost at the next boot")


def lose_the_data_partition(card):
    card.power_off()
    with card.path.open("r+b") as disk:
        os.pwrite(disk.fileno(), bytes(1 << 20), table.read(card.path)["data"].offset)


@snapshot_only
def test_without_the_data_partition_no_write_to_a_declared_folder_succeeds_and_updates_arrive(card):
    lose_the_data_partition(card)
    assert card.boot() == 1
    for folder in ("var/lib/app", "var/lib/private/app", "home/kiosk/.app"):
        expect_refusal(card.root / folder / "file")
    assert (card.root / "var/lib/private").stat().st_mode & 0o777 == 0o700
    for name in ("var/lib/systemd/timers/stamp", "var/log/file", "etc/file", "root/.ssh/authorized_keys"):
        put(card.root, name, "")
    assert "the declared folders are read-only" in card.status()["warnings"][0]

    card.apply(2)
    assert boot(card, "its checks pass") == (2, ["its checks pass"])
    supervisor.run(card.access("supervisor"))
    assert (card.states()["2"], card.systemd.rebooting) == ("committed", True)
    card.start()
    expect_refusal(card.root / "var/lib/app/file")
    supervisor.run(card.access("supervisor"))
    assert not card.systemd.rebooting


@snapshot_only
def test_the_systems_own_folders_stay_writable_inside_a_declared_one(card, key, tmp_path):
    tree = make_tree(tmp_path / "2", 2, key, {"usr/lib/abupdate/trial-data": "/var/lib\n/root\n/var/tmp\n"})
    card.apply(bundle_of(tree, tmp_path / "2.abu", key, version="2"))
    card.boot()
    card.commit()
    lose_the_data_partition(card)
    assert card.boot() == 2
    for folder in ("var/lib", "root"):
        expect_refusal(card.root / folder / "file")
    for name in ("var/lib/systemd/timers/stamp", "var/tmp/file", "root/.ssh/authorized_keys"):
        put(card.root, name, "")
