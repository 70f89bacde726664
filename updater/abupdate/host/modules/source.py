"""Reading Linux's source: which file drives a chip, and which options and modules that file belongs to."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from abupdate.process import run

_DRIVERS = ("drivers", "sound")
_MODULES = (*_DRIVERS, "arch/arm64", "block", "crypto", "fs", "lib", "net")
_BUSES = ("i2c", "spi")
_RULE = re.compile(r"^[ \t]*([\w-]+?)-(?:y|objs|\$[({]CONFIG_(\w+)[)}])\s*[:+]?=(.*)", re.M)
_TYPE = re.compile(r"^(?:struct|union|enum)\b[^;(){}]*\{.*?^\}", re.M | re.S)


class Chip(NamedTuple):
    """A node of a device tree."""

    compatible: tuple[str, ...]
    bus: str  # i2c, spi, or empty


class Target(NamedTuple):
    """What a Makefile builds for an option."""

    path: str  # without .ko
    option: str  # without CONFIG_
    folder: str  # of the Makefile

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2].replace("-", "_")


class Option(NamedTuple):
    is_tristate: bool
    has_prompt: bool
    needs: list[str]  # the options in its conditions
    selects: list[str]


def _text(path: Path) -> str:
    return path.read_text(errors="replace").replace("\\\n", " ")


def _named_in(condition: str) -> list[str]:
    return re.findall(r"(?<![!\w])[A-Z0-9]\w+", condition)


class Source:
    def __init__(self, tree: Path) -> None:
        self._tree = tree

    def _files(self, *names: str) -> Iterator[Path]:
        for top in _MODULES:
            for folder, _, files in os.walk(self._tree / top):
                yield from (Path(folder, file) for file in files if file.startswith(names))

    def _grep(self, words: Iterable[str], pattern: str, folders: Iterable[str]) -> list[Path]:
        command = ["grep", "-rlwF", f"--include={pattern}", *(f"--regexp={word}" for word in words)]
        found = run(*command, *(self._tree / name for name in folders), check=False)
        return sorted(map(Path, found.stdout.decode().splitlines()))

    @cached_property
    def _targets(self) -> dict[str, list[tuple[Target, str]]]:
        """By the path of each object in them, without .o. A part may have an option of its own."""
        targets: list[Target] = []
        parts: dict[str, list[tuple[str, str]]] = defaultdict(list)
        for makefile in sorted(self._files("Makefile", "Kbuild")):
            folder = makefile.parent.relative_to(self._tree)
            for owner, option, listed in _RULE.findall(re.sub("#.*", "", _text(makefile))):
                paths = [os.path.normpath(folder / name[:-2]) for name in listed.split() if name[-2:] == ".o"]
                if owner != "obj":
                    parts[str(folder / owner)] += [(path, option) for path in paths]
                elif option:
                    targets += [Target(path, option, str(folder)) for path in paths]
        found = defaultdict(list)
        for target in targets:
            for path, option in parts.get(target.path) or [(target.path, "")]:
                found[path].append((target, option))
        return found

    @cached_property
    def targets(self) -> list[Target]:
        return sorted({target for users in self._targets.values() for target, _ in users})

    def drivers(self, chip: Chip) -> Iterator[tuple[Target, str]]:
        """Those that name the chip, the likeliest first. Each comes with the option of its part, if any."""
        for name in chip.compatible:
            # On a bus, a driver may know only the chip's name, without its maker's.
            short = name.rpartition(",")[2] if chip.bus and name == chip.compatible[0] else name
            ranked = []
            for path in self._grep({f'"{name}"', f'"{short}"'}, "*.c", _DRIVERS):
                text, file = _text(path), str(path.relative_to(self._tree))
                buses = [bus for bus in _BUSES if f"struct {bus}_driver" in text]
                in_table = re.search(rf'\.compatible\s*=\s*"{re.escape(name)}"', text)
                on_bus = re.search(rf'{chip.bus}_device_id[^;]*"{re.escape(short)}"', text) and chip.bus
                if (in_table or on_bus or f'"{name}"' in text) and (not buses or chip.bus in (*buses, "")):
                    ranked.append((not in_table, not on_bus, "/staging/" in file, file))
            # A file that only mentions the chip counts only if no table has it.
            for *_, file in sorted([rank for rank in ranked if not all(rank[:2])] or ranked):
                yield from self._targets.get(file.removesuffix(".c"), [])

    @cached_property
    def options(self) -> dict[str, Option]:
        found: dict[str, Option] = {}
        for path in sorted(self._files("Kconfig")):
            around: list[list[str]] = []
            for with_help in re.split(r"\n(?=\w)", _text(path)):
                entry: str = re.split(r"\n\s+help\b", with_help)[0]
                word, name, *_ = [*entry.split(None, 2), "", ""]
                if word == "if":
                    around.append(_named_in(entry.partition("\n")[0]))
                elif word == "endif":
                    around = around[:-1]
                elif word in ("config", "menuconfig"):
                    conditions = " ".join(re.findall(r"^\s+depends on (.*)", entry, re.M))
                    found[name] = Option(
                        is_tristate=bool(re.search(r"^\s+(def_)?tristate\b", entry, re.M)),
                        has_prompt=bool(re.search(r"^\s+(tristate|bool|prompt)\s+[\"']", entry, re.M)),
                        needs=[*(other for names in around for other in names), *_named_in(conditions)],
                        selects=re.findall(r"^\s+select (\w+)", entry, re.M),
                    )
        return found

    def in_shared_types(self, options: Iterable[str]) -> list[str]:
        """Those that change a structure or an enumeration in the kernel's headers."""
        words = {f"CONFIG_{option}{end}": option for option in options for end in ("", "_MODULE")}
        headers = self._grep(words, "*.h", ("include", "arch/arm64/include")) if words else []
        types = (body for path in headers for body in _TYPE.findall(_text(path)))
        tests = (line for body in types for line in re.findall(r"^#\s*(?:el)?if.*", body, re.M))
        return sorted({words[word] for line in tests for word in re.findall(r"\w+", line) if word in words})
