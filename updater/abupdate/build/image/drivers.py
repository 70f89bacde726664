"""Which driver of a kernel serves a node of a device tree."""

import re
from collections import defaultdict
from pathlib import Path

from abupdate.pi.fdt import Node, pack


class Drivers:
    def __init__(self, folder: Path) -> None:
        """`folder` holds the kernel, and its modules as depmod has listed them."""
        self._kernel = (folder / "vmlinuz").read_bytes()
        self._modules = defaultdict(set)
        aliases = (folder / "modules.alias").read_text()
        for name, module in re.findall(r"^alias (?:of:N\*T\*C|i2c:|spi:)([^*\s]+) (\S+)$", aliases, re.M):
            self._modules[name].add(module)

    def modules(self, node: Node) -> set[str]:
        return {module for name in self._names(node) for module in self._modules[name]}

    def serve(self, node: Node) -> bool:
        """Older kernels list no aliases for what is built in, but they hold each name that they match."""
        return bool(self.modules(node)) or any(
            pack(name) in self._kernel for name in node.strings("compatible")
        )

    @staticmethod
    def _names(node: Node) -> list[str]:
        """On I2C and SPI, a driver may know the chip's name without its maker's."""
        names = node.strings("compatible")
        on_bus = node.parent and node.parent.name.startswith(("i2c", "spi"))
        return [*names, *(name.rpartition(",")[2] for name in names[:1] if on_bus)]
