"""Giving Linux's device trees the labels and parameters that Raspberry Pi OS's have.

Which buses are switched on stays as it is in Linux, and as the first release had it.
"""

from abupdate.build.boot import header
from abupdate.pi.fdt import Node, Tree, Value

# Holds a node for each bus that overlays name as a choice, and that this board's tree does not have.
STAND_INS = "/stand-ins"

# Each new label, and Linux's labels or paths for that node. The first that the tree has counts.
_LABELS = {
    "gpio": ("rp1_gpio",),
    **{f"i2c{number}": (f"rp1_i2c{number}",) for number in header.PI5_I2C},
    "i2c_arm": ("i2c1",),
    "i2c": ("i2c1",),
    "i2c0if": ("i2c0",),
    "i2c_csi_dsi": ("i2c0_1", "rp1_i2c4"),
    "i2c_csi_dsi0": ("i2c0_0", "rp1_i2c6", "i2c0"),
    "i2c_vc": ("i2c0_0", "i2c0"),
    "i2c0_pins": ("i2c0_gpio0",),
    "i2c1_pins": ("i2c1_gpio2",),
    "spi0": ("spi",),
    "i2s_clk_producer": ("i2s",),
    "i2s_clk_consumer": ("i2s",),
    "i2s_pins": ("pcm_gpio18",),
    "uart1_pins": ("uart1_gpio14",),
    "mmcnr": ("sdhci", "sdio2"),
    "mmc": ("sdhci",),
    "act_led": ("led_act",),
    "led_pwr": ("/leds/led-pwr",),
    "pwr_led": ("led_pwr",),
    "watchdog": ("pm",),
    "soc": ("/soc",),
    "chosen": ("/chosen",),
    "aliases": ("/aliases",),
    "clocks": ("/clocks",),
    "thermal_trips": ("/thermal-zones/cpu-thermal/trips",),
    "cooling_maps": ("/thermal-zones/cpu-thermal/cooling-maps",),
}
# The numbers in /dev, and the names by which an overlay's parameter chooses a bus.
_ALIASES = {
    "i2c": "i2c1",  # without it, the firmware chooses i2c_arm and i2c_vc by itself
    "i2c10": "i2c0_1",
    "csi-dsi-i2c": "i2c_csi_dsi",
    "csi-dsi0-i2c": "i2c_csi_dsi0",
    **{f"{bus}{number}": f"{bus}{number}" for bus in ("i2c", "spi") for number in range(7)},
    **{f"serial{number}": f"uart{number}" for number in header.PI4_UARTS},
}
# Linux's spidev refuses its own name, and wants that of a chip. This is the customary one.
SPIDEV = "rohm,dh2228fv"


def _antenna(label: str, *, on: bool) -> tuple[tuple[str, str], ...]:
    return (label, f"output-high?={int(on)}"), (label, f"output-low?={int(not on)}")


_PARAMETERS = {
    **dict.fromkeys(("i2c_arm", "i2c", "i2c1"), (("i2c1", "status"),)),
    **dict.fromkeys(("i2c_arm_baudrate", "i2c_baudrate", "i2c1_baudrate"), (("i2c1", "clock-frequency:0"),)),
    **dict.fromkeys(("i2c_vc", "i2c0"), (("i2c0if", "status"), ("i2c0mux", "status"))),
    **dict.fromkeys(("i2c_vc_baudrate", "i2c0_baudrate"), (("i2c0if", "clock-frequency:0"),)),
    # Only this gives the two nodes a driver, so they take no chip select from an overlay that knows of none.
    "spi": (("spi0", "status"), *((f"spidev{number}", f"compatible={SPIDEV}") for number in (0, 1))),
    "i2s": (("i2s", "status"),),
    # The sound card has no node of its own. VCHIQ's driver makes it.
    "audio": (("vchiq", "status"),),
    # It cannot be switched off, not even on one card: a trial that hangs would never fall back.
    "watchdog": (("watchdog", "status{on=okay,1=okay,yes=okay,true=okay}"),),
    **{f"{led}_trigger": ((led, "linux,default-trigger"),) for led in ("act_led", "pwr_led")},
    **{f"{led}_activelow": ((led, "gpios:8"),) for led in ("act_led", "pwr_led")},
    "ant1": (*_antenna("ant1", on=True), *_antenna("ant2", on=False)),
    "ant2": (*_antenna("ant1", on=False), *_antenna("ant2", on=True)),
    "noant": (*_antenna("ant1", on=False), *_antenna("ant2", on=False)),
    "cooling_fan": (("pi5_fan", "status"),),
    "fan_temp0": (("pi5_fan_trip", "temperature:0"),),
    "fan_temp0_hyst": (("pi5_fan_trip", "hysteresis:0"),),
}
_ACTIVE_LOW = 1


def adapt(data: bytes) -> bytes:
    """A tree that has parameters is Raspberry Pi's own, and is left as it is. So is one without labels."""
    tree = Tree.decode(data)
    if tree.find("/__overrides__") or not tree.find("/__symbols__"):
        return data
    if rp1 := tree.labelled("rp1_gpio"):
        _complete_pi5(tree, rp1)
    for label, others in _LABELS.items():
        found = (tree.find(name) if name[0] == "/" else tree.labelled(name) for name in (label, *others))
        if node := next(filter(None, found), None):
            _label(tree, label, node)
    if channel := tree.labelled("i2c0_0"):
        # On a Pi 4, bus 0 is behind a multiplexer. A chip on the controller itself would have no pins.
        _label(tree, "i2c0", channel)
    if (gpio := tree.labelled("gpio")) and not rp1:
        _free_header(tree, gpio)
        _wire_spi(tree, gpio)
        _wire_pi4_buses(tree, gpio)
        _wire_i2s(tree)
        _wire_bluetooth(tree, gpio)
    _add_what_hats_expect(tree)

    for alias, label in _ALIASES.items():
        if (node := tree.labelled(label)) and not tree.find(alias):
            tree.create("/aliases").set(alias, node.path)
    overrides = tree.create("/__overrides__")
    for name, targets in _PARAMETERS.items():
        parts: list[int | str] = []
        for label, declaration in targets:
            parts += [tree.phandle(node), declaration] if (node := tree.labelled(label)) else []
        if parts:
            overrides.set(name, parts)
    # One missing label fails a whole overlay, even if only a parameter that is not given names it.
    for label in ("i2c0mux", "i2c_csi_dsi"):
        if not tree.labelled(label):
            _label(tree, label, tree.create(f"{STAND_INS}/{label}"))
    return tree.encode()


def _label(tree: Tree, label: str, node: Node) -> int:
    tree["/__symbols__"].set(label, node.path)
    return tree.phandle(node)


def _set(node: Node, properties: dict[str, Value]) -> Node:
    for name, value in properties.items():
        node.set(name, value)
    return node


def _add(parent: Node, name: str, properties: dict[str, Value]) -> Node:
    return _set(parent.add(name), properties)


def _pins(tree: Tree, gpio: Node, label: str, pins: tuple[int, ...], function: int, *pulls: int) -> int:
    node = _add(gpio, label.replace("_", "-"), {"brcm,pins": pins, "brcm,function": function})
    return _label(tree, label, _set(node, {"brcm,pull": pulls} if pulls else {}))


def _connect(node: Node, *groups: int) -> None:
    _set(node, {"pinctrl-names": "default", "pinctrl-0": groups})


def _free_header(tree: Tree, gpio: Node) -> None:
    """On the Zero 2 W and the CM3, the controller itself holds GPIO 4 to 11, so no driver could have them."""
    held = {tree.by_phandle(phandle) for phandle in gpio.cells("pinctrl-0")}
    if held == {tree.labelled("gpioout"), tree.labelled("alt0")}:
        del gpio.properties["pinctrl-0"], gpio.properties["pinctrl-names"]


def _wire_spi(tree: Tree, gpio: Node) -> None:
    for bus, (function, pins, selects) in header.SPI.items():
        # The overlays for bus 1 bring their own pins.
        if bus != 1 and (spi := tree.labelled(f"spi{bus}")):
            data = _pins(tree, gpio, f"spi{bus}_pins", pins, function)
            _connect(spi, data, _pins(tree, gpio, f"spi{bus}_cs_pins", selects, header.OUTPUT))
            spi.set("cs-gpios", [cell for pin in selects for cell in (tree.phandle(gpio), pin, _ACTIVE_LOW)])
            for number in range(len(selects) if bus == 0 else 0):
                node = _add(spi, f"spidev@{number}", {"reg": number, "spi-max-frequency": 125_000_000})
                _label(tree, f"spidev{number}", node)


def _wire_pi4_buses(tree: Tree, gpio: Node) -> None:
    """An overlay may switch one on without naming its pins, or move them by changing these nodes."""
    for bus, (sda, *_) in header.PI4_I2C.items():
        if i2c := tree.labelled(f"i2c{bus}"):
            _connect(i2c, _pins(tree, gpio, f"i2c{bus}_pins", (sda, sda + 1), header.ALT5, 2))
            i2c.set("clock-frequency", 100_000)
    for number, tx in header.PI4_UARTS.items():
        if uart := tree.labelled(f"uart{number}"):
            _connect(uart, _pins(tree, gpio, f"uart{number}_pins", (tx, tx + 1), header.ALT4, 0, 2))


def _wire_i2s(tree: Tree) -> None:
    i2s, pins, dma = map(tree.labelled, ("i2s", "i2s_pins", "dma"))
    if i2s and pins and dma:
        _connect(i2s, tree.phandle(pins))
        i2s.set("#sound-dai-cells", 0)
        if "dmas" not in i2s.properties:  # as on the Pi 4, where the driver would not start
            _set(i2s, {"dmas": [tree.phandle(dma), 2, tree.phandle(dma), 3], "dma-names": ["tx", "rx"]})


def _wire_bluetooth(tree: Tree, gpio: Node) -> None:
    uart, mini = tree.labelled("uart0"), tree.labelled("uart1")
    if not uart or not mini:
        return
    held = [*map(tree.by_phandle, uart.cells("pinctrl-0"))]

    def group(*labels: str) -> Node | None:
        return next((node for node in map(tree.labelled, labels) if node and node in held), None)

    if data := group("uart0_gpio32", "uart0_gpio14"):
        _label(tree, "uart0_pins", data)
    clock = group("gpclk2_gpio43") or _add(gpio, "bt-pins", {"brcm,pins": b"", "brcm,function": b""})
    _label(tree, "bt_pins", clock)
    if not (bt := tree.labelled("bt")):
        # So that disable-bt also applies to a board without Bluetooth.
        _label(tree, "bt", _add(uart, "bluetooth", {"status": "disabled"}))
        return
    # The same chip and wires, on the mini UART. That one has a small buffer, so it gets a low speed.
    wires = [(32, header.ALT5, 0), (33, header.ALT5, 2)]  # each pin, its function and its pull
    wires += [(30, header.ALT5, 2), (31, header.ALT5, 0)] if group("uart0_ctsrts_gpio30") else []
    wires += [(43, header.ALT0, 0)] if clock in held else []
    columns = zip(("brcm,pins", "brcm,function", "brcm,pull"), zip(*wires, strict=True), strict=True)
    _label(tree, "uart1_bt_pins", _add(gpio, "uart1-bt-pins", dict(columns)))
    copy = _add(mini, "bluetooth", {key: value for key, value in bt.properties.items() if key != "phandle"})
    _label(tree, "minibt", _set(copy, {"max-speed": 230_400, "status": "disabled"}))


def _add_what_hats_expect(tree: Tree) -> None:
    # Not /sound, since an overlay that adds a node of that name would find it switched off.
    _label(tree, "sound", _add(tree.root, "hat-sound", {"status": "disabled"}))
    for name, microvolts in (("3v3", 3_300_000), ("5v0", 5_000_000)):
        if not tree.labelled(f"vdd_{name}_reg"):
            rail = _add(tree.root, f"header-{name}", {"compatible": "regulator-fixed"})
            _set(rail, {"regulator-name": name, "regulator-always-on": b""})
            _set(rail, dict.fromkeys(("regulator-min-microvolt", "regulator-max-microvolt"), microvolts))
            _label(tree, f"vdd_{name}_reg", rail)


def _complete_pi5(tree: Tree, gpio: Node) -> None:
    """What Linux's tree lacks, and Raspberry Pi's has."""
    if "gpio-line-names" not in gpio.properties:
        gpio.set("gpio-line-names", [f"GPIO{pin}" for pin in range(28)])
    for bus, choices in header.PI5_I2C.items():
        groups = []
        for sda in choices:
            label, pins = f"rp1_i2c{bus}_{sda}_{sda + 1}", [f"gpio{sda}", f"gpio{sda + 1}"]
            groups.append(_add(gpio, label.replace("_", "-"), {"function": f"i2c{bus}", "pins": pins}))
            _label(tree, label, _set(groups[-1], {"bias-pull-up": b"", "drive-strength": 12}))
        if i2c := tree.labelled(f"rp1_i2c{bus}"):
            _connect(i2c, _label(tree, f"i2c{bus}_pins", groups[0]))
            _set(i2c, {"clock-frequency": 100_000, "#address-cells": 1, "#size-cells": 0})
    if wifi := tree.labelled("wifi"):
        # The firmware writes the board's address here. The chip has none of its own.
        tree.create("/aliases").set("wifi0", wifi.path)
        wifi.set("local-mac-address", bytes(6))
    if (soc := tree.labelled("soc")) and not tree.find("/thermal-zones"):
        _cool_pi5(tree, soc, gpio)


def _cool_pi5(tree: Tree, soc: Node, gpio: Node) -> None:
    """The firmware leaves the fan to Linux, which has no driver for its PWM. So it is either on or off.

    No temperature powers the board off, since nobody may be near to start it. The firmware throttles it.
    """
    monitor = _add(soc, "avs-monitor@7d542000", {"reg": [0x7D542000, 0xF00]})
    monitor.set("compatible", ["brcm,bcm2711-avs-monitor", "syscon", "simple-mfd"])
    sensor = _add(monitor, "thermal", {"compatible": "brcm,bcm2711-thermal", "#thermal-sensor-cells": 0})
    zone = _set(tree.create("/thermal-zones/cpu-thermal"), {"thermal-sensors": tree.phandle(sensor)})
    _set(zone, {"polling-delay": 1000, "polling-delay-passive": 1000, "coefficients": [2**32 - 550, 450_000]})
    _label(tree, "cpu_thermal", zone)

    fan = _add(tree.root, "board-fan", {"compatible": "gpio-fan", "#cooling-cells": 2})
    _set(fan, {"gpios": [tree.phandle(gpio), 45, _ACTIVE_LOW], "gpio-fan,speed-map": [0, 0, 8000, 1]})
    trip = _add(zone.add("trips"), "board-fan", {"type": "active", "temperature": 60_000})
    trip.set("hysteresis", 10_000)
    link = _add(zone.add("cooling-maps"), "board-fan", {"trip": _label(tree, "pi5_fan_trip", trip)})
    link.set("cooling-device", [_label(tree, "pi5_fan", fan), 1, 1])
