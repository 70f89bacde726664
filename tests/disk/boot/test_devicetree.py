"""A device tree that a release carries, as those built by earlier versions of abupdate may."""

import pytest

from cards import make_tree, sh
from trees import bundle_of, put

pytestmark = pytest.mark.strategy("snapshot")
BOARD = b'/dts-v1/; / { compatible = "raspberrypi,3-model-b"; i2c1: bus { }; };'
MERGED = "usr/lib/modules/6.1/devicetree"


def compiled(source):
    return sh("dtc", "--symbols", input=source).stdout


@pytest.fixture
def tree(tmp_path, key):
    return make_tree(tmp_path / "tree", 2, key)


def test_it_comes_and_goes_with_its_release(cards, tree, tmp_path, key, cli):
    card = cards()
    put(tree, MERGED, compiled(BOARD)[:-1])
    bundle = bundle_of(tree, tmp_path / "2.abu", key, version="2")
    assert "is damaged" in cli("apply", bundle, "--disk", card.path, status=1).stderr

    put(tree, MERGED, compiled(BOARD))
    cli("apply", bundle_of(tree, bundle, key, version="2"), "--disk", card.path)
    assert card.fat("mtype", f"::{card.upcoming()['devicetree']}") == compiled(BOARD)
    assert card.boot() == 2
    card.commit()
    card.update(3)
    card.update(4)
    card.expect_tidy()


def test_another_board_leaves_it_out(card, tree, tmp_path, key, capsys):
    put(tree, MERGED, compiled(BOARD))
    card.apply(bundle_of(tree, tmp_path / "2.abu", key, version="2"))
    assert "is for another board" in capsys.readouterr().err
    assert "devicetree" not in card.upcoming()
    card.expect_tidy()
