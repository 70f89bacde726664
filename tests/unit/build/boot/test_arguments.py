"""The arguments that Raspberry Pi's kernel expects from its device trees."""

from abupdate.boot import entries
from abupdate.build.boot import arguments
from abupdate.pi.boards import BOARDS
from abupdate.pi.fdt import Tree
from trees import put


def test_each_boards_arguments_reach_the_entry_unless_the_release_has_its_own(tmp_path):
    asked = {
        "pi4b": "coherent_pool=1M 8250.nr_uarts=0 snd_bcm2835.enable_headphones=0 cgroup_disable=memory "
        "snd_bcm2835.enable_hdmi=1 snd_bcm2835.enable_headphones=1 snd_bcm2835.enable_hdmi=0",
        "cm5": "reboot=w coherent_pool=1M pci=pcie_bus_safe snd_bcm2835.enable_headphones=0",
    }
    card = dict.fromkeys(("start4.elf", "fixup4.dat", "kernel8.img"), b"\x7fELF")
    for name, words in asked.items():
        (tree := Tree()).create("/chosen").set("bootargs", words)
        card[f"{BOARDS[name].tree}.dtb"] = tree.encode()
    file = put(tmp_path, entries.ARGUMENTS_FILE.decode(), "quiet coherent_pool=4M")
    arguments.add_those_of_trees(tmp_path, card, [BOARDS[name] for name in asked])
    assert entries.kernel_arguments(file.read_bytes()).split()[2:] == [
        *("quiet", "coherent_pool=4M", "8250.nr_uarts=1", "pci=pcie_bus_safe", "reboot=w"),
        *("snd_bcm2835.enable_hdmi=0", "snd_bcm2835.enable_headphones=1"),
    ]
