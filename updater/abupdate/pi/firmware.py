"""What the firmware loads and hands to the kernel, after Raspberry Pi's documentation.

It is a model. It leaves out HATs' EEPROMs, autoboot.txt, and the memory size, addresses and serial
number that the firmware writes into the tree.
"""

from dataclasses import dataclass

from abupdate.errors import Code, Error
from abupdate.pi import config
from abupdate.pi.boards import PiBoard
from abupdate.pi.config import Line, Problem, Read
from abupdate.pi.directives import Merger
from abupdate.pi.fdt import Tree

_SD_CARD = 1
_CAPABILITIES = 0x7F  # bit 3 is tryboot


class DoesNotBoot(Error):
    """The real firmware would stop here, and blink its LED."""

    code = Code.VM_FAILED


@dataclass(frozen=True)
class Handover:
    kernel: bytes
    tree: Tree
    problems: list[Problem]
    lines: list[Line]  # all that applied
    switched_on: dict[str, Line]  # the path of each node that a line has added or enabled


def boot(
    read: Read, board: PiBoard, *, tryboot: bool = False, wired: bool = False, strict: bool = True
) -> Handover:
    """`read` gives a file of the firmware partition by its path, or None.

    With `tryboot`, tryboot.txt is read instead of config.txt. If it is missing, no settings apply.
    `wired` is the answer to the filters that ask about pins, a monitor or a serial number.
    Whether upstream_kernel counts when the firmware tests os_prefix is not documented. With `strict`, it
    does not.
    """
    problems: list[Problem] = []
    sections = config.Sections(board, tryboot=tryboot, wired=wired)
    lines = list(config.lines(read, "tryboot.txt" if tryboot else "config.txt", sections, problems))
    settings = {line.name: line.value for line in lines}
    _start(read, board, settings)
    prefix, kernel, tree = _load_system(read, board, settings, strict=strict)

    overlay_prefix = settings.get("overlay_prefix", "overlays/")
    shared = read(_path(prefix, f"{overlay_prefix}README")) is None
    merger = Merger(
        tree, board, lambda name: read(_path("" if shared else prefix, overlay_prefix + name)), problems
    )
    if board.d0:
        merger.follow(Line("the firmware", 0, "dtoverlay=bcm2712d0"))
        merger.close()
    for line in lines:
        merger.follow(line)
    merger.close()

    chosen = merger.tree.create("/chosen")
    chosen.set("os_prefix", prefix)
    chosen.set("overlay_prefix", overlay_prefix)
    bootloader = chosen.add("bootloader")
    bootloader.set("boot-mode", _SD_CARD)
    bootloader.set("partition", 1)
    bootloader.set("tryboot", int(tryboot))
    if board.chip != "bcm2835":
        bootloader.set("capabilities", _CAPABILITIES)
    return Handover(kernel, merger.tree, problems, lines, merger.switched_on)


def start_files(board: PiBoard, settings: dict[str, str]) -> tuple[str, str]:
    """The firmware proper and its fixup file. A Pi 5 has both in its EEPROM, and loads neither."""
    variant = ""
    if _is_set(settings, "start_debug"):
        variant = "db"
    elif _is_set(settings, "start_x"):
        variant = "x"
    elif cuts_down(settings.get("gpu_mem", "")):
        variant = "cd"
    suffix = f"_{variant}".rstrip("_") if board.chip == "bcm2835" else f"4{variant}"
    return settings.get("start_file", f"start{suffix}.elf"), settings.get("fixup_file", f"fixup{suffix}.dat")


def cuts_down(gpu_mem: str) -> bool:
    """Whether that is too little for the full firmware."""
    megabytes = config.integer(gpu_mem)
    return megabytes is not None and megabytes < 32


def is_cut_down(start_file: str) -> bool:
    return start_file.lower().endswith(("cd.elf", "cd.dat"))


def _is_set(settings: dict[str, str], name: str) -> bool:
    return bool(config.integer(settings.get(name, "0")))


def _path(prefix: str, name: str) -> str:
    return (name if name.startswith("/") else prefix + name).lstrip("/")


def _start(read: Read, board: PiBoard, settings: dict[str, str]) -> None:
    if board.chip == "bcm2712":
        return
    if is_cut_down(settings.get("start_file", "")):
        raise DoesNotBoot("start_file cannot choose the cut-down firmware")
    start, fixup = (name.lstrip("/") for name in start_files(board, settings))
    for name in ["bootcode.bin", start, fixup] if board.chip == "bcm2835" else [start, fixup]:
        if not read(name):
            raise DoesNotBoot(f"the firmware partition has no {name}")
    if not (read(start) or b"").startswith(b"\x7fELF"):
        raise DoesNotBoot(f"{start} is not firmware")


def _load_system(
    read: Read, board: PiBoard, settings: dict[str, str], *, strict: bool
) -> tuple[str, bytes, Tree]:
    """Returns the prefix that holds both the kernel and the tree, and those two."""
    upstream = _is_set(settings, "upstream_kernel")
    wide = _is_set({"arm_64bit": str(int(board.chip != "bcm2835")), **settings}, "arm_64bit")
    kernels = ["kernel8.img" if wide else "kernel7.img"]
    if board.chip == "bcm2712":
        kernels.insert(0, "kernel_2712.img")
    trees = [f"{name}.dtb" for name in ([board.upstream_tree, board.tree] if upstream else [board.tree])]
    kernels = [settings["kernel"]] if "kernel" in settings else kernels
    trees = [settings["device_tree"]] if "device_tree" in settings else trees

    for prefix in (settings.get("os_prefix", "upstream/" if upstream else ""), ""):
        kernel, tree = (
            next(filter(None, (read(_path(prefix, name)) for name in names if name)), None)
            for names in (kernels, trees)
        )
        tested = settings.get("device_tree", f"{board.tree}.dtb")
        if kernel and tree and (not (strict and prefix) or read(_path(prefix, tested))):
            try:
                return prefix, kernel, Tree.decode(tree)
            except ValueError as error:
                raise DoesNotBoot(f"{prefix}{trees[0]} is {error}") from None
    raise DoesNotBoot(f"the firmware finds no {' or '.join(dict.fromkeys(trees if kernel else kernels))}")
