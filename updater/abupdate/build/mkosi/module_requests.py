"""How the last step of a build gets kernel modules from `abupdate build`.

Only that step knows the kernel, and which drivers it lacks. But it has no network, cache or compiler. So it
leaves a request in mkosi's output folder, prints a line, and waits for the answer.
"""

import json
import shutil
import time
from collections.abc import Sequence
from pathlib import Path

from abupdate import progress
from abupdate.build.project.lock import FILE, Lock
from abupdate.errors import Code, Error
from abupdate.host import cache
from abupdate.host.archive import Archive
from abupdate.host.indexes import Files
from abupdate.host.modules import Compiler, packages
from abupdate.host.modules.packages import Kernel
from abupdate.host.modules.source import Chip

# In the folder of the exchange. The results are IN_TREE, and VENDORS/NAME for each folder of SOURCES.
SOURCES, IN_TREE, VENDORS = "sources", "in-tree", "vendors"

_FOLDER, _REQUEST = "abupdate-modules", "request.json"
_SIGNAL = "Waiting for kernel modules"


def folder_in(output: Path) -> Path:
    return output / _FOLDER


def ask(folder: Path, kernel: Kernel, names: Sequence[str], chips: Sequence[Chip]) -> None:
    (request := folder / _REQUEST).write_text(json.dumps([kernel, names, chips]))
    progress.say(f"\n{_SIGNAL}")
    while request.exists():
        time.sleep(0.05)


class Server:
    """`scratch` is the folder of mkosi's workspaces."""

    def __init__(self, archive: Archive, scratch: Path, lock: Lock, *, refresh: bool, locked: bool) -> None:
        self._archive, self._scratch, self._lock = archive, scratch, lock
        self._refresh, self._locked = refresh, locked
        self.files: Files = {}  # the kernel's source and headers, once a module has needed them

    def hear(self, line: str) -> None:
        for request in self._scratch.glob(f"*/staging/{_FOLDER}/{_REQUEST}") if line == _SIGNAL else ():
            kernel, names, chips = json.loads(request.read_bytes())
            self.files = self.files or self._choose(Kernel(*kernel))
            with cache.locked("modules"):
                self._answer(request.parent, names, [Chip(tuple(chip), bus) for chip, bus in chips])
            request.unlink()

    def _choose(self, kernel: Kernel) -> Files:
        pinned = self._lock.files("kernel_source")
        if self._locked and pinned.keys() != kernel.keys:
            hint = "Build without --locked, and commit the file."
            raise Error(f"{FILE} is out of date, in: kernel_source", hint=hint, code=Code.LOCK_MISMATCH)
        image = self._lock.files("debs").get(f"linux-image-{kernel.release}={kernel.version}")
        return packages.choose(self._archive, kernel, pinned, image, refresh=self._refresh)

    def _answer(self, folder: Path, names: Sequence[str], chips: Sequence[Chip]) -> None:
        compiler, results = Compiler(self._archive, self.files), []
        if names or chips:
            results.append(compiler.in_tree(names, chips))
            shutil.copytree(results[-1], folder / IN_TREE)
        for source in sorted(folder.glob(f"{SOURCES}/*")):
            results.append(compiler.external(source, results))
            shutil.copytree(results[-1], folder / VENDORS / source.name)
