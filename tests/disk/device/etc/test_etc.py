"""Local changes to /etc, through updates and rollbacks."""

import json
import os
import shutil

import pytest

from abupdate.device.etc.changes import Etc
from abupdate.errors import Error
from cards import Releases, enter_private_mounts, sh
from trees import picture, put

snapshot_only = pytest.mark.strategy("snapshot")

ADDED = {5: ["new"], 6: ["new", "deep/new"]}


def shipped(number):
    later = number > 1
    return {
        "etc/same.conf": "same",
        "etc/app.d/a.conf": f"a {number}",
        "etc/app.d/b.conf": "b",
        **{f"etc/{folder}.wants/{name}": "" for folder in ("gone", "anew") for name in ("old", "deep/old")},
        **{f"etc/{folder}.wants/{name}": "" for folder in ("gone", "anew") for name in ADDED.get(number, ())},
        "etc/ssh/root.authorized_keys": "first\n" + "revoked\n" * (not later),
        "etc/passwd": "root:x:0:0::/root:/bin/sh\n" + ("app:x:990:990::/:/bin/false\n" * later),
        "etc/shadow": "root:*:1::::::\n" + "app:!:1::::::\n" * later,
        "etc/group": f"root:x:0:\ndialout:x:20:{'app' * later}\nsudo:x:27:root\n" + "app:x:990:\n" * later,
        "etc/gshadow": f"root:*::\ndialout:*::{'app' * later}\nsudo:*::root\n" + "app:!::\n" * later,
    }


@pytest.fixture(scope="module")
def releases(tmp_path_factory, key):
    enter_private_mounts()
    return Releases(tmp_path_factory.mktemp("releases"), key, shipped)


def changes(card):
    with card.device(write=False) as device:
        return {change.path: change.change + "!" * change.hides for change in Etc(device).changes()}


def drop(card, *names):
    with card.device() as device:
        return Etc(device).drop(list(names))


def read(card, name):
    return (card.root / "etc" / name).read_text()


def test_changes_are_listed_marked_and_dropped(card):
    assert changes(card) == {}
    card.apply(2)
    for name in ("shipped.conf", "same.conf", "new.d/mine"):
        put(card.root, f"etc/{name}", "mine")
    shutil.rmtree(card.root / "etc/app.d")
    listed = {"/etc/same.conf": "changed", "/etc/new.d/mine": "added"}
    assert changes(card) == {**listed, "/etc/shipped.conf": "changed", "/etc/app.d": "removed"}
    card.boot()
    card.commit()
    card.update(3)
    assert changes(card) == {**listed, "/etc/shipped.conf": "changed!", "/etc/app.d": "removed!"}

    for name, cause in {"app.d/a.conf": "change to /etc/app.d", "../var": "no local", "": "no local"}.items():
        with pytest.raises(Error, match=cause):
            drop(card, "same.conf", name)
    assert drop(card, "shipped.conf", "/etc/app.d/") == ["/etc/app.d", "/etc/shipped.conf"]
    assert (read(card, "shipped.conf"), read(card, "app.d/a.conf"), changes(card)) == (
        "from 3",
        "a 3",
        listed,
    )
    card.update(4)
    assert (read(card, "shipped.conf"), read(card, "app.d/a.conf"), changes(card)) == (
        "from 4",
        "a 4",
        listed,
    )

    # One that is made under this release hides nothing yet.
    put(card.root, "etc/shipped.conf", "again")
    card.boot()
    assert changes(card)["/etc/shipped.conf"] == "changed"


@pytest.mark.parametrize("has_a_list", [True, pytest.param(False, marks=pytest.mark.full)])
def test_the_removal_of_a_folder_hides_only_what_was_in_it(card, has_a_list):
    def contents():
        found = (path for path in card.root.glob("etc/*.wants/**/*") if path.is_file())
        return {str(path.relative_to(card.root / "etc")).replace(".wants", "") for path in found}

    card.apply(5)
    for folder in ("gone", "anew"):
        shutil.rmtree(card.root / f"etc/{folder}.wants")
    put(card.root, "etc/anew.wants/deep/mine", "")
    if not has_a_list:  # as under an earlier updater
        (card.run / "data/etc/current/shipped.json").unlink()
    card.boot()
    assert contents() == (expected := {"gone/new", "anew/new", "anew/deep/mine"})
    assert changes(card)["/etc/gone.wants/old"] == "removed"
    card.commit()
    card.update(6)
    assert contents() == expected | {"gone/deep/new", "anew/deep/new"}
    card.rollback()
    card.boot()
    assert contents() == expected


@snapshot_only
def test_an_edit_after_a_drop_stays(card):
    put(card.root, "etc/shipped.conf", "mine")
    drop(card, "shipped.conf")
    put(card.root, "etc/shipped.conf", "mine again")
    card.boot()
    assert read(card, "shipped.conf") == "mine again"


@snapshot_only
def test_a_file_that_was_only_touched_follows_the_release(card):
    os.utime(card.root / "etc/shipped.conf")
    put(card.root, "etc/app.d/a.conf", "a 1")
    assert changes(card) == {}
    card.update(2)
    assert (read(card, "shipped.conf"), read(card, "app.d/a.conf")) == ("from 2", "a 2")


@snapshot_only
@pytest.mark.parametrize("at_a_workstation", [False, True])
def test_every_kind_of_change_can_be_dropped(card, cli, releases, at_a_workstation):
    etc = card.root / "etc"
    shutil.rmtree(etc / "app.d")
    put(etc, "app.d/other", "")
    (etc / "same.conf").unlink()
    (etc / "same.conf").symlink_to("/dev/null")
    (etc / "shipped.conf").unlink()
    put(etc, "shipped.conf/inside", "")
    (etc / "ssh").chmod(0o700)
    (etc / "empty").mkdir()
    (etc / "passwd").unlink()
    put(etc, os.fsdecode(b"odd \xff\n"), "")
    assert len(changes(card)) == 7
    if at_a_workstation:
        card.power_off()
        assert "removed  /etc/passwd\n" in cli("etc", "--disk", card.path).stdout
        assert (
            len(json.loads(cli("etc", "--json", "--disk", card.path, "--drop", "/etc").stdout)["dropped"])
            == 7
        )
        card.boot()
    else:
        drop(card, "/etc")
    assert changes(card) == {}
    card.update(2)
    found, built = (
        {
            name: (entry["mode"], entry["content"])
            for name, entry in picture(top).items()
            if name != b"machine-id"
        }
        for top in (etc, releases.tree(2) / "etc")
    )
    assert found == built


@snapshot_only
def test_a_late_rollback_brings_back_no_password_and_no_key(card):
    put(card.root, "etc/abupdate/abupdate.conf", "Keep=3")
    put(card.root, "etc/shadow", "root:old:1::::::\n", 0o640)
    put(card.root, "etc/ssh/root.authorized_keys", "first\n")
    put(card.root, "root/.ssh/authorized_keys", "revoked\n")
    card.update(2)
    card.update(3)
    put(card.root, "etc/shadow", read(card, "shadow").replace("old", "new"), 0o640)
    put(card.root, "root/.ssh/authorized_keys", "")
    card.rollback("1")
    assert card.boot() == 1
    assert (read(card, "shadow"), read(card, "ssh/root.authorized_keys")) == ("root:new:1::::::\n", "first\n")
    assert (card.root / "root/.ssh/authorized_keys").read_text() == ""


@snapshot_only
@pytest.mark.parametrize("edited", ["group", "shadow", "passwd shadow group gshadow"])
def test_new_accounts_appear_in_edited_files(card, edited):
    own = {"passwd": "me:x:1000:1000::/:/bin/sh\n", "shadow": "me:!:1::::::\n", "gshadow": "me:!::\n"}
    card.apply(2)
    for name in edited.split():
        text = read(card, name).replace(":root\n", ":\n").replace("20:", "20:me") + own.get(
            name, "me:x:1000:\n"
        )
        os.chown(put(card.root, f"etc/{name}", text, 0o640), 0, 42)
    card.boot()
    card.commit()
    card.boot()
    for name in ("passwd", "shadow", "group", "gshadow"):
        names = [line.partition(":")[0] for line in read(card, name).splitlines()]
        assert (names.count("app"), "me" in names) == (1, name in edited.split())
    if "group" in edited:
        assert "dialout:x:20:me,app\nsudo:x:27:\n" in read(card, "group")
    status = (card.root / "etc" / edited.split()[0]).stat()
    assert (status.st_mode & 0o777, status.st_gid, card.status()["warnings"]) == (0o640, 42, [])
    assert "changed!" not in changes(card).values()


@snapshot_only
def test_an_id_that_is_taken_is_reported(card):
    put(card.root, "etc/passwd", read(card, "passwd") + "mine:x:990:990::/:/bin/false\n")
    card.update(2)
    assert card.status()["warnings"] == ["the release's new app has the same ID in /etc/passwd as mine"]


@snapshot_only
def test_a_trial_that_left_etc_alone_sets_nothing_aside(card):
    put(card.root, "etc/mine", "before")
    card.apply(2)
    card.boot()
    card.boot()
    assert card.status()["set_aside"] == []
    card.boot()
    sh("chmod", "600", card.root / "etc/mine")
    card.boot()
    [item] = card.status()["set_aside"]
    assert (item["name"], item["version"], item["folders"]) == ("etc-1", "2", ["/etc"])
