"""The built appliance, releases derived from it, and machines to run them."""

import shutil
import subprocess
import tempfile
from functools import cache as remember
from functools import partial
from pathlib import Path

import pytest

from abupdate.build import pack
from abupdate.build.image import devicetree, mkosi, workspace
from abupdate.host import cache, tools
from abupdate.release.manifest import Manifest
from abupdate.signing import keys
from abupdate.tree import scan
from abupdate.vm import Board, Machine, prepare_disk
from stories import KEPT, copy_of
from trees import put

PACKAGE, *CONFIGURATION = workspace.sources()
# The longest tests come first, so that neither worker is left alone with one at the end.
FIRST = [f"test_{name}.py" for name in ("project", "fleet", "update", "multipath", "write_log", "power_cuts")]


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: [*FIRST, item.path.name].index(item.path.name))


def once(path, make):
    """Makes the folder `path` unless an earlier run, or the other worker, has."""
    with cache.locked(f"tests-{cache.key(str(path))}"):
        if not path.exists():
            draft = path.with_suffix(".part")
            shutil.rmtree(draft, ignore_errors=True)
            draft.mkdir(parents=True)
            make(draft)
            draft.rename(path)
    return path


def keyed(parent, *inputs):
    """A folder for these inputs. Those for other inputs are removed."""
    folder = parent / cache.key(*inputs)
    with cache.locked("tests"):
        folder.mkdir(parents=True, exist_ok=True)
        for stale in set(parent.iterdir()) - {folder}:
            shutil.rmtree(stale)
    return folder


@pytest.fixture(scope="session")
def builds():
    shipped = sorted(set(PACKAGE.iterdir()) - {PACKAGE / "vm"})
    return keyed(cache.folder("tests"), tools.ensure().tree.name, *shipped, *CONFIGURATION)


@pytest.fixture(scope="session")
def image_key(builds):
    return once(builds / "key", lambda folder: keys.generate(folder / "key")) / "key"


@pytest.fixture
def profiles():
    return []


@pytest.fixture
def board():
    return Board.VIRT


@pytest.fixture(scope="session")
def build(builds, image_key):
    """Gives a folder with release 1: its image, its bundle and its tree."""

    def make(folder, **options):
        request = mkosi.Request(version="1", compatible="appliance", output=folder, key=image_key, **options)
        with cache.locked("tests-build"):
            mkosi.build(request)["tree"].rename(folder / "tree")

    return lambda strategy, profiles=(): once(
        builds / "-".join([strategy, *profiles]), partial(make, strategy=strategy, profiles=profiles)
    )


@pytest.fixture
def built(build, strategy, profiles):
    return build(strategy, profiles)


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
            for name, text in KEPT.items():
                machine.run("sh", "-c", 'printf %s "$1" >"$2"', "sh", text, f"/{name}")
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
def scratch(builds):
    """Like tmp_path, but removed at once, and beside the built trees, so that their files can be linked."""
    with tempfile.TemporaryDirectory(dir=builds) as folder:
        yield Path(folder)


@remember
def listing_of(tree):
    return scan.scan(tree)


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
            elif isinstance(content, Path):
                (tree / name).parent.mkdir(parents=True, exist_ok=True)
                (tree / name).symlink_to(content)
            else:
                put(tree, name, content, 0o755 if content[:2] == "#!" else 0o644)
        devicetree.merge(tree)
        entries = scan.scan(tree, base=built / "tree", known=listing_of(built / "tree"))
        manifest = Manifest(version, "appliance", scan.packages(tree), entries, scan.subvolumes(tree))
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
