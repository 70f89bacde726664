"""The machines that QEMU can play."""

from enum import Enum
from pathlib import Path

from abupdate import parsing
from abupdate.errors import Code, Error
from abupdate.host import loaders
from abupdate.host.tools import Tools
from abupdate.process import run
from abupdate.vm.firmware import Firmware
from abupdate.vm.qemu import escaped


class Board(Enum):
    VIRT = "virt"  # with U-Boot
    NVME = "nvme"  # likewise, with an NVMe disk behind a PCIe bridge, as on a CM4
    EDK2 = "edk2"  # the same machine, with EDK2's UEFI
    RASPI3B = "raspi3b"  # with the image's own boot set, loaded by a model of the firmware; it has no network
    RASPI4B = "raspi4b"  # likewise
    MULTIPATH = "multipath"  # two SCSI paths to the disk; EDK2, since U-Boot cannot boot from them

    @property
    def paths(self) -> int:
        return 2 if self is Board.MULTIPATH else 0

    @property
    def is_pi(self) -> bool:
        return self in (Board.RASPI3B, Board.RASPI4B)


_DISKS = {
    Board.MULTIPATH: [],  # Storage has them
    Board.NVME: ["pcie-root-port,id=bridge", "nvme,bus=bridge,serial=card,drive=disk"],
}


def fittings(board: Board, memory: str | None, cpus: int, *, display: bool) -> list[str]:
    """The arguments for what a test may choose."""
    if board.is_pi:
        if memory or display or cpus != 1:
            hint = "Use Board.VIRT for that."
            raise Error(
                f"{board.value} has fixed memory and cores, and no display", hint=hint, code=Code.VM_FAILED
            )
        return []
    try:
        megabytes = parsing.size(memory or "512M") >> 20
    except ValueError as error:
        raise Error(f"the memory must be {error}", code=Code.INVALID_ARGUMENT) from None
    if megabytes < 256:
        raise Error(f"{memory} is too little memory", hint="Give at least 256M.", code=Code.INVALID_ARGUMENT)
    if not 1 <= cpus <= 8:
        raise Error("the machine can have 1 to 8 cores", code=Code.INVALID_ARGUMENT)
    screen = (
        ["virtio-gpu-pci,xres=800,yres=480", "virtio-keyboard-pci", "virtio-tablet-pci"] if display else []
    )
    return ["-m", str(megabytes), "-smp", str(cpus), *(word for name in screen for word in ("-device", name))]


def arguments(board: Board, tools: Tools, work: Path, pi: Firmware) -> list[str]:
    """They use the block node "disk", the network "net", and the chardevs "console" and "agent"."""
    if board.is_pi:
        return _pi(board, pi)
    firmware = (
        ["-bios", str(loaders.ensure(loaders.VIRT) / "u-boot.bin")]
        if board in (Board.VIRT, Board.NVME)
        else _edk2(tools, work)
    )
    return [
        # With no source of randomness there is no KASLR. That would force page table isolation on,
        # which makes QEMU flush its TLB at every system call, and a boot take half as long again.
        *("-machine", "virt,dtb-randomness=off", "-cpu", "cortex-a72", *firmware),
        *("-serial", "chardev:console"),
        *(
            word
            for device in _DISKS.get(board, ["virtio-blk-pci,drive=disk"])
            for word in ("-device", device)
        ),
        *("-device", "virtio-net-pci,netdev=net,romfile="),
        *("-device", "virtio-serial-pci", "-device", "virtserialport,chardev=agent"),
        *("-device", "i6300esb"),
    ]


def _edk2(tools: Tools, work: Path) -> list[str]:
    variables = work / "edk2-variables.fd"
    if not variables.exists():
        run("cp", "--sparse=always", tools.tree / "usr/share/AAVMF/AAVMF_VARS.fd", variables)
    return [
        *("-drive", "if=pflash,format=raw,readonly=on,file=/usr/share/AAVMF/AAVMF_CODE.fd"),
        *("-drive", f"if=pflash,format=raw,file={escaped(variables)}"),
        *("-boot", "menu=on,splash-time=0"),
    ]


def _pi(board: Board, pi: Firmware) -> list[str]:
    return [
        *("-machine", board.value, "-accel", "tcg,thread=single", *pi.arguments()),
        *("-global", "bcm283x-base.enabled-cpus=1"),  # the others would spin, and take its time
        *("-serial", "chardev:agent", "-serial", "chardev:console"),
        *("-device", "sd-card,drive=disk"),
    ]
