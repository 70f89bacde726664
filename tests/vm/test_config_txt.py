"""Lines of config.txt, on the device trees and drivers of Debian's kernels. Nothing boots."""

import shutil

import pytest

from abupdate.build.boot import boot_set
from abupdate.pi.boards import BOARDS
from abupdate.pi.fdt import pack
from vm.boards import PI4, PI5, UP_TO_PI4, before_assembly, each_kernel, handover

pytestmark = [pytest.mark.strategy("snapshot"), pytest.mark.minutes(0.1)]
ALL = list(BOARDS)
ON, OFF = {"status": "okay"}, {"status": "disabled"}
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
            "gpio/shutdown-pins@11": {"brcm,pins": 17, "brcm,pull": 1},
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
                elif key == "gpios":
                    assert node.cells(key) == [*given.tree.labelled("gpio").cells("phandle"), *value]
                else:
                    assert node.properties.get(key) == pack(value), (name, place, key)


@each_kernel
def test_disable_bt_gives_the_good_uart_to_the_header(assemble, names):
    release, found = assemble("dtoverlay=disable-bt")
    assert found == []
    for name in names:
        tree = handover(release, name).tree
        assert [node.enabled for node in tree.root.walk() if node.name == "bluetooth"] == [False]
        if name not in PI5:
            console = tree[tree["/chosen"].string("stdout-path").partition(":")[0]]
            assert (console, pins_of(tree, console)) == (tree.labelled("uart0"), [14, 15])
            assert not tree.labelled("uart1").enabled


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
    chips = "abx80x ds1307 ds1339 ds1340 ds3231 m41t62 mcp7940x mcp7941x pcf2127 pcf2129 pcf85063 pcf85063a"
    chips = [*chips.split(), "pcf8523", "pcf85363", "pcf8563", "rv1805", "rv8803"]
    release, found = assemble(
        "".join(f"dtoverlay=i2c-rtc,{chip},addr={at}\n" for at, chip in enumerate(chips))
    )
    assert (found, capsys.readouterr().err) == ([], "")
    for name in names:
        clocks = handover(release, name).tree["i2c1"].children
        assert len({clock.string("compatible") for clock in clocks}) == len(chips)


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


def test_a_chip_without_a_driver_is_a_warning(assemble, capsys):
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
