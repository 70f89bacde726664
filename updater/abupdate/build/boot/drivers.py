"""Which driver of a kernel serves a node of a device tree."""

import re
from collections import defaultdict
from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path

from abupdate import progress
from abupdate.build.project.findings import Finding
from abupdate.pi.config import Line
from abupdate.pi.fdt import Node, pack


class Drivers:
    def __init__(self, folder: Path) -> None:
        """`folder` holds the kernel, and its modules as depmod has listed them."""
        self._in_kernel = cache(partial(_matches, (folder / "vmlinuz").read_bytes()))
        files = [folder / row.partition(":")[0] for row in (folder / "modules.dep").read_text().splitlines()]
        self._files = {file.name.partition(".ko")[0].replace("-", "_"): file for file in files}
        self._modules = defaultdict(set)
        aliases = (folder / "modules.alias").read_text()
        for name, module in re.findall(r"^alias (?:of:N\*T\*C|i2c:|spi:)([^*\s]+) (\S+)$", aliases, re.M):
            self._modules[name].add(module)

    def modules(self, node: Node) -> set[str]:
        return {module for name in self._names(node) for module in self._modules[name]}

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
        programs = (self._files[module].read_bytes() for module in loaded)
        return any(_matches(program, name) for program in programs for name in node.strings("compatible"))

    def check(self, devices: Sequence[tuple[Line, Node]]) -> list[Finding]:
        """Takes each node that config.txt switches on, with its line."""
        lacking = ((line, node.string("compatible")) for line, node in devices if not self.serve(node))
        for line, name in dict.fromkeys(lacking):
            progress.warn(f"{line.file}, line {line.number}: the kernel has no driver for {name}")
        return []

    @staticmethod
    def _names(node: Node) -> list[str]:
        """On I2C and SPI, a driver may know the chip's name without its maker's."""
        names = node.strings("compatible")
        on_bus = node.parent and node.parent.name.startswith(("i2c", "spi"))
        return [*names, *(name.rpartition(",")[2] for name in names[:1] if on_bus)]


def _matches(program: bytes, name: str) -> bool:
    """Looks for a struct of_device_id, since a bare name may be only a mention, as in a list of quirks."""
    entry = pack(name).ljust(128, b"\0")
    return any(
        program.startswith(entry, found.start()) for found in re.finditer(re.escape(pack(name)), program)
    )
