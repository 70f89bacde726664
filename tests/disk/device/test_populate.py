"""What a release ships in /var, /home and /root."""

import os
import shutil

import pytest

from cards import Releases, enter_private_mounts, sh

pytestmark = pytest.mark.strategy("snapshot")


def shipped(number):
    files = {"var/www/page": "page", "home/app/.profile": "profile", "var/lib/db/base/1": f"from {number}"}
    if number > 1:
        names = ["var/www/new", "var/lib/db/base/2", "var/lib/new/a", "var/lib/idle/a", "home/app/.config/a"]
        files |= dict.fromkeys(names, f"from {number}")
    return {
        "usr/lib/abupdate/trial-data": "/var/lib/new\n/var/lib/idle\n",
        **{f"usr/share/factory/{name}": content for name, content in files.items()},
    }


@pytest.fixture(scope="module")
def releases(tmp_path_factory, key):
    enter_private_mounts()
    return Releases(tmp_path_factory.mktemp("releases"), key, shipped)


def files(card, top="var"):
    top = card.root / top
    return {str(path.relative_to(top)): path.read_text() for path in top.rglob("*") if path.is_file()}


def test_a_path_comes_once_and_a_state_folder_only_as_a_whole(card):
    first = {"www/page": "page", "lib/db/base/1": "from 1"}
    assert (files(card), files(card, "home")) == (first, {"app/.profile": "profile"})
    shutil.rmtree(card.root / "var/www")
    (card.root / "var/lib/idle").mkdir()
    shutil.rmtree(card.root / "home/app")
    (card.root / "home/app").symlink_to("../root")
    record = card.run / "data/etc/current/populated.json"
    written = record.stat().st_ctime_ns
    card.boot()
    assert files(card) == {"lib/db/base/1": "from 1"}
    assert record.stat().st_ctime_ns == written  # Python was not started

    card.update(2)
    card.boot()
    new = dict.fromkeys(["www/new", "lib/new/a", "lib/idle/a"], "from 2")
    assert files(card) == {"lib/db/base/1": "from 1", **new}
    assert os.listdir(card.root / "root") == []

    shutil.rmtree(card.root / "var/lib/db")
    card.rollback(keep_data=True)
    card.boot()
    assert files(card) == new
    card.factory_reset()
    card.boot()
    assert files(card) == first


def test_a_declared_folder_that_fell_back_comes_again(card):
    card.apply(2)
    card.boot()
    assert files(card)["lib/new/a"] == "from 2"
    card.fail()
    assert card.boot() == 1
    assert "lib/new/a" not in files(card)
    card.update(3)
    assert files(card)["lib/new/a"] == "from 3"

    card.rollback(with_data=True)
    assert card.boot() == 1
    assert "lib/new/a" not in files(card)
    card.update(4)
    assert files(card)["lib/new/a"] == "from 4"


def test_a_card_without_a_record_keeps_its_state_and_a_failed_copy_is_made_up_for(card):
    for record in card.run.glob("data/etc/current/populated.*"):
        record.unlink()
    (card.root / "var/lib/db/base/1").rename(card.root / "var/lib/db/base/own")
    sh("chattr", "+i", card.root / "var/www")
    card.update(2)
    [warning] = card.status()["warnings"]
    assert "Operation not permitted" in warning
    rest = {"www/page": "page", "lib/db/base/own": "from 1", "lib/new/a": "from 2", "lib/idle/a": "from 2"}
    assert files(card) == rest

    sh("chattr", "-i", card.root / "var/www")
    card.boot()
    assert (files(card), card.status()["warnings"]) == ({**rest, "www/new": "from 2"}, [])
