"""The built appliance, releases derived from it, and machines to run them."""

import itertools
import os
import shutil
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest

from abupdate.build import mkosi, pack
from abupdate.host import cache, tools
from abupdate.release import keys
from abupdate.vm import Board, Machine, prepare_disk
from trees import put

KEPT = {"/etc/mine.conf": "a local setting", "/var/lib/mine": "local data", "/root/mine": "a file at home"}


def pytest_collection_modifyitems(items):
    # The longest first, so that neither worker is left alone with one at the end.
    items.sort(key=lambda item: item.path.name != "test_update.py")


def once(path, make):
    """Makes `path` unless an earlier run, or the other worker, has."""
    with cache.locked(f"tests-{path.parent.name if path.suffix else 'build'}"):
        if not path.exists():
            partial = path.with_name("partial")
            subprocess.run(["rm", "-rf", partial], check=True)
            make(partial)
            partial.rename(path)
    return path


@pytest.fixture(scope="session")
def built():
    """A folder with release 1: its tree, its key, and for each strategy a folder with image and bundle."""

    def build(folder):
        for stale in folder.parent.iterdir():
            shutil.rmtree(stale)
        folder.mkdir()
        keys.generate(folder / "key")
        for name in ("snapshot", "seed"):
            request = mkosi.Request(
                version="1", compatible="appliance", strategy=name, output=folder / name, key=folder / "key"
            )
            tree = mkosi.build(request)["tree"]
        tree.rename(folder / "tree")

    return once(cache.folder("tests") / cache.key(tools.ensure().tree.name, *mkosi.sources()), build)


@pytest.fixture
def image(built, strategy):
    return built / strategy / "appliance_1.img"


@pytest.fixture
def new_card(image):
    return once(image.with_name("new.img"), lambda path: prepare_disk(image, path))


@pytest.fixture
def used_card(new_card):
    """Release 1 after its first boot, with some files of its user's."""

    def use(path):
        with Machine(new_card, path.with_name("first-boot")) as machine:
            machine.boot()
            for name, text in KEPT.items():
                machine.run("sh", "-c", 'echo "$1" >"$2" && sync', "sh", text, name)
            machine.export(path)

    return once(new_card.with_name("used.img"), use)


@pytest.fixture
def expect_kept():
    def check(machine):
        assert machine.run("cat", *KEPT).output.splitlines() == list(KEPT.values())

    return check


@pytest.fixture
def release(built, tmp_path):
    """Bundles a release that differs from 1 in the files given. A function gets the old content."""

    def make(version, files=None):
        tree = built / f"tree-{os.getpid()}"
        subprocess.run(["cp", "-al", built / "tree", tree], check=True)
        try:
            for name, content in {"usr/share/hello/index.html": f"Hello {version}", **(files or {})}.items():
                if callable(content):
                    [path] = tree.glob(name)
                    put(tree, path.relative_to(tree), content(path.read_bytes()))
                elif isinstance(content, Path):
                    (tree / name).parent.mkdir(parents=True, exist_ok=True)
                    (tree / name).symlink_to(content)
                else:
                    put(tree, name, content, 0o755 if content.startswith("#!") else 0o644)
            bundle = tmp_path / f"{version}.abu"
            manifest = pack.describe(tree, version=version, compatible="appliance")
            pack.write_bundle(
                tree, manifest, bundle, [keys.load_private(built / "key")], cache=cache.folder("blocks")
            )
            return bundle
        finally:
            shutil.rmtree(tree)

    return make


@pytest.fixture
def machines(tmp_path):
    numbers = itertools.count(1)
    with ExitStack() as stack:

        def start(card, board=Board.VIRT):
            machine = stack.enter_context(Machine(card, tmp_path / f"machine{next(numbers)}", board))
            # pytest shows this if the test fails.
            stack.callback(lambda: print(machine.console.read_text(errors="replace")[-6000:]))
            return machine

        yield start
    for large in ("*.abu", "*.img", "*/*.qcow2"):
        for path in tmp_path.glob(large):
            path.unlink()


@pytest.fixture
def card_with(used_card, tmp_path, cli):
    """A copy of the used card with a bundle applied at the workstation, which saves a boot."""

    def apply(bundle):
        card = tmp_path / "card.img"
        subprocess.run(["cp", "--sparse=always", used_card, card], check=True)
        cli("apply", bundle, "--disk", card)
        return card

    return apply
