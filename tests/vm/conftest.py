"""The built appliance, releases derived from it, and machines to run them."""

import subprocess
import tempfile
from pathlib import Path

import pytest

import shards
from abupdate import parsing
from abupdate.encode import pack
from abupdate.host import cache
from abupdate.release import live
from abupdate.release.manifest import Manifest
from abupdate.signing import keys
from abupdate.tree import scan
from abupdate.vm import Board, Machine, prepare_disk
from stories import DeviceTree, copy_of, keep_files
from trees import put
from vm.images import PACKAGE, Images, keyed, once


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """The longest tests come first, so that neither worker is left alone with one at the end."""
    items.sort(key=shards.minutes, reverse=True)
    # xdist hands each worker two tests to begin with, and the two longest must not go to the same one.
    if items:
        items.insert(1, items.pop())


@pytest.fixture(scope="session")
def images():
    return Images()


@pytest.fixture(scope="session")
def image_key(images):
    return images.key


@pytest.fixture
def profiles():
    return []


@pytest.fixture
def board():
    return Board.VIRT


@pytest.fixture
def built(images, strategy, profiles):
    return images.build(strategy, profiles)


@pytest.fixture
def image(built):
    return built / "appliance_1.img"


@pytest.fixture
def new_card(image):
    cards = keyed(image.with_name("cards"), PACKAGE / "vm")
    return once(cards / "new", lambda folder: prepare_disk(image, folder / "card.img")) / "card.img"


@pytest.fixture
def used_card(new_card, board):
    """Release 1 after its first boot, with some files of its user's."""

    def use(folder):
        with Machine(new_card, folder, board) as machine:
            machine.boot()
            keep_files(machine)
            machine.expect_release("1")
            machine.run("sync")
            machine.save(folder / "card.img")
        (folder / "card.qcow2").unlink()

    return once(new_card.parent.with_name(board.value), use) / "card.img"


@pytest.fixture
def running(machines, used_card, board):
    """A device on which release 1 has booted."""
    device = machines(used_card, board)
    device.resume()
    return device


@pytest.fixture
def scratch(images):
    """Like tmp_path, but removed at once, and beside the built trees, so that their files can be linked."""
    with tempfile.TemporaryDirectory(dir=images.folder) as folder:
        yield Path(folder)


@pytest.fixture
def release(built, image_key, scratch):
    """Bundles a release that differs from 1 in the files given. A function gets the old content.

    The tree lies beside the bundle, under the same name without its suffix.
    """

    def make(version, files=None):
        tree, bundle = scratch / version, scratch / f"{version}.abu"
        subprocess.run(["cp", "-al", built / "tree", tree], check=True)
        for name, content in {"usr/share/hello/index.html": f"Hello {version}", **(files or {})}.items():
            if callable(content):
                [path] = tree.glob(name)
                put(tree, path.relative_to(tree), content(path.read_bytes()), path.stat().st_mode & 0o777)
            elif isinstance(content, DeviceTree):
                put(tree, *content.made_from(tree))
            elif isinstance(content, Path):
                (tree / name).parent.mkdir(parents=True, exist_ok=True)
                (tree / name).symlink_to(content)
            else:
                put(tree, name, content, 0o755 if content[:2] == "#!" else 0o644)
        declared = live.parse(parsing.lines(scan.read_inside(tree, live.FILE) or b"", live.FILE))
        contents = scan.packages(tree), scan.scan(tree), scan.subvolumes(tree)
        manifest = Manifest(version, "appliance", *contents, live=declared)
        pack.write_bundle(
            tree, manifest, bundle, [keys.load_private(image_key)], cache=cache.folder("blocks")
        )
        return bundle

    return make


@pytest.fixture
def card(used_card, scratch):
    """A copy of the used card."""
    return copy_of(used_card, scratch / "card.img")


@pytest.fixture
def card_with(card, cli):
    """That copy with a bundle applied at the workstation, which saves a boot."""

    def apply(bundle):
        cli("apply", bundle, "--disk", card)
        return card

    return apply
