"""The machines that QEMU can play."""

from enum import Enum
from pathlib import Path

from abupdate.disk import table
from abupdate.host import uboot
from abupdate.host.tools import Tools
from abupdate.process import run
from abupdate.vm.qemu import escaped


class Board(Enum):
    VIRT = "virt"  # with U-Boot
    EDK2 = "edk2"  # the same machine, with EDK2's UEFI
    RASPI3B = "raspi3b"  # with the image's own U-Boot and device tree; it has no network
    MULTIPATH = "multipath"  # two SCSI paths to the disk; EDK2, since U-Boot cannot boot from them

    @property
    def paths(self) -> int:
        return 2 if self is Board.MULTIPATH else 0


def arguments(board: Board, tools: Tools, image: Path, work: Path) -> list[str]:
    """They use the block node "disk", the network "net", and the chardevs "console" and "agent"."""
    if board is Board.RASPI3B:
        return _raspi3b(tools, image, work)
    firmware = _uboot(tools, work) if board is Board.VIRT else _edk2(tools, work)
    return [
        # With no source of randomness there is no KASLR. That would force page table isolation on,
        # which makes QEMU flush its TLB at every system call, and a boot take half as long again.
        *("-machine", "virt,dtb-randomness=off", "-cpu", "cortex-a72", "-m", "512", *firmware),
        *("-serial", "chardev:console"),
        *(() if board.paths else ("-device", "virtio-blk-pci,drive=disk")),
        *("-device", "virtio-net-pci,netdev=net,romfile="),
        *("-device", "virtio-serial-pci", "-device", "virtserialport,chardev=agent"),
        *("-device", "i6300esb"),
    ]


def _uboot(tools: Tools, work: Path) -> list[str]:
    binary = work / "u-boot.bin"
    binary.write_bytes(uboot.unattended((tools.tree / "usr/lib/u-boot/qemu_arm64/u-boot.bin").read_bytes()))
    return ["-bios", str(binary)]


def _edk2(tools: Tools, work: Path) -> list[str]:
    variables = work / "edk2-variables.fd"
    if not variables.exists():
        run("cp", "--sparse=always", tools.tree / "usr/share/AAVMF/AAVMF_VARS.fd", variables)
    return [
        *("-drive", "if=pflash,format=raw,readonly=on,file=/usr/share/AAVMF/AAVMF_CODE.fd"),
        *("-drive", f"if=pflash,format=raw,file={escaped(variables)}"),
        *("-boot", "menu=on,splash-time=0"),
    ]


def _raspi3b(tools: Tools, image: Path, work: Path) -> list[str]:
    # QEMU does not run the Pi's firmware, so this loads the two files that the firmware would.
    partition = f"{image}@@{table.read(image, tools.command('sfdisk'))['firmware'].offset}"
    loader, tree = work / "u-boot.bin", work / "bcm2837-rpi-3-b.dtb"
    run(*tools.command("mcopy", "-n", "-i", partition, f"::/{loader.name}", f"::/{tree.name}", work))
    # QEMU's model of the watchdog resets as soon as it is started.
    run(*tools.command("fdtput", "-t", "s", tree, "/soc/watchdog@7e100000", "status", "disabled"))
    # The cores share one thread. With four, Linux starves, and a timeout breaks QEMU's SD controller.
    run(*tools.command("fdtput", "-r", tree, "/cpus/cpu@1", "/cpus/cpu@2", "/cpus/cpu@3"))
    # Without Bluetooth, the first serial port is free for the agent.
    run(*tools.command("fdtput", "-r", tree, "/soc/serial@7e201000/bluetooth"))
    return [
        *("-machine", "raspi3b", "-accel", "tcg,thread=single", "-kernel", str(loader), "-dtb", str(tree)),
        *("-serial", "chardev:agent", "-serial", "chardev:console"),
        *("-device", "sd-card,drive=disk"),
    ]
