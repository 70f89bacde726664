"""A device tree that a release carries."""

import pytest

from abupdate.build.image import devicetree
from abupdate.errors import Error
from cards import make_tree, sh
from trees import bundle_of, put

pytestmark = pytest.mark.strategy("snapshot")
BOARD = b'/dts-v1/; / { compatible = "raspberrypi,3-model-b"; i2c1: bus { }; };'
HAT = '/dts-v1/; /plugin/; &i2c1 { revision = "%s"; };'
MERGED = "usr/lib/modules/6.1/devicetree"


def compiled(source):
    return sh("dtc", "--symbols", input=source).stdout


@pytest.fixture
def tree(tmp_path, key):
    tree = make_tree(tmp_path / "tree", 2, key)
    put(tree, "usr/lib/linux-image-6.1/broadcom/bcm2837-rpi-3-b.dtb", compiled(BOARD))
    put(tree, "opt/a b.dtso", HAT % "source")
    put(tree, "opt/hat.dtbo", compiled((HAT % "compiled").encode()))
    put(tree, "opt/usual.dtso", HAT.replace("i2c1", "i2c_arm") % "usual")
    put(tree, "opt/other.dtso", HAT.replace("i2c1", "i2c_csi_dsi"))
    put(tree, "opt/broken.dtso", HAT[:-2])
    return tree


@pytest.mark.parametrize(
    ("text", "revision"),
    [
        ("bcm2837-rpi-3-b\n/opt/a b.dtso\nopt/hat.dtbo", b"compiled\n"),
        ('\ufeffBCM2837-rpi-3-b.dtb # a Pi 3\r\n/opt/hat.dtbo\r\n"/opt/a b.dtso"\r\n', b"source\n"),
        ("bcm2837-rpi-3-b\n/opt/usual.dtso", b"usual\n"),
    ],
)
def test_overlays_are_merged_in_order(tree, text, revision):
    put(tree, devicetree.FILE, text)
    devicetree.merge(tree)
    assert sh("fdtget", tree / MERGED, "/bus", "revision").stdout == revision


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("pi3", "line 1: the kernel has no board 'pi3'"),
        ("bcm2837-rpi-3-b\n/opt/missing.dtbo", "line 2: the release has no file"),
        ("bcm2837-rpi-3-b\n/opt/broken.dtso", "line 2: dtc failed"),
        ("bcm2837-rpi-3-b\n/opt/other.dtso", "line 2: fdtoverlay failed"),
    ],
)
def test_a_mistake_is_reported_with_its_line(tree, text, cause):
    put(tree, devicetree.FILE, text)
    with pytest.raises(Error, match=cause):
        devicetree.merge(tree)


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
