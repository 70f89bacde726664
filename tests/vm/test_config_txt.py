"""Lines of config.txt, on the device trees and drivers of Debian's kernels. Nothing boots."""

import shutil

import pytest

from abupdate.build.boot import boot_set, chips, kernel
from abupdate.build.boot.drivers import Drivers
from abupdate.pi.boards import BOARDS
from abupdate.pi.config import Line
from abupdate.pi.directives import Merger
from abupdate.pi.fdt import Tree, pack
from vm.boards import PI4, PI5, UP_TO_PI4, before_assembly, each_kernel, handover

pytestmark = [pytest.mark.strategy("snapshot"), pytest.mark.minutes(0.1)]
ALL = [name for name, board in BOARDS.items() if board.upstream_tree]
ON, OFF = {"status": "okay"}, {"status": "disabled"}
WITH_BLUETOOTH = [name for name in UP_TO_PI4 if name != "cm3"]
SPIDEV = {"compatible": "rohm,dh2228fv"}


@pytest.fixture
def assemble(built, profiles, tmp_path):
    """Gives the release, and the messages of what would fail a new project's build."""
    tree = tmp_path / "tree"

    def run(text, files=None):
        before_assembly(built / "tree", tree, {"config.txt": text, **(files or {})})
        found = boot_set.assemble(tree, tree / "loaders", tree / "loose", pi5="pi5" in profiles)
        return tree, [f"{finding.message}. {finding.hint}" for finding in found]

    yield run
    shutil.rmtree(tree)


def node_at(tree, place):
    """By a path that may start with a label."""
    label, slash, rest = place.partition("/")
    return tree[(tree.labelled(label).path if label else "") + slash + rest]


def pins_of(tree, node):
    groups = map(tree.by_phandle, node.cells("pinctrl-0"))
    return [pin for group in groups for part in group.walk() for pin in numbers_in(part)]


def numbers_in(group):
    return group.cells("brcm,pins") or [int(name.removeprefix("gpio")) for name in group.strings("pins")]


# A line, the boards that have its hardware, and what their trees then hold. "pins" are a node's GPIOs.
LINES = {
    "dtparam=i2c_arm=on,i2c_arm_baudrate=400000": (
        ALL,
        {"i2c_arm": {**ON, "clock-frequency": 400_000, "pins": [2, 3]}},
    ),
    "dtparam=i2c_arm=off": (ALL, {"i2c_arm": OFF}),
    "dtparam=spi=on": (
        UP_TO_PI4,
        {"spi0": {**ON, "pins": [9, 10, 11, 8, 7]}, "spi0/spidev@0": SPIDEV, "spi0/spidev@1": SPIDEV},
    ),
    "dtparam=audio=on": (UP_TO_PI4, {"vchiq": ON}),
    "dtparam=audio=off": (UP_TO_PI4, {"vchiq": OFF}),
    "dtoverlay=disable-wifi": (ALL, {"mmcnr": OFF}),
    "dtoverlay=i2c-rtc,ds3231,wakeup-source": (
        ALL,
        {"i2c_arm": ON, "i2c_arm/rtc@68": {"compatible": "maxim,ds3231", "wakeup-source": b""}},
    ),
    "dtoverlay=i2c-rtc,pcf85063a,addr=0x52": (ALL, {"i2c_arm/rtc@52": {"reg": 0x52}}),
    "dtoverlay=w1-gpio": (ALL, {"/onewire@4": {"compatible": "w1-gpio", "pins": [4]}}),
    "dtoverlay=w1-gpio,gpiopin=17,pullup=on\ndtoverlay=w1-gpio,gpiopin=27": (
        ALL,
        {"/onewire@11": {"pins": [17], "gpios": (17, 6)}, "/onewire@1b": {"pins": [27], "gpios": (27, 6)}},
    ),
    "dtparam=spi=on\ndtoverlay=mcp2515-can0,oscillator=8000000,interrupt=24,spimaxfrequency=500000": (
        UP_TO_PI4,
        {
            "spi0/can@0": {"interrupts": [24, 8], "pins": [24], "spi-max-frequency": 500_000},
            "/can0-crystal": {"clock-frequency": 8_000_000},
            "spidev0": OFF,
            "spidev1": SPIDEV,
        },
    ),
    "dtoverlay=pwm": (UP_TO_PI4, {"pwm": {**ON, "pins": [18]}}),
    "dtoverlay=pwm,pin=12,func=4": (
        UP_TO_PI4,
        {"pwm": {**ON, "pins": [12]}, "gpio/header-pwm-pins": {"brcm,function": 4}},
    ),
    "dtoverlay=pwm-2chan,pin2=13,func2=4": (
        UP_TO_PI4,
        {"pwm": {**ON, "pins": [18, 13]}, "gpio/header-pwm-pins": {"brcm,function": [2, 4]}},
    ),
    "dtoverlay=gpio-shutdown": (
        ALL,
        {"/shutdown-button@3/button": {"linux,code": 116, "gpios": (3, 1)}, "i2c_arm": OFF},
    ),
    "dtparam=i2c_arm=on\ndtoverlay=gpio-shutdown,gpio_pin=17,active_low=0,gpio_pull=down,debounce=50": (
        ALL,
        {
            "/shutdown-button@11/button": {"gpios": (17, 0), "debounce-interval": 50},
            "gpio/shutdown-button-pins@11": {"brcm,pins": 17, "brcm,pull": 1},
            "i2c_arm": ON,
        },
    ),
    **{
        f"dtoverlay=uart{number}{ending}": (
            PI4,
            {f"uart{number}": {**ON, "pins": list(range(first, first + count))}},
        )
        for number, first in {2: 0, 3: 4, 4: 8, 5: 12}.items()
        for ending, count in (("", 2), (",ctsrts", 4))
    },
    "dtoverlay=dwc2": (UP_TO_PI4, {"usb": {**ON, "dr_mode": "otg"}}),
    "dtoverlay=dwc2,dr_mode=host": (UP_TO_PI4, {"usb": {**ON, "dr_mode": "host"}}),
    "dtoverlay=tpm-slb9670": (UP_TO_PI4, {"spi0": ON, "spi0/tpm@1": {"reg": 1}, "spidev1": OFF}),
    "dtoverlay=vc4-kms-v3d": (ALL, {"vc4": ON}),
    # Lines that go together share a case, since each case assembles a whole set.
    "dtparam=watchdog=on\ndtoverlay=gpio-fan\ndtoverlay=pps-gpio\ndtoverlay=gpio-key\ndtoverlay=gpio-led\n"
    "dtoverlay=i2c-gpio": (
        ALL,
        {
            "watchdog": ON,
            "/gpio-fan@c": {"compatible": "gpio-fan", "gpios": (12, 0)},
            "thermal_trips/device-temp": {"temperature": 55_000, "hysteresis": 10_000},
            "/pps@12": {"compatible": "pps-gpio", "gpios": (18, 0), "pins": [18]},
            "/button@3/key": {"gpios": (3, 1), "linux,code": 116},
            "i2c_arm": OFF,
            "/hat-led@13/led": {"gpios": (19, 0), "label": "myled1"},
            "/i2c-gpio@0": {"sda-gpios": (23, 6), "scl-gpios": (24, 6)},
        },
    ),
    "dtoverlay=gpio-fan,gpiopin=17,temp=60000,hyst=5000\n"
    "dtoverlay=pps-gpio,gpiopin=4,assert_falling_edge,pull=up\n"
    "dtoverlay=gpio-ir,gpio_pin=22,gpio_pull=off,invert=0,rc-map-name=rc-hauppauge\n"
    "dtoverlay=gpio-key,gpio=5,keycode=28,label=enter,active_low=0,autorepeat\n"
    "dtoverlay=gpio-key,gpio=6\n"
    "dtoverlay=gpio-led,gpio=26,label=busy,trigger=heartbeat,active_low=1\n"
    "dtoverlay=i2c-gpio,bus=11,i2c_gpio_sda=20,i2c_gpio_scl=21,i2c_gpio_delay_us=5\n"
    "dtoverlay=i2c-sensor,addr=0x77,bme280,i2c-path=i2c11\n"
    "dtoverlay=i2c-sensor,mpu6050,bh1750,int_pin=27": (
        ALL,
        {
            "/gpio-fan@11": {"gpios": (17, 0)},
            "thermal_trips/device-temp@11": {"temperature": 60_000, "hysteresis": 5000},
            "/pps@4": {"gpios": (4, 0), "assert-falling-edge": b""},
            "gpio/pps-pins@4": {"brcm,pull": 2},
            "/ir-receiver@16": {"gpios": (22, 0), "linux,rc-map-name": "rc-hauppauge"},
            "/button@5": {"autorepeat": b"", "pins": [5]},
            "/button@5/key": {"gpios": (5, 0), "linux,code": 28, "label": "enter"},
            "/button@6/key": {"gpios": (6, 1)},
            "/hat-led@1a/led": {"gpios": (26, 1), "label": "busy", "linux,default-trigger": "heartbeat"},
            "/aliases": {"i2c11": "/i2c-gpio@b"},
            "/i2c-gpio@b": {"sda-gpios": (20, 6), "pins": [20, 21], "i2c-gpio,delay-us": 5},
            "/i2c-gpio@b/bme280@77": {"reg": 0x77},
            "i2c_arm": ON,
            "i2c_arm/mpu6050@68": {"interrupts": [27, 2], "pins": [27]},
            "i2c_arm/bh1750@23": {"compatible": "rohm,bh1750"},
        },
    ),
    "dtoverlay=i2c3,baudrate=400000\ndtoverlay=i2c-rtc,ds3231,i2c3\ndtoverlay=i2c-rtc,ds1307,i2c_csi_dsi": (
        PI4 + PI5,
        {"i2c3": {**ON, "clock-frequency": 400_000}, "i2c3/rtc@68": {}, "i2c_csi_dsi/rtc@68": {}},
    ),
    "dtoverlay=i2c4\ndtoverlay=i2c5\ndtoverlay=i2c6\ndtoverlay=i2c-rtc,ds3231,i2c0": (
        PI4,
        {
            **{f"i2c{bus}": {**ON, "pins": [sda, sda + 1]} for bus, sda in {4: 8, 5: 12, 6: 22}.items()},
            "i2c0mux/i2c@0/rtc@68": {},
        },
    ),
    "[pi4]\ndtoverlay=i2c3,pins_2_3\ndtoverlay=i2c4,pins_6_7\ndtoverlay=i2c5,pins_10_11\n"
    "[all]\ndtoverlay=i2c6,pins_0_1": (
        PI4,
        {f"i2c{bus}": {**ON, "pins": [sda, sda + 1]} for bus, sda in {3: 2, 4: 6, 5: 10, 6: 0}.items()},
    ),
    "dtoverlay=spi0-1cs,cs0_pin=5,no_miso\ndtparam=spi=on\ndtoverlay=spi1-3cs,cs2_pin=26,cs1_spidev=off": (
        UP_TO_PI4,
        {
            "spi0": {**ON, "pins": [10, 11, 5], "cs-gpios": (5, 1)},
            "spidev0": SPIDEV,
            "spidev1": OFF,
            "spi1": {**ON, "pins": [19, 20, 21, 18, 17, 26]},
            "spi1/spidev@1": OFF,
            "spi1/spidev@2": SPIDEV,
            "/aliases": {"spi1": "/soc/spi@7e215080"},
        },
    ),
    "dtoverlay=spi1-1cs\ndtoverlay=mcp2515-can0\ndtoverlay=mcp2515-can1,interrupt=24": (
        UP_TO_PI4,
        {
            "spi1": {"pins": [19, 20, 21, 18], "cs-gpios": (18, 1)},
            "spi0/can@0": {"interrupts": [25, 8]},
            "spi0/can@1": {"interrupts": [24, 8], "reg": 1},
        },
    ),
    "dtparam=i2s=on\ndtoverlay=hifiberry-dac\ndtoverlay=rpi-poe-plus,poe_fan_temp3=70000": (
        UP_TO_PI4,
        {
            "i2s": {**ON, "pins": [18, 19, 20, 21], "dma-names": ["tx", "rx"], "#sound-dai-cells": 0},
            "sound": {**ON, "compatible": "simple-audio-card"},
            "/poe-fan": {"compatible": "pwm-fan"},
            "thermal_trips/fan-poe-fan-temp3": {"temperature": 70_000, "hysteresis": 5000},
        },
    ),
    "dtoverlay=miniuart-bt": (
        WITH_BLUETOOTH,
        {"bt": OFF, "minibt": {**ON, "compatible": "brcm,bcm43438-bt"}, "uart0": {"pins": [14, 15]}},
    ),
    "dtparam=ant2": (
        ["cm4"],
        {"ant1": {"output-low": b"", "output-high": None}, "ant2": {"output-high": b"", "output-low": None}},
    ),
    "dtparam=ant2,ant1": (["cm4"], {"ant1": {"output-high": b""}, "ant2": {"output-high": None}}),
}


@each_kernel
@pytest.mark.parametrize("text", LINES)
def test_a_line_works_on_each_board_that_has_the_hardware(assemble, names, text, capsys):
    boards, expected = LINES[text]
    release, found = assemble(text)
    said = capsys.readouterr().err
    assert found == []
    assert "no driver" not in said
    for name in names:
        given = handover(release, name)
        if name not in boards:
            assert given.problems
            assert BOARDS[name].title in said
            continue
        assert given.problems == []
        assert BOARDS[name].title not in said
        for place, properties in expected.items():
            node = node_at(given.tree, place)
            for key, value in properties.items():
                if key == "pins":
                    assert pins_of(given.tree, node) == value, (name, place)
                elif key.endswith("gpios"):
                    assert node.cells(key) == [*given.tree.labelled("gpio").cells("phandle"), *value]
                else:
                    assert node.properties.get(key) == (None if value is None else pack(value)), (
                        name,
                        place,
                        key,
                    )


@each_kernel
@pytest.mark.parametrize("overlay", ["disable-bt", "miniuart-bt"])
def test_the_good_uart_goes_to_the_header(assemble, names, overlay):
    release, found = assemble(f"dtoverlay={overlay}")
    assert found == []
    for name in names if overlay == "disable-bt" else WITH_BLUETOOTH:
        tree = handover(release, name).tree
        radios = [node.parent for node in tree.root.walk() if node.name == "bluetooth" and node.enabled]
        assert radios == ([] if overlay == "disable-bt" else [tree.labelled("uart1")])
        assert all({32, 33} <= set(pins_of(tree, uart)) <= {30, 31, 32, 33, 43} for uart in radios)
        if name not in PI5:
            console = tree[tree["/chosen"].string("stdout-path").partition(":")[0]]
            assert (console, pins_of(tree, console)) == (tree.labelled("uart0"), [14, 15])
            assert tree.labelled("uart1").enabled == bool(radios)
            # What U-Boot and the firmware need, to set that UART up.
            assert console.cells("clock") == [48_000_000]
            assert (tree["uart0"], tree["uart1"]) == (console, tree.labelled("uart1"))


@pytest.mark.parametrize("profiles", [["pi5"]])
def test_the_pi_5_has_its_address_its_fan_and_named_lines(assemble):
    release, found = assemble("[pi5]\ndtparam=fan_temp0=65000\ndtoverlay=i2c3,pins_14_15")
    assert found == []
    for name in PI5:
        tree = handover(release, name).tree
        gpio, zone = tree.labelled("gpio"), tree["/thermal-zones/cpu-thermal"]
        assert tree["wifi0"].string("compatible") == "brcm,bcm4329-fmac"
        assert tree["wifi0"].properties["local-mac-address"] == bytes(6)
        assert gpio.strings("gpio-line-names")[::27] == ["GPIO0", "GPIO27"]
        sensor = tree.by_phandle(*zone.cells("thermal-sensors"))
        assert sensor.parent.cells("reg")[0] == 0x7D542000
        [link] = zone.child("cooling-maps").children
        assert tree.by_phandle(*link.cells("trip")).cells("temperature") == [65_000]
        fan = tree.by_phandle(link.cells("cooling-device")[0])
        assert fan.cells("gpios") == [*gpio.cells("phandle"), 45, 1]
        assert all(node.enabled and Drivers(kernel.folder(release)).modules(node) for node in (sensor, fan))
        assert pins_of(tree, tree["i2c3"]) == [14, 15]


def test_an_led_can_be_inverted(assemble):
    release, found = assemble("dtparam=act_led_activelow=on,pwr_led_activelow=off")
    assert found == []
    for name in ("pi3b+", "pi4b", "cm4"):
        tree = handover(release, name).tree
        assert [tree.labelled(led).cells("gpios")[2] for led in ("act_led", "pwr_led")] == [1, 0]


def test_a_parameter_that_only_raspberry_pis_driver_reads_is_a_warning(assemble, capsys):
    assert assemble("dtoverlay=pps-gpio,capture_clear")[1] == []
    assert "line 1: Linux's driver ignores capture_clear" in capsys.readouterr().err


def test_chips_that_debian_has_no_driver_for_are_described(assemble):
    """Whether the build finds them a driver is tested with the modules."""
    lines = [
        "i2c-rtc,rv3028",
        "i2c-sensor,bme680,htu21,aht10",
        "i2c-sensor,ina238,addr=0x41,shunt_resistor=2000",
    ]
    lines += ["i2c-sensor,bno055,reset_pin=6", "sc16is752-i2c,addr=0x4d,int_pin=22,xtal=1843200"]
    lines += ["sc16is750-i2c", "sc16is752-spi0,int_pin=25", "sc16is752-spi1,int_pin=23"]
    lines += [f"i2c-sensor,i2c0,{','.join(chips.SENSORS)}"]
    slot, problems = assemble("")[0] / boot_set.PATH / "firmware/slot-@", []
    tree = Tree.decode((slot / "bcm2711-rpi-4-b.dtb").read_bytes())
    merger = Merger(tree, BOARDS["pi4b"], lambda name: (slot / "overlays" / name).read_bytes(), problems)
    for line in lines:
        merger.follow(Line("config.txt", 1, f"dtoverlay={line}"))
    merger.close()
    tree = merger.tree
    assert problems == []
    assert {chip.cells("reg")[0]: chip.string("compatible") for chip in tree["i2c1"].children} == {
        0x52: "microcrystal,rv3028",
        0x76: "bosch,bme680",
        0x40: "meas,htu21",
        0x38: "aosong,aht10",
        0x41: "ti,ina238",
        0x29: "bosch,bno055",
        0x4D: "nxp,sc16is752",
        0x48: "nxp,sc16is750",
    }
    assert tree["i2c1/ina238"].cells("shunt-resistor") == [2000]
    assert tree["i2c1/bno055"].cells("reset-gpios")[1:] == [6, 1]
    assert len(tree["i2c0"].children) == len(chips.SENSORS)
    uarts = [tree[path] for path in ("i2c1/serial@4d", "i2c1/serial@48", "spi0/serial@0", "spi1/serial@0")]
    assert [(uart.enabled, *uart.cells("interrupts"), *pins_of(tree, uart)) for uart in uarts] == [
        (True, pin, 2, pin) for pin in (22, 24, 25, 23)
    ]
    crystals = [tree.by_phandle(*uart.cells("clocks")) for uart in uarts]
    assert [crystal.cells("clock-frequency")[0] for crystal in crystals] == [1_843_200, *[14_745_600] * 3]
    assert len({crystal.string("clock-output-names") for crystal in crystals}) == len(uarts)


VENDORS = """/dts-v1/; /plugin/;
&sound { status = "okay"; compatible = "simple-audio-card"; supplies = <&vdd_3v3_reg &vdd_5v0_reg>; };
/ { fragment@9 { target = <&soc>; __dormant__ { labels = <%s>; }; }; };
"""


@each_kernel
def test_the_labels_that_vendors_use_are_there(assemble, names):
    labels = "i2c0if i2c0mux i2c_csi_dsi i2c_csi_dsi0 i2c0_pins thermal_trips cooling_maps watchdog chosen"
    older = "i2s_pins uart0_pins uart1_pins bt_pins minibt"
    files = {
        f"overlays/{name}.dtso": VENDORS % " ".join(f"&{label}" for label in text.split())
        for name, text in {"any": labels, "older": older, "pi4": "i2c3_pins uart3_pins spi3_cs_pins"}.items()
    }
    release, found = assemble("dtoverlay=any\ndtoverlay=older\ndtoverlay=pi4", files)
    assert found == []
    for name in names:
        fits = {1} | ({2} if name in WITH_BLUETOOTH else set()) | ({3} if name in PI4 else set())
        assert len(handover(release, name).problems) == 3 - len(fits), name


@each_kernel
def test_the_parameters_of_the_display(assemble, names):
    release, found = assemble("dtoverlay=vc4-kms-v3d,cma-128,noaudio")
    assert found == []
    for name in names:
        tree = handover(release, name).tree
        cells = tree["/reserved-memory"].cells("#size-cells")[0]
        assert tree.labelled("cma").properties["size"] == (128 << 20).to_bytes(4 * cells)
        ports = [node for node in tree.root.walk() if node.name.startswith("hdmi@")]
        assert [port.cells("dmas") for port in ports] == [[]] * (2 if name in PI4 + PI5 else 1)


@each_kernel
def test_each_clock_chip_has_a_driver(assemble, names, capsys):
    clocks = "abx80x ds1307 ds1339 ds1340 ds3231 m41t62 mcp7940x mcp7941x pcf2127 pcf2129 pcf85063 pcf85063a"
    clocks = [*clocks.split(), "pcf8523", "pcf85363", "pcf8563", "rv1805", "rv8803"]
    release, found = assemble(
        "".join(f"dtoverlay=i2c-rtc,{chip},addr={at}\n" for at, chip in enumerate(clocks))
    )
    assert (found, capsys.readouterr().err) == ([], "")
    for name in names:
        nodes = handover(release, name).tree["i2c1"].children
        assert len({node.string("compatible") for node in nodes}) == len(clocks)


HAT = """/dts-v1/; /plugin/;
&i2c_arm { status = "okay"; #address-cells = <1>; #size-cells = <0>;
    sensor: sensor@48 { compatible = "%s"; reg = <0x48>; interrupt-parent = <&gpio>; }; };
/ { __overrides__ { addr = <&sensor>, "reg:0"; }; };
"""


@each_kernel
@pytest.mark.parametrize("file", ["overlays/hat.dtso", "Overlays/hat-overlay.dts"])
def test_a_makers_overlay_has_the_usual_labels(assemble, names, file, capsys):
    release, found = assemble("dtoverlay=hat,addr=0x49", {file: HAT % "national,lm75"})
    assert (found, capsys.readouterr().err) == ([], "")
    for name in names:
        tree = handover(release, name).tree
        assert tree["i2c1/sensor@49"].cells("interrupt-parent") == tree.labelled("gpio").cells("phandle")


def test_a_chip_without_a_driver_is_a_warning_where_nothing_can_be_compiled(assemble, capsys):
    assert assemble("dtoverlay=hat", {"overlays/hat.dtso": HAT % "acme,unheard-of"})[1] == []
    assert "line 1: the kernel has no driver for acme,unheard-of" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "files", "words"),
    [
        ("dtoverlay=imx219", {}, ["line 1: 'dtoverlay=imx219'", "there is no overlay imx219", "own-kernel"]),
        ("dtparam=spy=on", {}, ["there is no parameter spy", "spi"]),
        ("dtoverlay=i2c-rtc", {}, ["needs a parameter", "ds3231"]),
        ("dtoverlay=dwc2,dr_mode=gadget", {}, ["dr_mode takes host, peripheral, otg"]),
        ("[pi3]\ndtoverlay=uart3", {}, ["line 2", "not for this board"]),
        ("dtparam=watchdog=off", {}, ["watchdog takes on", "would not fall back"]),
        ("dtoverlay=i2c-gpio,bus=99", {}, ["bus takes 0, 1, 2"]),
        ("dtoverlay=mcp2515-can0\ndtoverlay=mcp2515-can1", {}, ["line 2", "GPIO 25 would belong to both"]),
        ("dtoverlay=i2c-sensor,bme280\ndtoverlay=gpio-key", {}, ["line 1", "lose their I2C bus"]),
        ("dtoverlay=i2c-sensor,mpu6050\ndtoverlay=i2c-sensor,adxl345", {}, ["line 1", "taken by a later"]),
        ("[pi3]\ndtoverlay=i2c-rtc,ds3231,i2c_csi_dsi", {}, ["line 2", "has no node csi-dsi-i2c"]),
        (
            "[pi3]\ndtoverlay=hat",
            {"overlays/hat.dtso": HAT.replace("i2c_arm", "i2c_csi_dsi") % "national,lm75"},
            ["has no bus i2c_csi_dsi"],
        ),
        ("arm_frequency=1200", {}, ["no such setting"]),
        ("dtparam=spi=on\ndtoverlay=w1-gpio,gpiopin=10", {}, ["line 2", "GPIO 10 would belong to both"]),
        ("dtoverlay=i2c-rtc,ds3231\ndtoverlay=gpio-shutdown", {}, ["line 1", "lose their I2C bus"]),
        ("dtoverlay=w1-gpio" + ",pullup=1" * 9 + ",gpiopin=5", {}, ["reads only 98 characters"]),
        ("", {"cmdline.txt": "quiet"}, ["cmdline.txt has no effect", "KernelCommandLine="]),
        ("", {"overlays/hat.dtso": HAT[:-9]}, ["overlays/hat.dtso does not compile"]),
        ("dtoverlay=hat", {"overlays/hat.dtso": HAT.replace("i2c_arm", "cam1")}, ["has no label cam1"]),
        ("", {"logo.bmp": "one", "LOGO.BMP": "other"}, ["logo.bmp is there in two spellings"]),
    ],
)
def test_a_line_without_effect_is_named_with_the_way_out(assemble, text, files, words):
    [message] = assemble(text, files)[1]
    assert [word for word in words if word not in message] == []


def test_a_link_that_leads_nowhere_is_named(assemble, tmp_path):
    (folder := tmp_path / "tree/boot/firmware").mkdir(parents=True)
    (folder / "logo.bmp").symlink_to("gone.bmp")
    [message] = assemble("")[1]
    assert "logo.bmp has no effect" in message


def test_the_common_settings_of_the_firmware_pass(assemble, capsys):
    lines = ["gpu_mem=128", "arm_boost=1", "max_framebuffers=2", "disable_overscan=1", "disable_splash=1"]
    lines += ["disable_fw_kms_setup=1", "hdmi_force_hotplug=1", "hdmi_group:1=2", "gpio=17=op,dh"]
    lines += ["over_voltage=2", "arm_freq=1200", "boot_delay=0", "[cm4]", "otg_mode=1"]
    lines += ["[pi5]", "dtparam=pciex1", "[all]", "[tryboot]", "kernel_watchdog_timeout=15"]
    assert (assemble("\n".join(lines))[1], capsys.readouterr().err) == ([], "")
