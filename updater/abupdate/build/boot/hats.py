"""The overlays that follow a pattern: a driver on a GPIO, a chip on a bus, or a bus on some pins.

Their names, parameters and defaults are those that Raspberry Pi documents. The others are in overlays/.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

from abupdate.build.boot import chips, header
from abupdate.build.boot.base_trees import SPIDEV
from abupdate.build.boot.dts import Overlay, cells

# Parameters that only Raspberry Pi's drivers read, and what to do instead. They set "unread,NAME".
UNREAD = {
    "capture_clear": "Linux times one edge, which assert_falling_edge chooses",
    "backup-switchover-mode": "The clock stops without power, until you run 'hwclock --param-set bsm=1' once "
    "on the device, or bsm=2 for level switching. The package util-linux-extra has hwclock",
}

_BUS = 'status = "okay"; #address-cells = <1>; #size-cells = <0>;'
_OFF = 'status = "disabled";'
_NO_PULL, _PULL_UP = 0, 2
_ACTIVE_LOW, _OPEN_DRAIN = 1, 6
# Each parameter that chooses an I2C bus, and the bus's alias.
_I2C_BUSES = {
    **{f"i2c{number}": f"i2c{number}" for number in range(7)},
    "i2c_csi_dsi": "csi-dsi-i2c",
    "i2c_csi_dsi0": "csi-dsi0-i2c",
}


@dataclass(frozen=True)
class _OnGpio:
    """Parameters name the driver's node as `device`, the one with the GPIO as `line`, its pin as `pins`."""

    node: str
    compatible: str
    pin: tuple[str, int]  # the parameter, and its default
    flags: int = 0
    function: int = header.INPUT
    pull: int = _NO_PULL
    child: str = ""  # for a driver that has a node for each of its GPIOs
    properties: str = ""
    parameters: Mapping[str, str] = field(default_factory=dict)


_POLARITY, _PULL = "line gpios:8", "pins brcm,pull:0"
_POWER_KEY = 'linux,code = <116>; label = "{}";'
# fmt: off
_ON_A_GPIO = {
    "gpio-fan": _OnGpio(
        "gpio-fan", "gpio-fan", ("gpiopin", 12), function=header.OUTPUT,
        properties="gpio-fan,speed-map = <0 0 5000 1>; #cooling-cells = <2>;"),
    "gpio-ir": _OnGpio(
        "ir-receiver", "gpio-ir-receiver", ("gpio_pin", 18), _ACTIVE_LOW, pull=_PULL_UP,
        properties='linux,rc-map-name = "rc-rc6-mce";',
        parameters={"gpio_pull": _PULL, "invert": _POLARITY, "rc-map-name": "line linux,rc-map-name"}),
    "gpio-key": _OnGpio(
        "button", "gpio-keys", ("gpio", 3), _ACTIVE_LOW, pull=_PULL_UP,
        child="key", properties=_POWER_KEY.format("KEY_POWER"),
        parameters={"gpio_pull": _PULL, "active_low": _POLARITY, "label": "line label",
                    "keycode": "line linux,code:0", "autorepeat": "device autorepeat?"}),
    "gpio-led": _OnGpio(
        "hat-led", "gpio-leds", ("gpio", 19), function=header.OUTPUT,
        child="led", properties='label = "myled1"; linux,default-trigger = "none";',
        parameters={"active_low": _POLARITY, "label": "line label", "trigger": "line linux,default-trigger"}),
    "gpio-shutdown": _OnGpio(
        "shutdown-button", "gpio-keys", ("gpio_pin", 3), _ACTIVE_LOW, pull=_PULL_UP,
        child="button", properties=_POWER_KEY.format("shutdown") + "debounce-interval = <100>;",
        parameters={"gpio_pull": _PULL, "active_low": _POLARITY, "debounce": "line debounce-interval:0"}),
    "pps-gpio": _OnGpio(
        "pps", "pps-gpio", ("gpiopin", 18),
        parameters={"pull": _PULL, "assert_falling_edge": "line assert-falling-edge?",
                    "capture_clear": "line unread,capture_clear?"}),
    # The driver pulls the line up by itself.
    "w1-gpio": _OnGpio("onewire", "w1-gpio", ("gpiopin", 4), _OPEN_DRAIN, parameters={"pullup": ""}),
}
# fmt: on


def overlays() -> dict[str, Overlay]:
    found = {name: _on_gpio(row) for name, row in _ON_A_GPIO.items()}
    _cool(found["gpio-fan"], "device", [("temp", 55_000, "hyst", 10_000)], "gpiopin")
    found["rpi-poe-plus"] = _poe_fan()
    found["i2c-gpio"] = _i2c_on_gpios()
    found["i2c-rtc"] = _one_of(Overlay(), chips.CLOCKS, chips.CLOCK_PARAMETERS, "rtc")
    found["i2c-sensor"] = _sensors()
    found |= {f"i2c{bus}": _i2c_bus(bus, pins, "i2c{0}_gpio{1}") for bus, pins in header.PI4_I2C.items()}
    found["i2c3-pi5"] = _i2c_bus(3, header.PI5_I2C[3], "rp1_i2c{0}_{1}_{2}")
    found |= {f"uart{number}": _uart(number, tx) for number, tx in header.PI4_UARTS.items()}
    found |= {f"mcp2515-can{select}": _can(select) for select in (0, 1)}
    found |= {f"{chip}-i2c": _uart_chip(chip, None) for chip in ("sc16is750", "sc16is752")}
    for chip, bus in (("sc16is750", 0), ("sc16is752", 0), ("sc16is752", 1)):
        found[f"{chip}-spi{bus}"] = _uart_chip(chip, bus)
    for bus in (0, 1):
        found |= {f"spi{bus}-{n}cs": _spidevs(bus, n) for n in range(1, len(header.SPI[bus][2]) + 1)}
    return found


def _claim(
    overlay: Overlay,
    node: str,
    pin: tuple[str, int],
    function: int = header.INPUT,
    pull: int | None = _NO_PULL,
    *,
    awake: bool = True,
) -> str:
    """Adds the pin as `pins`, and returns the properties that give it to a device.

    The pin goes into names, so that the overlay can be loaded several times.
    """
    parameter, default = pin
    body = f"brcm,pins = <{default}>; brcm,function = <{function}>;"
    body += "" if pull is None else f"brcm,pull = <{pull}>;"
    overlay.add("&gpio", f"pins: {node}-pins@{default:x} {{ {body} }};", awake=awake)
    overlay.parameter(parameter, "pins brcm,pins:0", "pins reg:0")
    return 'pinctrl-names = "default"; pinctrl-0 = <&pins>;'


def _take_from_i2c(overlay: Overlay, parameter: str, default: int) -> None:
    """Linux's trees have I2C on, and it would hold its two pins."""
    overlay.add_if(parameter, header.I2C_PINS, default, "&i2c_arm", _OFF)


def _interrupt(pin: int, trigger: int) -> str:
    return f"interrupt-parent = <&gpio>; interrupts = <{pin} {trigger}>;"


def _on_gpio(row: _OnGpio) -> Overlay:
    overlay, (parameter, pin) = Overlay(), row.pin
    claim = _claim(overlay, row.node, row.pin, row.function, row.pull)
    line = f"gpios = <&gpio {pin} {row.flags}>; {row.properties}"
    labels, line = ("device:", f"line: {row.child} {{ {line} }};") if row.child else ("device: line:", line)
    overlay.add("/", f'{labels} {row.node}@{pin:x} {{ compatible = "{row.compatible}"; {claim} {line} }};')
    overlay.parameter(parameter, "line gpios:4", "device reg:0")
    _take_from_i2c(overlay, parameter, pin)
    for name, target in row.parameters.items():
        overlay.parameter(name, *filter(None, [target]))
    return overlay


def _cool(overlay: Overlay, fan: str, steps: list[tuple[str, int, str, int]], pin: str = "") -> None:
    """Each step has the parameter and the default of its temperature, and those of its hysteresis."""
    for step, (on, temperature, off, hysteresis) in enumerate(steps):
        name = f"{fan}-{on.replace('_', '-')}@0"
        body = f'type = "active"; temperature = <{temperature}>; hysteresis = <{hysteresis}>;'
        overlay.add("&thermal_trips", f"trip{step}: {name} {{ {body} }};")
        body = f"trip = <&trip{step}>; cooling-device = <&{fan} {step + 1} {step + 1}>;"
        overlay.add("&cooling_maps", f"map{step}: {name} {{ {body} }};")
        overlay.parameter(on, f"trip{step} temperature:0")
        overlay.parameter(off, f"trip{step} hysteresis:0")
        if pin:
            overlay.parameter(pin, f"trip{step} reg:0", f"map{step} reg:0")


def _poe_fan() -> Overlay:
    overlay = Overlay()
    overlay.add("&firmware", 'poe: pwm { compatible = "raspberrypi,firmware-poe-pwm"; #pwm-cells = <2>; };')
    fan = 'compatible = "pwm-fan"; pwms = <&poe 0 80000>; cooling-levels = <0 32 64 128 255>;'
    overlay.add("/", f"fan: poe-fan {{ {fan} #cooling-cells = <2>; }};")
    steps = enumerate([(40_000, 2000), (45_000, 2000), (50_000, 2000), (55_000, 5000)])
    _cool(overlay, "fan", [(f"poe_fan_temp{n}", on, f"poe_fan_temp{n}_hyst", off) for n, (on, off) in steps])
    return overlay


def _i2c_on_gpios() -> Overlay:
    overlay, pins, numbers = Overlay(), {"sda": 23, "scl": 24}, range(1, 21)
    group = f"brcm,pins = {cells(*pins.values())}; brcm,function = <{header.INPUT}>;"
    overlay.add("&gpio", f"pins: i2c-gpio-pins@0 {{ {group} }};")
    body = 'compatible = "i2c-gpio"; i2c-gpio,delay-us = <2>; pinctrl-names = "default"; pinctrl-0 = <&pins>;'
    for index, (name, pin) in enumerate(pins.items()):
        body += f"{name}-gpios = <&gpio {pin} {_OPEN_DRAIN}>;"
        overlay.parameter(f"i2c_gpio_{name}", f"bus {name}-gpios:4", f"pins brcm,pins:{4 * index}")
        _take_from_i2c(overlay, f"i2c_gpio_{name}", pin)
    overlay.add("/", f"bus: i2c-gpio@0 {{ {body} {_BUS} }};")
    overlay.parameter("i2c_gpio_delay_us", "bus i2c-gpio,delay-us:0")
    overlay.parameter("bus", f"bus reg:0{{0,{','.join(map(str, numbers))}}}", "pins reg:0")
    # Linux takes the number from an alias, and no parameter can change a property's name.
    for number in numbers:
        overlay.add_if("bus", (number,), 0, "/aliases", f'i2c{number} = "/i2c-gpio@{number:x}";')
    return overlay


def _on_i2c(overlay: Overlay, body: str, *, awake: bool = True) -> int:
    """Adds the bus as `bus`, with the parameters that choose it."""
    for name, alias in _I2C_BUSES.items():
        overlay.parameter(name, f"bus_fragment target-path={alias}")
    overlay.parameter("i2c-path", "bus_fragment target-path")
    return overlay.add("i2c1", _BUS + body, awake=awake, label="bus")


def _one_of(
    overlay: Overlay, table: Mapping[str, chips.Chip], common: Mapping[str, tuple[str, ...]], node: str = ""
) -> Overlay:
    """A chip's name wakes its fragment, and those that it needs."""
    bus, claim, pin = _on_i2c(overlay, "", awake=False), "", 4
    if any(chip.interrupt for chip in table.values()):
        claim = _claim(overlay, "sensor", ("int_pin", pin), awake=False)  # the next fragment
    for name, chip in table.items():
        body = f'compatible = "{chip.compatible}"; reg = <{chip.address}>; {chip.properties}'
        needs = [bus]
        if chip.interrupt:
            body += claim + _interrupt(pin, chip.interrupt)
            needs.append(bus + 1)
            overlay.parameter("int_pin", f"{name} interrupts:0")
        needs.append(
            overlay.add("&bus", f"{name}: {node or name}@{chip.address:x} {{ {body} }};", awake=False)
        )
        overlay.parameter(name, "0 " + "".join(f"+{number}" for number in needs))
        own = {key: (declaration,) for key, declaration in chip.parameters.items()}
        for key, declarations in {"addr": ("reg:0",), **common, **own}.items():
            overlay.parameter(key, *(f"{name} {declaration}" for declaration in declarations))
    return overlay


def _sensors() -> Overlay:
    overlay = Overlay()
    # This comes first, since it has to be in the chip's node before that is put on the bus.
    number = overlay.add("&bno055", f"reset-gpios = <&gpio 0 {_ACTIVE_LOW}>;", awake=False, label="reset")
    overlay.parameter("reset_pin", "reset reset-gpios:4", f"0 +{number}")
    return _one_of(overlay, chips.SENSORS, {})


def _i2c_bus(bus: int, choices: tuple[int, ...], group: str) -> Overlay:
    """`group` is the label of a pair of pins, with places for the bus, SDA and SCL."""
    overlay, fragments = Overlay(), dict[int, list[int]]()
    overlay.add(f"&i2c{bus}", _BUS, label="bus")
    overlay.parameter("baudrate", "bus clock-frequency:0")
    for sda in choices:
        pins = f"pinctrl-0 = <&{group.format(bus, sda, sda + 1)}>;"
        fragments[sda] = [overlay.add(f"&i2c{bus}", pins, awake=sda == choices[0])]
        if sda in header.I2C_PINS:
            fragments[sda].append(overlay.add("&i2c_arm", _OFF, awake=False))
    for sda in choices:
        switches = (f"{'=' if other == sda else '!'}{n}" for other in choices for n in fragments[other])
        overlay.parameter(f"pins_{sda}_{sda + 1}", "0 " + "".join(switches))
    return overlay


def _uart(number: int, tx: int) -> Overlay:
    overlay, uart = Overlay(), f"&uart{number}"
    overlay.add(uart, f'status = "okay"; pinctrl-0 = <{uart}_gpio{tx}>;')
    body = f"pinctrl-0 = <{uart}_gpio{tx} {uart}_ctsrts_gpio{tx + 2}>; uart-has-rtscts;"
    overlay.parameter("ctsrts", f"0 ={overlay.add(uart, body, awake=False)}")
    if holder := {2: "&i2c_arm", 14: "&uart1"}.get(tx + 2):  # it would hold CTS and RTS
        overlay.parameter("ctsrts", f"0 ={overlay.add(holder, _OFF, awake=False)}")
    return overlay


def _wire_spi(overlay: Overlay, bus: int, count: int) -> None:
    """Switches a bus on, as `bus`, with `count` chip selects, as `selects`."""
    function, pins, selects = header.SPI[bus]
    body = f"data: hat-spi{bus}-pins {{ brcm,pins = {cells(*pins)}; brcm,function = <{function}>; }};"
    chosen = f"brcm,pins = {cells(*selects[:count])}; brcm,function = <{header.OUTPUT}>;"
    overlay.add("&gpio", f"{body} selects: hat-spi{bus}-cs-pins {{ {chosen} }};")
    lines = " ".join(f"&gpio {pin} {_ACTIVE_LOW}" for pin in selects[:count])
    body = f'pinctrl-names = "default"; pinctrl-0 = <&data &selects>; cs-gpios = <{lines}>;'
    overlay.add(f"&spi{bus}", _BUS + body, label="bus")


def _spidevs(bus: int, count: int) -> Overlay:
    _wire_spi(overlay := Overlay(), bus, count)
    for select in range(count):
        body = f'compatible = "{SPIDEV}"; reg = <{select}>; spi-max-frequency = <125000000>;'
        if bus == 0:  # a label on a node that is there would replace the phandle that dtparam=spi needs
            overlay.add(f"&spidev{select}", body, label=f"device{select}")
        else:
            overlay.add(f"&spi{bus}", f"device{select}: spidev@{select} {{ {body} }};")
        overlay.parameter(
            f"cs{select}_pin", f"selects brcm,pins:{4 * select}", f"bus cs-gpios:{12 * select + 4}"
        )
        overlay.parameter(f"cs{select}_spidev", f"device{select} status")
    if bus == 0:
        if count == 1:
            overlay.add("&spidev1", _OFF)
        without_miso = f"brcm,pins = {cells(*header.SPI[0][1][1:])};"
        overlay.parameter("no_miso", f"0 ={overlay.add('&data', without_miso, awake=False)}")
    return overlay


def _on_spi(overlay: Overlay, bus: int, select: int, node: str, body: str) -> None:
    """Adds the chip as `chip`, in the place of that chip select's spidev."""
    chip = f"chip: {node}@{select} {{ reg = <{select}>; {body} }};"
    overlay.add(f"&spi{bus}", f"{_BUS} spidev@{select} {{ {_OFF} }}; {chip}")


def _crystal(overlay: Overlay, node: str, parameter: str, hertz: int) -> str:
    """Adds it as `crystal`, and returns the property that gives it to a chip."""
    body = f'compatible = "fixed-clock"; #clock-cells = <0>; clock-frequency = <{hertz}>;'
    overlay.add("/", f"crystal: {node} {{ {body} }};")
    overlay.parameter(parameter, "crystal clock-frequency:0")
    return "clocks = <&crystal>;"


def _can(select: int) -> Overlay:
    overlay, pin = Overlay(), 25
    body = 'compatible = "microchip,mcp2515"; spi-max-frequency = <10000000>;' + _interrupt(pin, chips.LOW)
    body += _crystal(overlay, f"can{select}-crystal", "oscillator", 16_000_000)
    _on_spi(overlay, 0, select, "can", body + _claim(overlay, f"can{select}", ("interrupt", pin), pull=None))
    overlay.parameter("interrupt", "chip interrupts:0")
    overlay.parameter("spimaxfrequency", "chip spi-max-frequency:0")
    return overlay


def _uart_chip(chip: str, spi: int | None) -> Overlay:
    """On that SPI bus, or else on I2C."""
    overlay, pin = Overlay(), 24
    body = f'compatible = "nxp,{chip}"; gpio-controller; #gpio-cells = <2>;' + _interrupt(pin, chips.FALLING)
    body += _crystal(overlay, f"uart-crystal@{pin:x}", "xtal", 14_745_600)
    body += _claim(overlay, "uart" if spi is None else f"spi{spi}-uart", ("int_pin", pin))
    # Linux wants each clock to have a name of its own, and each chip has a pin of its own.
    overlay.parameter("int_pin", "chip interrupts:0", "crystal reg:0", "crystal clock-output-names")
    if spi is None:
        _on_i2c(overlay, f"chip: serial@48 {{ reg = <0x48>; {body} }};")
        overlay.parameter("addr", "chip reg:0")
    else:
        if spi:
            _wire_spi(overlay, spi, 1)
        _on_spi(overlay, spi, 0, "serial", body + "spi-max-frequency = <4000000>;")
    return overlay
