"""Each board's final device tree, against the drivers and firmware files of the release. Nothing boots."""

import re
import subprocess
from functools import lru_cache

import pytest

from abupdate.build.boot import boot_set, kernel
from abupdate.build.boot.drivers import Drivers
from abupdate.pi.fdt import Tree
from vm.boards import PI5, before_assembly, each_kernel, handover

pytestmark = [pytest.mark.strategy("snapshot"), pytest.mark.minutes(0.1)]

# For each kind of root disk: its controller's label, and the drivers behind that, which no tree names.
USB_DISK = ["usb_storage", "uas", "sd_mod"]
PI3_DISKS = [("sdhost", ["mmc_block"]), ("usb", USB_DISK)]
PI4_DISKS = [("emmc2", ["mmc_block"]), ("pcie0", ["xhci_pci", *USB_DISK])]
DISKS = {
    **dict.fromkeys(("pi3b", "pi3b+", "pi3a+", "cm3", "pi02"), PI3_DISKS),
    **dict.fromkeys(("pi4b", "pi400"), PI4_DISKS),
    "cm4": [*PI4_DISKS, ("usb", USB_DISK), ("pcie0", ["nvme"])],
    **dict.fromkeys(PI5, (("sdio1", ["mmc_block"]),)),
}
# The properties that name a node's suppliers. Each supplier says in #NAME-cells how many cells follow it.
SUPPLIERS = {
    "clocks": "clock",
    "dmas": "dma",
    "(.*-)?gpios?": "gpio",
    "interrupts-extended": "interrupt",
    "mboxes": "mbox",
    "phys": "phy",
    "power-domains": "power-domain",
    "resets": "reset",
    "interrupt-parent|msi-parent|firmware|mmc-pwrseq|.*-supply|pinctrl-[0-9]+": None,
}
# Nodes whose driver is found by the ID on their bus.
FOUND_ON_A_BUS = {
    "brcm,bcm4329-fmac": "brcmfmac",
    "usb424,ec00": "smsc95xx",
    "usb424,7800": "lan78xx",
    "usb424,9514": "usbcore",
    "pci1de4,1": "rp1_pci",
}
# Debian builds no driver for these: a timer that arm64 does not use, and two that docs/hardware.md names.
NOT_IN_DEBIAN = {"brcm,bcm2835-system-timer", "gpio-poweroff", "brcm,bcm7271-uart"}
# Each board's Wi-Fi chip, and the patches for its Bluetooth. The Zero 2 W has either of two chips.
RADIOS = {
    "pi3b": ("43430", ["BCM43430A1"]),
    "pi02": ("43430", ["BCM43430A1", "BCM43430B0"]),
    "pi400": ("43456", ["BCM4345C5"]),
    **dict.fromkeys(("pi3b+", "pi3a+", "pi4b", "cm4", *PI5), ("43455", ["BCM4345C0"])),
}


@lru_cache(maxsize=1)
def drivers_of(release):
    return Drivers(kernel.folder(release))


def module_names(listing):
    return {name.replace("-", "_") for name in re.findall(r"(?m)^[^:\n]*/(.*?)\.ko", listing)}


def in_initrd(release):
    with (kernel.folder(release) / "initrd").open("rb") as initrd:
        return module_names(subprocess.check_output(["cpio", "--list", "--quiet"], stdin=initrd, text=True))


def built_in(release):
    return module_names((kernel.folder(release) / "modules.builtin").read_text())


def suppliers(tree, node):
    yield from filter(None, [node.parent])
    for name in node.properties:
        for kind in (kind for pattern, kind in SUPPLIERS.items() if re.fullmatch(pattern, name)):
            cells = node.cells(name)
            while cells:
                yield (supplier := tree.by_phandle(cells[0]))
                cells = cells[1 + (supplier.cells(f"#{kind}-cells")[0] if kind else 0) :]


def needed_by(tree, *nodes):
    """Linux does not wait for a supplier that is switched off."""
    needed = set(nodes)
    while more := {other for node in needed for other in suppliers(tree, node) if other.enabled} - needed:
        needed |= more
    return [node for node in needed if node.parent and node.string("compatible") not in ("", *FOUND_ON_A_BUS)]


def missing_before_the_root(release, name, initrd):
    """The drivers that the board needs to reach a disk and to feed its watchdog, and lacks until then."""
    tree, drivers = handover(release, name).tree, drivers_of(release)
    controllers = [tree.labelled(label) for label, _ in DISKS[name]]
    assert all(controller.enabled for controller in controllers)
    missing = {"bcm2835_wdt", *(module for _, behind in DISKS[name] for module in behind)}
    for node in needed_by(tree, *(node for controller in controllers for node in controller.walk())):
        if not (modules := drivers.modules(node)) and not drivers.is_built_in(node):
            missing.add(node.path)
        missing |= set() if modules & initrd else modules
    return missing - initrd - built_in(release)


def without_a_driver(release, name):
    tree, drivers = handover(release, name).tree, drivers_of(release)
    present = module_names((kernel.folder(release) / "modules.dep").read_text()) | built_in(release)
    return {
        node.string("compatible")
        for node in tree.root.walk()
        if node.enabled and node.parent and node.string("compatible") and not node.path.startswith("/cpus")
        if node.string("compatible") not in NOT_IN_DEBIAN
        if not (FOUND_ON_A_BUS.get(node.string("compatible")) in present or drivers.serve(node))
    }


def missing_firmware(release, name, folder):
    """brcmfmac takes a file for the board if there is one, and else that for the chip."""
    board, (chip, patches) = handover(release, name).tree.root.string("compatible"), RADIOS[name]
    stem = f"brcmfmac{chip}-sdio"
    choices = [(f"{stem}.{board}.{kind}", f"{stem}.{kind}") for kind in ("bin", "clm_blob", "txt")]
    choices += [(f"{patch}.hcd",) for patch in patches]
    return [files[-1] for files in choices if not any((folder / "brcm" / file).is_file() for file in files)]


@each_kernel
def test_every_driver_on_the_way_to_the_root_is_built_in_or_in_the_initrd(built, names):
    initrd = in_initrd(built / "tree")
    missing = {name: missing_before_the_root(built / "tree", name, initrd) for name in names}
    assert missing == {name: set() for name in names}


@each_kernel
def test_each_enabled_node_has_its_driver(built, names):
    assert {name: without_a_driver(built / "tree", name) for name in names} == {name: set() for name in names}


@each_kernel
def test_each_board_has_its_hardware_switched_on(built, names):
    lacking = {"cm3": {"ethernet", "wifi", "bluetooth"}, "pi02": {"ethernet"}, "pi3a+": {"ethernet"}}
    wanted = {"usb", "hdmi", "ethernet", "wifi", "bluetooth"}
    for name in names:
        nodes = handover(built / "tree", name).tree.root.walk()
        enabled = {
            node.name.partition("@")[0] for node in nodes if node.enabled and node.string("compatible")
        }
        assert wanted - enabled == lacking.get(name, set()), name


@each_kernel
def test_each_board_boots_its_slot_and_has_the_links_to_its_header(built, names):
    rules = (built / "tree/usr/lib/udev/rules.d/60-abupdate-hardware.rules").read_text()
    chips = re.search(r'OF_COMPATIBLE_0}=="(.*?)"', rules)[1].split("|")
    ports = "|".join(re.findall(r'KERNELS=="(.*?)", SYMLINK\+="serial0"', rules))
    for name in names:
        tree = handover(built / "tree", name).tree
        assert tree["/chosen"].string("os_prefix") == "slot-@/"
        assert [node for node in tree.root.walk() if node.string("compatible") in chips] == [
            tree.labelled("gpio")
        ]
        console = tree.find(tree["/chosen"].string("stdout-path").partition(":")[0])
        assert f"{console.name[-6:]}.serial" in ports


@each_kernel
def test_the_drivers_that_no_node_names_are_there(built, names):
    wanted = {"i2c_dev", "snd_bcm2835", "btbcm", "brcmfmac_wcc", "can_raw", "w1_therm", "g_ether", "uvcvideo"}
    assert wanted <= module_names((kernel.folder(built / "tree") / "modules.dep").read_text())


@each_kernel
def test_each_radio_has_its_firmware(built, names):
    folder = built / "tree/usr/lib/firmware"
    names = set(names) - {"cm3"}  # it has no radio
    missing = {name: missing_firmware(built / "tree", name, folder) for name in names}
    assert missing == {name: [] for name in names}


@pytest.mark.parametrize(
    ("name", "module"),
    [
        ("pi3b", "bcm2835"),
        ("pi3b", "phy_generic"),
        ("pi3b+", "onboard_usb_dev"),
        ("pi4b", "gpio_regulator"),
        ("pi4b", "fixed"),
        ("pi4b", "reset_raspberrypi"),
        ("cm4", "nvme"),
    ],
)
def test_a_driver_that_the_initrd_lacks_is_noticed(built, name, module):
    assert missing_before_the_root(built / "tree", name, in_initrd(built / "tree") - {module}) == {module}


@pytest.mark.parametrize(
    ("module", "lost"),
    [("genet", "brcm,bcm2711-genet-v5"), ("fixed", "regulator-fixed"), ("brcmfmac", "brcm,bcm4329-fmac")],
)
def test_a_driver_that_was_trimmed_is_noticed(built, tmp_path, module, lost):
    before_assembly(built / "tree", tmp_path, {})
    (tmp_path / boot_set.PATH).parent.mkdir()
    (tmp_path / boot_set.PATH).symlink_to(built / "tree" / boot_set.PATH)
    for name, pattern in (("modules.alias", f".* {module}\n"), ("modules.dep", f".*/{module}.ko:.*\n")):
        text = (file := kernel.folder(tmp_path) / name).read_text()
        file.unlink()
        file.write_text(re.sub(f"(?m)^{pattern}", "", text))
    assert without_a_driver(tmp_path, "pi4b") == {lost}


def test_firmware_that_is_missing_is_noticed(built, tmp_path):
    (tmp_path / "brcm").mkdir()
    for file in built.glob("tree/usr/lib/firmware/brcm/*"):
        if file.name not in ("brcmfmac43456-sdio.bin", "BCM4345C5.hcd"):
            (tmp_path / "brcm" / file.name).symlink_to(file)
    assert missing_firmware(built / "tree", "pi400", tmp_path) == ["brcmfmac43456-sdio.bin", "BCM4345C5.hcd"]


@pytest.mark.parametrize("profiles", [["pi5"]])
def test_the_second_pi_5_gets_the_tree_that_linux_has_for_it(built):
    folder = kernel.device_trees(built / "tree") / "broadcom"
    first, second = (
        {
            (node.path, key): value
            for node in Tree.decode((folder / f"{name}.dtb").read_bytes()).root.walk()
            for key, value in node.properties.items()
            if key != "gpio-line-names"  # only for people to read
        }
        for name in ("bcm2712-rpi-5-b", "bcm2712-d-rpi-5-b")
    )
    differences = {place: value for place, value in second.items() - first.items() if place[0] != "/"}
    given = handover(built / "tree", "pi5d0")
    assert given.problems == []
    assert len(differences) >= 4
    assert {(path, key): given.tree[path].properties[key] for path, key in differences} == differences
    assert given.tree.root.string("compatible") == "raspberrypi,5-model-b"  # the name that U-Boot knows


@pytest.mark.parametrize("profiles", [["pi5"]])
def test_the_pi_5s_pcie_finds_its_interrupts_in_the_initrd(built):
    """It waits only 10 s for them."""
    tree, drivers = handover(built / "tree", "pi5").tree, drivers_of(built / "tree")
    needed = {module for node in needed_by(tree, tree.labelled("pcie2")) for module in drivers.modules(node)}
    assert "irq_bcm2712_mip" in needed
    assert needed <= in_initrd(built / "tree")
