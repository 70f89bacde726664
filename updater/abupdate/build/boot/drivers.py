"""Which driver of a kernel serves a node of a device tree."""

import re
from collections import defaultdict
from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path

from abupdate import progress
from abupdate.build.boot.kernel import module_name
from abupdate.build.project.findings import Finding
from abupdate.pi.config import Line
from abupdate.pi.fdt import Node, pack


class Drivers:
    def __init__(self, folder: Path) -> None:
        """`folder` holds the kernel, and its modules as depmod has listed them."""
        self._folder = folder
        self._in_kernel = cache(partial(_matches, (folder / "vmlinuz").read_bytes()))
        # After `check`: the modules that serve the nodes, and those of them that udev would not load.
        self.used: set[str] = set()
        self.unannounced: set[str] = set()
        self.read()

    def read(self) -> None:
        rows = [
            row.replace(":", " ").split() for row in (self._folder / "modules.dep").read_text().splitlines()
        ]
        self._files = {module_name(file): self._folder / file for file, *_ in rows}
        self._needs = {module_name(file): set(map(module_name, others)) for file, *others in rows}
        self._modules: dict[tuple[str, str], set[str]] = defaultdict(set)
        aliases = (self._folder / "modules.alias").read_text()
        for kind, name, module in re.findall(
            r"^alias (?:of:N\*T\*C|(i2c|spi):)([^*\s]+) (\S+)$", aliases, re.M
        ):
            self._modules[kind, name].add(module)

    def modules(self, node: Node) -> set[str]:
        return self._by_compatible(node) | self._by_bus(node)

    def is_built_in(self, node: Node) -> bool:
        """Older kernels list no aliases for what is built in."""
        return any(map(self._in_kernel, node.strings("compatible")))

    def serve(self, node: Node) -> bool:
        if self.modules(node) or self.is_built_in(node):
            return True
        # A module such as vc4 is loaded for one node, and then serves others, for which it has no alias.
        root = node
        while root.parent:
            root = root.parent
        loaded = {module for other in root.walk() if other.enabled for module in self.modules(other)}
        # A project's own module may have no alias either.
        own = (name for name, file in self._files.items() if not file.is_relative_to(self._folder / "kernel"))
        return any(self._drives(module, node) for module in loaded) or any(
            self.adopt(name, node) for name in own
        )

    def adopt(self, module: str, node: Node) -> bool:
        """Has a module without an alias for the node loaded, if it is the node's driver."""
        if drives := module in self._files and self._drives(module, node):
            self.used.add(module)
            self.unannounced.add(module)
        return drives

    def check(self, devices: Sequence[tuple[Line, Node]]) -> list[Finding]:
        """Takes each node that config.txt switches on, with its line."""
        lacking = ((line, node.string("compatible")) for line, node in devices if not self.serve(node))
        for line, name in dict.fromkeys(lacking):
            progress.warn(f"{line.file}, line {line.number}: the kernel has no driver for {name}")
        for _, node in devices:
            self.used |= self.modules(node)
            self.unannounced |= self._unannounced(node)
        return []

    def _drives(self, module: str, node: Node) -> bool:
        program = self._files[module].read_bytes()
        return any(_matches(program, name) for name in node.strings("compatible"))

    def _by_compatible(self, node: Node) -> set[str]:
        return {module for name in node.strings("compatible") for module in self._modules["", name]}

    def _by_bus(self, node: Node) -> set[str]:
        """On I2C and SPI, a driver may know the chip's name without its maker's."""
        bus, name = bus_of(node), node.string("compatible").rpartition(",")[2]
        return self._modules[bus, name] if bus else set()

    def _unannounced(self, node: Node) -> set[str]:
        """The kernel tells udev only the compatible of a chip on I2C, and only the name of one on SPI."""
        by_compatible, by_bus = self._by_compatible(node), self._by_bus(node)
        if bus_of(node) == "spi":
            return set() if by_bus else by_compatible
        # The compatible may belong to a driver's core, which does not load its part for the bus.
        return {
            name for name in by_bus - by_compatible if not by_compatible or self._needs[name] & by_compatible
        }


def bus_of(node: Node) -> str:
    """i2c, spi, or nothing."""
    return node.parent.name[:3] if node.parent and node.parent.name.startswith(("i2c", "spi")) else ""


def _matches(program: bytes, name: str) -> bool:
    """Looks for a struct of_device_id, since a bare name may be only a mention, as in a list of quirks."""
    entry = pack(name).ljust(128, b"\0")
    return any(
        program.startswith(entry, found.start()) for found in re.finditer(re.escape(pack(name)), program)
    )
