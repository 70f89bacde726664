"""Choosing the options that give a module, and refusing what a finished kernel cannot take."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from abupdate.host.modules.source import Chip, Source, Target

Config = dict[str, str]  # the options that are on, without CONFIG_

_ROUNDS = 4  # of adding what an option depends on


class Refused(Exception):
    """Says why, as the end of a sentence about a module."""


def parse_config(text: str) -> Config:
    return {name: value for name, value in re.findall(r"^CONFIG_(\w+)=(.*)", text, re.M) if value != "n"}


@dataclass
class Plan:
    """`settle` runs Kconfig with further options set to m, and returns all that is then on."""

    source: Source
    kernel: Config
    settle: Callable[[Iterable[str]], Config]
    added: Config = field(default_factory=dict)
    _asked: list[str] = field(default_factory=list)
    _before: Config = field(default_factory=dict)

    @property
    def targets(self) -> list[Target]:
        """The modules to compile."""
        present = {target.path for target in self.source.targets if target.option in self.kernel}
        new = (target for target in self.source.targets if self.added.get(target.option) == "m")
        return [target for target in new if target.path not in present]

    def named(self, name: str) -> Target | None:
        """Adds the module, if Linux has one of that name."""
        return self._first((target, "") for target in self.source.targets if target.name.lower() == name)

    def driver(self, chip: Chip) -> Target | None:
        """Adds the chip's driver, if Linux has one. The kernel may have it already."""
        return self._first(self.source.drivers(chip))

    def _first(self, candidates: Iterable[tuple[Target, str]]) -> Target | None:
        refusals = []
        for target, part in candidates:
            try:
                self._add(target, part)
            except Refused as refusal:
                refusals.append(Refused(f"{target.name} {refusal}"))
            else:
                return target
        if refusals:
            raise refusals[0]
        return None

    def _add(self, target: Target, part: str) -> None:
        if target.option in self.kernel:
            if part and part not in self.kernel:
                raise Refused(f"is in Debian's kernel, but without CONFIG_{part}")
            return
        option = self.source.options.get(target.option)
        if not option or not option.is_tristate:
            raise Refused(f"cannot be a module: CONFIG_{target.option} can only be built into the kernel")
        self._before = self._before or self.settle([])
        asked = [*self._asked, target.option, *filter(None, [part])]
        for _ in range(_ROUNDS):
            config = self.settle(asked)
            if target.option in config or not (more := self._helpers(asked, config)):
                break
            asked += more
        if config.get(target.option) != "m" or self.added.keys() - config.keys():
            lacking = [name for name in option.needs if name not in config and name != "COMPILE_TEST"]
            needs = " or ".join(f"CONFIG_{name}" for name in dict.fromkeys(lacking))
            raise Refused(
                f"needs {needs or 'other options'}, which Debian's kernel cannot gain from a module"
            )
        added = {
            name: config[name] for name in sorted(config.keys() - self._before.keys() - self.kernel.keys())
        }
        self._check(added)
        self._asked, self.added = asked, added

    def _helpers(self, asked: list[str], config: Config) -> list[str]:
        """For each option that has stayed off: the modules that it depends on, or one that selects it."""
        options, found = self.source.options, []
        for name in (name for name in asked if name not in config and name in options):
            found += options[name].needs
            if not options[name].has_prompt:
                users = [other for other, option in options.items() if name in option.selects]
                # BME680 selects BME680_I2C. A library has many users, and none of them is meant.
                found += [other for other in users if len(users) == 1 or name.startswith(other)]
        off = (name for name in dict.fromkeys(found) if name not in config and name not in asked)
        return [name for name in off if name in options and options[name].is_tristate]

    def _check(self, added: Config) -> None:
        """A module that disagrees with the kernel about a structure would load, and corrupt its memory."""
        built_in = [target.option for target in self.source.targets if added.get(target.option) == "y"]
        if changing := built_in or self.source.in_shared_types(added):
            raise Refused(f"cannot be added to a finished kernel, which CONFIG_{changing[0]} would change")
