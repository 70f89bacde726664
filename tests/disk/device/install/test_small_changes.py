"""A small update does not go through the whole tree, unless the running one was changed by hand."""

import pytest

from abupdate.tree import writer
from cards import Releases, enter_private_mounts, sh
from trees import put

MANY = {f"usr/many/{number}": f"file {number}" for number in range(1000)}


@pytest.fixture(scope="module")
def releases(tmp_path_factory, key):
    enter_private_mounts()
    return Releases(tmp_path_factory.mktemp("many"), key, lambda number: MANY)


@pytest.fixture
def placed(monkeypatch):
    paths, place = [], writer._Writer.place
    monkeypatch.setattr(writer._Writer, "place", lambda *args: paths.append(args[1].path) or place(*args))
    return paths


def test_only_what_differs_is_looked_at(card, placed):
    for number in (2, 3, 4):
        placed.clear()
        card.update(number)
        assert 0 < len(placed) < 100
        card.expect_whole()


@pytest.mark.strategy("snapshot")
@pytest.mark.parametrize("running", [1, 2])
def test_a_change_by_hand_is_not_inherited(card, running):
    if running > 1:
        card.update(running)
    with card.system() as top:
        sh("btrfs", "property", "set", "-ts", root := top / f"releases/{running}/root", "ro", "false")
        put(root, "usr/many/500", "edited"), put(root, "usr/many/stray", "added")
        sh("btrfs", "property", "set", "-ts", root, "ro", "true")
    card.update(3)
    card.expect_whole(card.entries()[:1])
