"""The reference appliance, built once for each state of the sources.

`python -m vm.images snapshot seed-multipath` builds ahead of the tests.
Each name is a strategy, and then its profiles.
"""

import shutil
import signal
import sys

from abupdate.build.mkosi import builder, workspace
from abupdate.host import cache, loaders, tools
from abupdate.signing import keys

PACKAGE, *CONFIGURATION = workspace.sources()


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


class Images:
    def __init__(self):
        shipped = sorted(set(PACKAGE.iterdir()) - {PACKAGE / "vm"})
        self.folder = keyed(cache.folder("tests"), tools.ensure().tree.name, *shipped, *CONFIGURATION)
        self.key = once(self.folder / "key", lambda folder: keys.generate(folder / "key")) / "key"

    def build(self, strategy, profiles=()):
        """Gives a folder with release 1: its image, its bundle and its tree."""

        def make(folder):
            options = {"strategy": strategy, "profiles": profiles, "output": folder, "key": self.key}
            with cache.locked("tests-build"):
                made = builder.build(builder.Request(version="1", compatible="appliance", **options))
                made["tree"].rename(folder / "tree")

        return once(self.folder / "-".join([strategy, *profiles]), make)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that mkosi is stopped too
    for name in sys.argv[1:]:
        strategy, *profiles = name.split("-")
        Images().build(strategy, profiles)
    loaders.ensure(loaders.VIRT)
