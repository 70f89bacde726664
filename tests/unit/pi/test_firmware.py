"""The model of the Pi's firmware: which lines apply, and which files it loads."""

import pytest

from abupdate.pi import firmware
from abupdate.pi.boards import BOARDS
from abupdate.pi.fdt import Tree


def tree_named(model):
    tree = Tree()
    tree.root.set("model", model)
    return tree.encode()


def overlay_that_sets(origin):
    tree = Tree()
    tree.create("/fragment@0").set("target-path", "/")
    tree.create("/fragment@0/__overlay__").set("origin", origin)
    return tree.encode()


CARD = {
    **dict.fromkeys(("bootcode.bin", "fixup.dat", "fixup4.dat", "start.elf", "start4.elf"), b"\x7fELF"),
    **dict.fromkeys(("kernel7.img", "kernel8.img"), b"top"),
    **{f"{board.tree}.dtb": tree_named("top") for board in BOARDS.values()},
}
SLOT = {"a/kernel8.img": b"slot", "a/bcm2711-rpi-4-b.dtb": tree_named("slot")}


def boot(text, board="pi4b", files=None, **options):
    card = {**CARD, "config.txt": text.encode(), **(files or {})}
    return firmware.boot(card.get, BOARDS[board], **options)


def applied(*arguments, **options):
    return [line.text for line in boot(*arguments, **options).lines]


@pytest.mark.parametrize(
    ("heading", "boards"),
    [
        ("[pi3]", "pi3b pi3b+ pi3a+ cm3"),
        ("[pi3+]", "pi3b+ pi3a+"),
        ("[pi0]", "pi02"),
        ("[pi02]", "pi02"),
        ("[pi4]", "pi4b pi400 cm4"),
        ("[PI400]", "pi400"),
        ("[cm4]", "cm4"),
        ("[board-type=0x14]", "cm4"),
        ("[pi5]", "pi5 pi5d0 pi500 cm5 cm5l"),
        ("[cm5]", "cm5 cm5l"),
        ("[board-type=0x19]", "pi500"),
        ("[pi2]", ""),
        ("[none]", ""),
        ("[pi3]\n[cm4]", "cm4"),
        ("[none]\n[pi4]", ""),
        ("[none]\n[all]", " ".join(BOARDS)),
    ],
)
def test_a_filter_chooses_its_boards(heading, boards):
    assert [name for name in BOARDS if applied(f"{heading}\nx=1", name)] == boards.split()


@pytest.mark.parametrize("heading", ["[gpio4=1]", "[EDID=VSC-TD2220]", "[0x12345678]"])
def test_filters_of_different_kinds_must_all_hold(heading):
    text = f"{heading}\n[pi4]\nx=1"
    assert applied(text, wired=True) == ["x=1"]
    assert applied(text, wired=False) == []
    assert applied(text, "pi3b", wired=True) == []


def test_an_unknown_filter_hides_its_lines():
    handover = boot("[pi6]\nx=1\n[all]\ny=1")
    assert [line.text for line in handover.lines] == ["y=1"]
    assert list(map(str, handover.problems)) == ["config.txt, line 1: [pi6]: the firmware has no such filter"]


def test_an_include_is_read_in_place_and_its_filter_stays_in_force():
    files = {"more.txt": b"# a comment\r\nb=1\r\n[pi3]\r\n"}
    text = "a=1\ninclude missing.txt\ninclude more.txt\nc=1\n[all]\nd=1"
    assert applied(text, files=files) == ["a=1", "b=1", "d=1"]
    assert applied("[pi3]\ninclude more.txt\n[all]", files=files) == []


@pytest.mark.parametrize(
    ("included", "reason"),
    [
        (b"start_file=other.elf", "this setting is not read from an included file"),
        (b"gpu_mem=16", "this setting is not read from an included file"),
        (b"include config.txt", "the file includes itself"),
    ],
)
def test_what_an_included_file_cannot_do(included, reason):
    handover = boot("include more.txt", files={"more.txt": included})
    assert (handover.lines, [problem.reason for problem in handover.problems]) == ([], [reason])


def test_a_long_line_is_cut():
    assert boot("x=" + "1" * 96).problems == []
    handover = boot("x=" + "1" * 97)
    assert (handover.lines[0].value, len(handover.problems)) == ("1" * 96, 1)


@pytest.mark.parametrize(("tryboot", "lines"), [(False, ["usual=1"]), (True, ["tried=1", "only=1"])])
def test_tryboot_reads_its_own_file(tryboot, lines):
    files = {"tryboot.txt": b"tried=1\n[tryboot]\nonly=1"}
    handover = boot("usual=1\n[tryboot]\nonly=1", files=files, tryboot=tryboot)
    assert [line.text for line in handover.lines] == lines
    assert handover.tree["/chosen/bootloader"].cells("tryboot") == [tryboot]


def test_only_a_board_with_an_eeprom_lists_its_capabilities():
    assert boot("").tree["/chosen/bootloader"].cells("capabilities")[0] & 8
    assert boot("", "pi3b").tree["/chosen/bootloader"].cells("capabilities") == []


@pytest.mark.parametrize("missing", [None, *SLOT])
def test_the_prefix_holds_only_if_both_kernel_and_tree_are_there(missing):
    handover = boot("os_prefix=a/", files={name: data for name, data in SLOT.items() if name != missing})
    origin, prefix = ("top", "") if missing else ("slot", "a/")
    assert (handover.kernel.decode(), handover.tree.root.string("model")) == (origin, origin)
    assert handover.tree["/chosen"].string("os_prefix") == prefix


def test_an_absolute_name_leaves_the_prefix():
    handover = boot("os_prefix=a/\nkernel=/kernel8.img", files=SLOT)
    assert (handover.kernel, handover.tree.root.string("model")) == (b"top", "slot")


@pytest.mark.parametrize(("readme", "origin"), [("README", "slot"), ("README.md", "top")])
def test_overlays_follow_the_prefix_only_beside_a_readme(readme, origin):
    files = {"overlays/x.dtbo": overlay_that_sets("top"), "a/overlays/x.dtbo": overlay_that_sets("slot")}
    handover = boot("os_prefix=a/\ndtoverlay=x", files={**SLOT, **files, f"a/overlays/{readme}": b""})
    assert handover.tree.root.string("origin") == origin


@pytest.mark.parametrize(("board", "origin"), [("pi5", ""), ("pi5d0", "d0")])
def test_the_second_pi_5_gets_an_overlay_unasked(board, origin):
    handover = boot("", board, {"overlays/bcm2712d0.dtbo": overlay_that_sets("d0")})
    assert handover.tree.root.string("origin") == origin


def test_upstream_kernel_prefers_the_names_of_linux():
    files = {"bcm2837-rpi-3-b.dtb": tree_named("linux")}
    assert boot("", "pi3b", files).tree.root.string("model") == "top"
    assert boot("upstream_kernel=1", "pi3b", files).tree.root.string("model") == "linux"


@pytest.mark.parametrize(
    ("line", "strict", "origin"),
    [("", True, "top"), ("", False, "slot"), ("device_tree=bcm2837-rpi-3-b.dtb", True, "slot")],
)
def test_upstream_kernel_may_not_count_when_the_prefix_is_tested(line, strict, origin):
    files = {"a/kernel7.img": b"slot", "a/bcm2837-rpi-3-b.dtb": tree_named("slot")}
    handover = boot(f"upstream_kernel=1\nos_prefix=a/\n{line}", "pi3b", files, strict=strict)
    assert handover.tree.root.string("model") == origin


@pytest.mark.parametrize(
    ("board", "text", "files", "cause"),
    [
        ("pi3b", "", {"bootcode.bin": None}, "has no bootcode.bin"),
        ("pi3b", "gpu_mem=16", {}, "has no start_cd.elf"),
        ("pi3b", "gpu_mem=31", {}, "has no start_cd.elf"),
        ("pi3b", "gpu_mem=16\nstart_x=1", {}, "has no start_x.elf"),
        ("pi4b", "start_file=start4cd.elf", {"start4cd.elf": b"\x7fELF"}, "cannot choose the cut-down"),
        ("pi4b", "start_x=1", {}, "has no start4x.elf"),
        ("pi4b", "fixup_file=other.dat", {}, "has no other.dat"),
        ("pi4b", "os_prefix=a/", {**SLOT, "start4.elf": None, "a/start4.elf": b"\x7fELF"}, "no start4.elf"),
        ("pi4b", "", {"start4.elf": b"junk"}, "start4.elf is not firmware"),
        ("pi4b", "kernel=u-boot.bin", {}, "finds no u-boot.bin"),
        ("pi4b", "device_tree=other.dtb", {}, "finds no other.dtb"),
        ("pi5", "", {"bcm2712-rpi-5-b.dtb": tree_named("cut")[:-1]}, "not a whole device tree"),
    ],
)
def test_a_board_stops_without_its_files(board, text, files, cause):
    with pytest.raises(firmware.DoesNotBoot, match=cause):
        boot(text, board, files)


def test_a_pi_5_needs_no_start_file():
    assert boot("start_file=missing.elf", "pi5", {"start4.elf": None}).kernel == b"top"
