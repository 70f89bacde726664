"""The model's overlays and parameters, on what dtc compiles."""

import pytest

from abupdate.pi import firmware
from abupdate.pi.boards import BOARDS
from abupdate.pi.fdt import Tree, pack
from cards import sh
from trees import put

BASE = """/dts-v1/; /memreserve/ 0 0x1000;
/ {
    chosen { bootargs = "quiet"; };
    gpio: gpio { };
    i2c1: bus { status = "disabled"; speed = <100>; };
    __overrides__ { i2c1 = <&i2c1>, "status"; i2c1_baudrate = <&i2c1>, "speed:0"; };
};"""
CHIP = """/dts-v1/; /plugin/;
/ {
    fragment@0 { target = <&i2c1>; __overlay__ { chip: chip@10 { reg = <0x10>; cells = <1 2>; flag; }; }; };
    fragment@1 { target = <&gpio>; __dormant__ { awake; }; };
    __overrides__ { p = %s; };
};"""


def compiled(source):
    return sh("dtc", "--quiet", "--symbols", input=source.encode()).stdout


def source_of(data):
    return sh("dtc", "--quiet", "--sort", "-I", "dtb", "-O", "dts", input=data).stdout.decode()


def boot(text, board="pi4b", **overlays):
    card = dict.fromkeys(("start4.elf", "fixup4.dat", "kernel8.img"), b"\x7fELF")
    card |= {"config.txt": text.encode(), f"{BOARDS[board].tree}.dtb": compiled(BASE)}
    for name, source in overlays.items():
        card[f"overlays/{name}.{'dtb' if name == 'overlay_map' else 'dtbo'}"] = compiled(source)
    return firmware.boot(card.get, BOARDS[board])


def test_a_tree_is_written_as_it_was_read():
    assert source_of(Tree.decode(compiled(BASE)).encode()) == source_of(compiled(BASE))


def test_an_overlay_gives_what_fdtoverlay_gives(tmp_path):
    hat = """/dts-v1/; /plugin/;
        &gpio { pins: pins { number = <4>; }; };
        &i2c1 { status = "okay"; chip@10 { pins = <&pins>; line = <7 &gpio 4>; }; };
        &{/} { clock { user = <&i2c1 &pins>; }; };"""
    base, overlay = put(tmp_path, "base", compiled(BASE)), put(tmp_path, "hat", compiled(hat))
    sh("fdtoverlay", "--input", base, "--output", base, overlay)
    theirs, ours = Tree.decode(base.read_bytes()), boot("dtoverlay=hat", hat=hat).tree
    for tree in (theirs, ours):
        # The firmware adds to the first two, and keeps an overlay's labels private.
        for path in ("/chosen", "/__overrides__", "/__symbols__"):
            tree.delete(path)
    assert source_of(ours.encode()) == source_of(theirs.encode())


@pytest.mark.parametrize(
    ("declaration", "given", "name", "value"),
    [
        ('"label"', "p=text", "label", "text"),
        ('"status"', "p", "status", "okay"),
        ('"status"', "p=off", "status", "disabled"),
        ('"cells:4"', "p=0x20", "cells", [1, 32]),
        ('"cells:8"', "p=3", "cells", [1, 2, 3]),
        ('"cells.0"', "p=1", "cells", [0x1000001, 2]),
        ('"cells;0"', "p=1", "cells", [0x10001, 2]),
        ('"cells#0"', "p=5", "cells", [0, 5]),
        ('"cells:0"', "p=up", "cells", [2, 2]),
        ('"new?"', "p", "new", b""),
        ('"flag?"', "p=no", "flag", None),
        ('"flag!"', "p", "flag", None),
        ('"mac["', "p=b8:27:eb", "mac", b"\xb8\x27\xeb"),
        ('"label=fixed"', "p", "label", "fixed"),
        ('"cells:0=", <9>', "p", "cells", [9, 2]),
        ('"label{a=one,b=two}"', "p=b", "label", "two"),
        ('"label{a,=other}"', "p=c", "label", "other"),
        ('"cells:0{a=", <7>, "b=", <8>, "}"', "p=b", "cells", [8, 2]),
    ],
)
def test_each_kind_of_parameter(declaration, given, name, value):
    handover = boot(f"dtoverlay=chip,{given}", chip=CHIP % f"<&chip>, {declaration}")
    assert handover.problems == []
    assert handover.tree["/bus/chip"].properties.get(name) == (None if value is None else pack(value))


def test_an_address_renames_its_node_so_that_an_overlay_can_be_loaded_twice():
    tree = boot("dtoverlay=chip,p=0x2a\ndtoverlay=chip", chip=CHIP % '<&chip>, "reg:0"').tree
    assert {node.name: node.cells("reg") for node in tree["/bus"].children} == {
        "chip@2a": [42],
        "chip@10": [16],
    }


@pytest.mark.parametrize(
    ("switch", "given", "awake"),
    [("+1", "off", True), ("=1", "on", True), ("=1", "off", False), ("!1", "off", True), ("-1", "on", False)],
)
def test_a_parameter_wakes_a_fragment(switch, given, awake):
    tree = boot(f"dtoverlay=chip,p={given}", chip=CHIP % f'<0>, "{switch}"').tree
    assert ("awake" in tree["/gpio"].properties) == awake


def test_an_overlay_takes_the_parameters_below_it_until_it_is_closed():
    text = "dtoverlay=chip\ndtparam=p=open,i2c_arm=on\ndtoverlay=\ndtparam=p=closed,i2c_arm_baudrate=400"
    handover = boot(text, chip=CHIP % '<&chip>, "label"')
    assert handover.tree["/bus/chip"].string("label") == "open"
    assert (handover.tree["/bus"].enabled, handover.tree["/bus"].cells("speed")) == (True, [400])
    assert [problem.line.number for problem in handover.problems] == [4]


def test_only_an_exported_label_serves_a_later_overlay():
    first = "/dts-v1/; /plugin/; &gpio { mine: mine { }; }; / { %s };"
    overlays = {"second": "/dts-v1/; /plugin/; &mine { seen; };"}
    text = "dtoverlay=first\ndtoverlay=second"
    assert (
        "seen" in boot(text, first=first % "__exports__ { mine; };", **overlays).tree["/gpio/mine"].properties
    )
    [problem] = boot(text, first=first % "", **overlays).problems
    assert problem.reason == "the device tree has no label mine"


def test_kernel_arguments_are_appended():
    tree = boot("dtoverlay=x", x='/dts-v1/; /plugin/; &{/chosen} { bootargs = "more"; };').tree
    assert tree["/chosen"].string("bootargs") == "quiet more"


def test_the_map_chooses_an_overlay_for_each_chip():
    overlays = {
        "overlay_map": '/dts-v1/; / { x { bcm2711 = "chip,p=mapped"; }; old { renamed = "chip"; }; };',
        "chip": CHIP % '<&chip>, "label"',
    }
    assert boot("dtoverlay=x", **overlays).tree["/bus/chip"].string("label") == "mapped"
    assert boot("dtoverlay=old,p=new", **overlays).tree["/bus/chip"].string("label") == "new"
    assert boot("dtoverlay=x", "pi5", **overlays).problems[0].reason == "the overlay x is not for this board"


def test_an_overlay_that_fails_leaves_nothing_behind():
    handover = boot("dtoverlay=x", x="/dts-v1/; /plugin/; &gpio { half; }; &{/missing} { rest; };")
    assert handover.problems[0].reason == "the device tree has no node /missing"
    assert "half" not in handover.tree["/gpio"].properties


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("dtoverlay=missing", "there is no overlay missing"),
        ("dtoverlay=chip,q=1", "there is no parameter q; there is: p"),
        ("dtoverlay=chip,p=c", "p takes a, b"),
        ("dtparam=i2c1=maybe", "'maybe' is neither on nor off"),
        ("dtparam=i2c1_baudrate=400k", "'400k' is neither a number, nor on or off"),
    ],
)
def test_a_line_without_effect_is_named(text, reason):
    [problem] = boot(text, chip=CHIP % '<&chip>, "label{a,b}"').problems
    assert (problem.line.text, problem.reason) == (text, reason)
