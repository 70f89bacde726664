"""Compiling modules for one of Debian's kernels: those that it leaves out, and a vendor's."""

import json
import os
import re
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from abupdate import progress
from abupdate.errors import Code, Error
from abupdate.host import cache, loaders, tools
from abupdate.host.archive import Archive
from abupdate.host.indexes import Files
from abupdate.host.logged import run_logged
from abupdate.host.modules.plan import Config, Plan, Refused, parse_config
from abupdate.host.modules.source import Chip, Source
from abupdate.process import Argument

# In the folder of a result.
MODULES, ANSWERS, NOTICE = "modules", "answers.json", "copyright"

_HERE = Path(__file__).parent
_SYMBOLS = "Module.symvers"
_KEPT_SOURCES, _KEPT_RESULTS = 2, 100  # a source takes a gigabyte
_ENVIRONMENT = {"SOURCE_DATE_EPOCH": "1767225600", "KBUILD_BUILD_USER": "root", "KBUILD_BUILD_HOST": "build"}


def recipe() -> list[Path]:
    return sorted(path for path in _HERE.iterdir() if path.is_file())


def _cached(kind: str, name: str, make: Callable[[Path], None], *, kept: int) -> Path:
    if not (folder := cache.folder(kind) / name).exists():
        shutil.rmtree(draft := folder.with_suffix(".part"), ignore_errors=True)
        draft.mkdir()
        make(draft)
        draft.rename(folder)
    os.utime(folder)
    for stale in sorted(folder.parent.iterdir(), key=lambda path: -path.stat().st_mtime)[kept:]:
        cache.discard(stale)
    return folder


class Compiler:
    """Needs the cache's lock "modules". `files` are the packages of the kernel's source and headers."""

    def __init__(self, archive: Archive, files: Files) -> None:
        self._archive, self._files = archive, files
        self._compilers = archive.tree_of(loaders.packages()).tree
        self._name = cache.key(self._compilers.name, *sorted(file.sha256 for file in files.values()))
        self._log = cache.folder("logs") / "modules.log"

    def in_tree(self, names: Sequence[str], chips: Sequence[Chip]) -> Path:
        """A folder with these modules and the drivers of these chips, and with what they need.

        Its ANSWERS have an item for each name, then for each chip: a `module` or a `refusal`, or
        neither if Linux has no such thing.
        """
        name = cache.key(self._name, *recipe(), json.dumps([names, chips]))
        return _cached("modules", name, partial(self._compile_in_tree, names, chips), kept=_KEPT_RESULTS)

    def external(self, source: Path, others: Sequence[Path]) -> Path:
        """A folder with the modules of a vendor's source, which may use those of earlier results."""
        name = cache.key(self._name, *recipe(), source.name, source, *(other.name for other in others))
        return _cached("modules", name, partial(self._compile_external, source, others), kept=_KEPT_RESULTS)

    def _run(self, what: str, work: Path, linux: Sequence[Argument], script: str, *arguments: str) -> None:
        """Makefiles get no network, and none of this machine's files. Fixed paths give the same bytes."""
        mounts: list[Argument] = [*linux, "--bind", work, "/work", "--dev", "/dev", "--tmpfs", "/tmp"]
        for name in ("usr", "etc"):
            mounts += ["--ro-bind", self._compilers / name, f"/{name}"]
        for name in ("bin", "lib", "lib64", "sbin"):
            mounts += ["--symlink", f"usr/{name}", f"/{name}"]
        apart = ("unshare", "--pid", "--fork", "--kill-child", "mkosi-sandbox", "--unshare-net")
        mounts += ["--ro-bind", _HERE, "/recipe", "--chdir", "/linux"]
        whole = self._archive.tools.command(*apart, *mounts, "--", "bash", f"/recipe/{script}", *arguments)
        try:
            run_logged(what, whole, self._log, environment=tools.environment() | _ENVIRONMENT)
        except Error as error:
            # The last lines are only make's.
            if cause := re.search(r"^.*(\berror:|^ERROR:|\*\*\* ).*", self._log.read_text(), re.M):
                message = f"{what} failed: {cause[0].replace('/work/', '')}"
                raise Error(message, hint=error.hint, code=Code.BUILD_FAILED) from None
            raise

    @contextmanager
    def _work(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(dir=cache.folder("inputs")) as work:
            yield Path(work)

    def _linux(self) -> Path:
        def prepare(tree: Path) -> None:
            progress.say(
                "Fetching and unpacking the kernel's source; this takes a minute or two, and is cached"
            )
            with self._work() as work:
                self._archive.copy_into(work, self._files.values())
                self._run("preparing the kernel", work, ["--bind", tree, "/linux"], "prepare.sh")

        return _cached("kernels", cache.key(self._name, _HERE / "prepare.sh"), prepare, kept=_KEPT_SOURCES)

    def _settle(self, linux: Path, work: Path, options: Iterable[str]) -> Config:
        lines = "".join(f"CONFIG_{option}=m\n" for option in options)
        (work / "config").write_text((linux / ".config.here").read_text() + lines)
        self._run("configuring modules", work, _writable(linux), "configure.sh")
        return parse_config((work / "config").read_text())

    def _compile_in_tree(self, names: Sequence[str], chips: Sequence[Chip], result: Path) -> None:
        linux = self._linux()
        with self._work() as work:
            config = parse_config((linux / ".config").read_text())
            plan = Plan(Source(linux), config, partial(self._settle, linux, work))
            answers = []
            for add in (*(partial(plan.named, n) for n in names), *(partial(plan.driver, c) for c in chips)):
                try:
                    answers.append({"module": target.name} if (target := add()) else {})
                except Refused as refusal:
                    answers.append({"refusal": str(refusal)})
            (result / ANSWERS).write_text(json.dumps(answers))
            shutil.copyfile(linux / "debian-copyright", result / NOTICE)
            if not plan.targets:
                return
            what = f"compiling {', '.join(dict.fromkeys(target.name for target in plan.targets))}"
            progress.say(what.capitalize())
            _lay_out(plan, linux, changes := work / "changes")
            # Compiled as if from outside the tree, where kbuild takes the kernel's symbols as given.
            mounts = [*_writable(linux, changes), *_writable(linux, changes, at="/source")]
            self._run(what, work, mounts, "compile.sh", "/source")
            _collect(work, result)

    def _compile_external(self, source: Path, others: Sequence[Path], result: Path) -> None:
        linux = self._linux()
        progress.say(f"Compiling the modules of {source.name}")
        with self._work() as work:
            # Its name would be split or expanded by make.
            shutil.copytree(source, work / "source", symlinks=True)
            lists = (other / _SYMBOLS for other in others)
            (work / "others").write_text("".join(path.read_text() for path in lists if path.exists()))
            self._run(f"compiling {source.name}", work, _writable(linux), "compile.sh", "/work/source")
            _collect(work, result)


def _writable(*layers: Path, at: str = "/linux") -> list[Argument]:
    """The sandbox's options for these folders, the last on top. What is written there is forgotten."""
    lower = [word for layer in layers for word in ("--overlay-lowerdir", layer)]
    return [*lower, "--overlay-upperdir", "tmpfs", "--overlay", at]


def _lay_out(plan: Plan, linux: Path, changes: Path) -> None:
    """Writes the files that switch the new options on, and have kbuild make only their modules."""
    by_folder = defaultdict(set)
    for target in plan.targets:
        by_folder[target.folder].add(f"{os.path.relpath(target.path, target.folder)}.o")
    files = {"Kbuild": f"obj-m := {' '.join(f'{folder}/' for folder in sorted(by_folder))}\n"}
    for folder, objects in by_folder.items():
        own = next(path for name in ("Kbuild", "Makefile") if (path := linux / folder / name).exists())
        lists = "".join(f"{name} :=\n" for name in ("obj-y", "lib-y", "subdir-y", "subdir-m"))
        files[f"{folder}/Kbuild"] = f"{own.read_text()}\n{lists}obj-m := {' '.join(sorted(objects))}\n"
    for_make = for_c = ""
    for name, value in plan.added.items():
        for_make += f"CONFIG_{name}={value.strip(chr(34))}\n"
        for_c += f"#define CONFIG_{name}{ {'m': '_MODULE 1', 'y': ' 1'}.get(value, f' {value}') }\n"
    for name, more in (("include/config/auto.conf", for_make), ("include/generated/autoconf.h", for_c)):
        files[name] = (linux / name).read_text() + more
    for name, text in files.items():
        (changes / name).parent.mkdir(parents=True, exist_ok=True)
        (changes / name).write_text(text)


def _collect(work: Path, result: Path) -> None:
    shutil.copytree(work / MODULES, result / MODULES)
    shutil.copyfile(work / _SYMBOLS, result / _SYMBOLS)
