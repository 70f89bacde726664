"""The boards, as the firmware tells them apart."""

from dataclasses import dataclass


@dataclass(frozen=True)
class PiBoard:
    title: str
    chip: str  # as the overlay map names it
    type: int  # in the revision code
    filters: tuple[str, ...]  # the sections of config.txt that it reads
    tree: str  # as Raspberry Pi's kernel names its device tree
    upstream_tree: str = ""  # and as Linux does, if it has one
    d0: bool = False  # the second stepping of the Pi 5's chip, for which its tree needs an overlay


# fmt: off
BOARDS = {
    "pi3b": PiBoard("Pi 3 B", "bcm2835", 0x08, ("pi3",), "bcm2710-rpi-3-b", "bcm2837-rpi-3-b"),
    "pi3b+": PiBoard(
        "Pi 3 B+", "bcm2835", 0x0D, ("pi3", "pi3+"), "bcm2710-rpi-3-b-plus", "bcm2837-rpi-3-b-plus"),
    "pi3a+": PiBoard(
        "Pi 3 A+", "bcm2835", 0x0E, ("pi3", "pi3+"), "bcm2710-rpi-3-b-plus", "bcm2837-rpi-3-a-plus"),
    "cm3": PiBoard("CM3", "bcm2835", 0x0A, ("pi3", "cm3"), "bcm2710-rpi-cm3", "bcm2837-rpi-cm3-io3"),
    "pi02": PiBoard(
        "Zero 2 W", "bcm2835", 0x12, ("pi0", "pi0w", "pi02"),
        "bcm2710-rpi-zero-2-w", "bcm2837-rpi-zero-2-w"),
    "pi4b": PiBoard("Pi 4 B", "bcm2711", 0x11, ("pi4",), "bcm2711-rpi-4-b", "bcm2711-rpi-4-b"),
    "pi400": PiBoard("Pi 400", "bcm2711", 0x13, ("pi4", "pi400"), "bcm2711-rpi-400", "bcm2711-rpi-400"),
    "cm4": PiBoard("CM4", "bcm2711", 0x14, ("pi4", "cm4"), "bcm2711-rpi-cm4", "bcm2711-rpi-cm4-io"),
    "pi5": PiBoard("Pi 5", "bcm2712", 0x17, ("pi5",), "bcm2712-rpi-5-b", "bcm2712-rpi-5-b"),
    "pi5d0": PiBoard("Pi 5", "bcm2712", 0x17, ("pi5",), "bcm2712-rpi-5-b", "bcm2712-rpi-5-b", d0=True),
    "pi500": PiBoard("Pi 500", "bcm2712", 0x19, ("pi5", "pi500"), "bcm2712-rpi-500"),
    "cm5": PiBoard("CM5", "bcm2712", 0x18, ("pi5", "cm5"), "bcm2712-rpi-cm5-cm5io"),
    "cm5l": PiBoard("CM5 Lite", "bcm2712", 0x1A, ("pi5", "cm5"), "bcm2712-rpi-cm5l-cm5io"),
}
# fmt: on
