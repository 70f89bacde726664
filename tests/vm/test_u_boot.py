"""The patches to U-Boot: consoles that never become ready, and a disk that sees memory at an offset."""

import re
import subprocess
from pathlib import Path

import pytest

from abupdate.host import loaders
from abupdate.pi.fdt import Tree
from abupdate.vm import Board, boards

pytestmark = [pytest.mark.strategy("snapshot"), pytest.mark.minutes(0.3)]

MINI_UART = "/soc/serial@7e215040"
UNCLOCKED = [0x7E203000, 0x24]  # QEMU has no device there, so every register reads 0
IN_MEMORY, FLAGS, ALWAYS_FULL = 0x1800_0000, 0x18, 0x30
RAM, RAM_ON_THE_BUS, RAM_SIZE = 0x4000_0000, 0x8000_0000, 512 << 20


def wait_for_the_kernel_to_load(device, bytes_read):
    """All that U-Boot and systemd-boot read before it is less than 1 MB."""
    device.link.wait("systemd-boot to load the kernel", lambda: bytes_read() > 2 << 20, 120)


def add_arguments(monkeypatch, change):
    usual = boards.arguments
    monkeypatch.setattr(boards, "arguments", lambda *given: change(usual(*given)))


def mini_uart_that_takes_nothing(tree):
    tree[MINI_UART].set("reg", UNCLOCKED)


def pl011_that_is_always_full(tree):
    (node := tree.create("/serial")).set("compatible", "arm,pl011")
    node.set("reg", [IN_MEMORY, 0x200])
    tree["/chosen"].set("stdout-path", "/serial")


@pytest.mark.parametrize("spoil", [mini_uart_that_takes_nothing, pl011_that_is_always_full])
def test_a_console_that_never_becomes_ready_does_not_stop_the_boot(
    machines, new_card, monkeypatch, tmp_path, spoil
):
    (reads := tmp_path / "reads").touch()

    def spoiled(arguments):
        path = Path(arguments[arguments.index("-dtb") + 1])
        spoil(tree := Tree.decode(path.read_bytes()))
        path.write_bytes(tree.encode())
        arguments += ["-trace", f"enable=sdcard_read_block,file={reads}"]
        return [*arguments, "-device", f"loader,addr={IN_MEMORY + FLAGS},data={ALWAYS_FULL},data-len=4"]

    add_arguments(monkeypatch, spoiled)
    (device := machines(new_card, Board.RASPI3B)).power_on()
    wait_for_the_kernel_to_load(device, lambda: reads.read_bytes().count(b"sdcard_read_block") * 512)
    assert "U-Boot" not in device.console.read_text(errors="replace")


def test_an_nvme_disk_is_given_the_addresses_that_its_bus_sees(machines, new_card, monkeypatch, tmp_path):
    """As on a CM4, the tree says that PCIe sees memory at an offset. A second view of it lies there."""
    memory, trace, tree = tmp_path / "memory", tmp_path / "trace", tmp_path / "tree.dtb"
    shared = f"memory-backend-file,size={RAM_SIZE},mem-path={memory},share=on"
    machine = ["-object", f"{shared},id=ram", "-machine", "memory-backend=ram", "-m", "512,slots=1,maxmem=1G"]
    machine += ["-object", f"{shared},id=view", "-device", "pc-dimm,memdev=view"]
    plain = [
        "-M",
        f"virt,dumpdtb={tree}",
        "-cpu",
        "cortex-a72",
        "-m",
        "512",
        "-nodefaults",
        "-display",
        "none",
    ]
    firmware = ["-bios", loaders.ensure(loaders.VIRT) / "u-boot.bin"]
    subprocess.run(["qemu-system-aarch64", *plain, *firmware], check=True)
    decoded = Tree.decode(tree.read_bytes())
    decoded["/pcie@10000000"].set("dma-ranges", [0x0200_0000, 0, RAM_ON_THE_BUS, 0, RAM, 0, RAM_SIZE])
    tree.write_bytes(decoded.encode())
    events = ["mmio_asqaddr", "mmio_acqaddr", "create_sq", "create_cq", "map_addr", "map_prp"]
    traced = [word for event in events for word in ("-trace", f"enable=pci_nvme_{event},file={trace}")]
    add_arguments(monkeypatch, lambda arguments: [*arguments, "-dtb", str(tree), *traced])
    monkeypatch.setattr(boards, "fittings", lambda *_, **__: machine)

    (device := machines(new_card, Board.NVME)).power_on()
    qemu = device.link.powered()
    wait_for_the_kernel_to_load(device, lambda: qemu.execute("query-blockstats")[0]["stats"]["rd_bytes"])
    device.cut_power()
    text = trace.read_text()
    assert set(re.findall(r"pci_nvme_(\w+)", text)) == set(events)
    addresses = {int(found, 16) for found in re.findall(r"(?:addr|address|prp[12])[ =](0x\w+)", text)}
    assert {address for address in addresses if not 0 <= address - RAM_ON_THE_BUS < RAM_SIZE} <= {0}


@pytest.mark.full
@pytest.mark.minutes(4)
def test_a_device_commits_an_update_on_nvme(machines, card_with, release):
    device = machines(card_with(release("2")), Board.NVME)
    device.boot()
    device.expect_release("2")
    assert device.run("realpath", "/run/abupdate/partitions/esp").output.startswith("/dev/nvme0n1p")
