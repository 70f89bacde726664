"""Giving Linux's device trees the labels and parameters that Raspberry Pi OS's have.

Which devices are switched on stays as it is in Linux, and as the first release had it.
"""

from abupdate.pi.fdt import Node, Tree, Value

# Each new label, and Linux's labels for that node.
_LABELS = {
    "gpio": ("rp1_gpio",),
    "i2c1": ("rp1_i2c1",),
    "i2c_arm": ("i2c1",),
    "i2c": ("i2c1",),
    "i2c_vc": ("i2c0",),
    "i2c1_pins": ("i2c1_gpio2",),
    "spi0": ("spi",),
    "i2s_clk_producer": ("i2s",),
    "i2s_clk_consumer": ("i2s",),
    "mmcnr": ("sdhci", "sdio2"),
    "act_led": ("led_act",),
    "pwr_led": ("led_pwr",),
}
# The numbers in /dev. On a Pi 4, bus 0 is behind a multiplexer.
_ALIASES = {
    "i2c0": ("i2c0_0", "i2c0"),
    "i2c10": ("i2c0_1",),
    "spi0": ("spi0",),
    **{f"i2c{number}": (f"i2c{number}",) for number in range(1, 7)},
    **{f"serial{number}": (f"uart{number}",) for number in range(2, 6)},
}
# Linux's spidev refuses its own name, and wants that of a chip. This is the customary one.
_SPIDEV = "compatible=rohm,dh2228fv"
_PARAMETERS = {
    **dict.fromkeys(("i2c_arm", "i2c", "i2c1"), (("i2c1", "status"),)),
    **dict.fromkeys(("i2c_arm_baudrate", "i2c_baudrate", "i2c1_baudrate"), (("i2c1", "clock-frequency:0"),)),
    **dict.fromkeys(("i2c_vc", "i2c0"), (("i2c0", "status"),)),
    **dict.fromkeys(("i2c_vc_baudrate", "i2c0_baudrate"), (("i2c0", "clock-frequency:0"),)),
    # Only this gives the two nodes a driver, so they take no chip select from an overlay that knows of none.
    "spi": (("spi0", "status"), ("spidev0", _SPIDEV), ("spidev1", _SPIDEV)),
    # The sound card has no node of its own. VCHIQ's driver makes it.
    "audio": (("vchiq", "status"),),
    "act_led_trigger": (("act_led", "linux,default-trigger"),),
    "pwr_led_trigger": (("pwr_led", "linux,default-trigger"),),
}
_OUTPUT, _ALT0 = 1, 4
_ACTIVE_LOW = 1


def adapt(data: bytes) -> bytes:
    """A tree that has parameters is Raspberry Pi's own, and is left as it is. So is one without labels."""
    tree = Tree.decode(data)
    if tree.find("/__overrides__") or not tree.find("/__symbols__"):
        return data
    for label, others in _LABELS.items():
        if node := _first(tree, (label, *others)):
            _label(tree, label, node)
    if gpio := tree.labelled("gpio"):
        _free_header(tree, gpio)
        if spi := tree.labelled("spi0"):
            _wire_spi(tree, spi, gpio)
        if i2c := tree.labelled("rp1_i2c1"):
            _wire_i2c(tree, i2c, gpio)
    if (uart := tree.labelled("uart0")) and not tree.labelled("bt"):
        # So that disable-bt also applies to a board without Bluetooth.
        _label(tree, "bt", _add(uart, "bluetooth", {"status": "disabled"}))

    for alias, labels in _ALIASES.items():
        if (node := _first(tree, labels)) and not tree.find(alias):
            tree.create("/aliases").set(alias, node.path)
    overrides = tree.create("/__overrides__")
    for name, targets in _PARAMETERS.items():
        parts: list[int | str] = []
        for label, declaration in targets:
            parts += [tree.phandle(node), declaration] if (node := tree.labelled(label)) else []
        if parts:
            overrides.set(name, parts)
    return tree.encode()


def _first(tree: Tree, labels: tuple[str, ...]) -> Node | None:
    return next(filter(None, map(tree.labelled, labels)), None)


def _label(tree: Tree, label: str, node: Node) -> int:
    tree["/__symbols__"].set(label, node.path)
    return tree.phandle(node)


def _set(node: Node, properties: dict[str, Value]) -> Node:
    for name, value in properties.items():
        node.set(name, value)
    return node


def _add(parent: Node, name: str, properties: dict[str, Value]) -> Node:
    return _set(parent.add(name), properties)


def _pins(tree: Tree, gpio: Node, label: str, pins: list[int], function: int) -> int:
    node = _add(gpio, label.replace("_", "-"), {"brcm,pins": pins, "brcm,function": function})
    return _label(tree, label, node)


def _free_header(tree: Tree, gpio: Node) -> None:
    """On the Zero 2 W and the CM3, the controller itself holds GPIO 4 to 11, so no driver could have them."""
    held = {tree.by_phandle(phandle) for phandle in gpio.cells("pinctrl-0")}
    if held == {tree.labelled("gpioout"), tree.labelled("alt0")}:
        del gpio.properties["pinctrl-0"], gpio.properties["pinctrl-names"]


def _wire_spi(tree: Tree, spi: Node, gpio: Node) -> None:
    selects = [8, 7]
    pins = [_pins(tree, gpio, "spi0_pins", [9, 10, 11], _ALT0)]
    pins.append(_pins(tree, gpio, "spi0_cs_pins", selects, _OUTPUT))
    cells = [cell for pin in selects for cell in (tree.phandle(gpio), pin, _ACTIVE_LOW)]
    _set(spi, {"pinctrl-names": "default", "pinctrl-0": pins, "cs-gpios": cells})
    for number in range(len(selects)):
        node = _add(spi, f"spidev@{number}", {"reg": number, "spi-max-frequency": 125_000_000})
        _label(tree, f"spidev{number}", node)


def _wire_i2c(tree: Tree, i2c: Node, gpio: Node) -> None:
    """The Pi 5's tree has the controller, but not its pins."""
    pins = _pins(tree, gpio, "i2c1_pins", [2, 3], _ALT0)
    _set(i2c, {"pinctrl-names": "default", "pinctrl-0": pins, "clock-frequency": 100_000})
    _set(i2c, {"#address-cells": 1, "#size-cells": 0})
