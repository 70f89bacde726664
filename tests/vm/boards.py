"""A built release as each board would see it, by the model of the firmware. Nothing boots."""

import pytest

from abupdate.build.boot import boot_set, kernel
from abupdate.pi import firmware
from abupdate.pi.boards import BOARDS
from trees import put

PI5 = ["pi5", "pi5d0"]
PI4 = ["pi4b", "pi400", "cm4"]
UP_TO_PI4 = [name for name, board in BOARDS.items() if board.chip != "bcm2712"]
# The profiles of each kernel, and the boards that it runs.
KERNELS = {"stable": ([], UP_TO_PI4), "backports": (["pi5"], [*UP_TO_PI4, *PI5])}

each_kernel = pytest.mark.parametrize(("profiles", "names"), KERNELS.values(), ids=KERNELS)


def handover(tree, name):
    """The release's set, as a slot of a card. Only a flashed card has bootcode.bin."""
    folder = tree / boot_set.PATH
    paths = {"config.txt": folder / "config.txt"}
    paths |= {str(path.relative_to(folder / "firmware")): path for path in folder.glob("firmware/**/*.*")}
    paths["slot-@/overlays/README"] = folder / "firmware/slot-@/overlays/README"

    def read(name):
        return b"flashed" if name == "bootcode.bin" else paths[name].read_bytes() if name in paths else None

    return firmware.boot(read, BOARDS[name])


def before_assembly(built, tree, files):
    """Makes `tree` what the build has when it assembles the set. `files` go into its boot/firmware."""
    modules, done = kernel.folder(built), built / boot_set.PATH
    (folder := tree / modules.relative_to(built)).mkdir(parents=True)
    for path in modules.iterdir():
        (folder / path.name).symlink_to(path)
    (tree / f"usr/lib/linux-image-{modules.name}").symlink_to(kernel.device_trees(built))
    stock = {path.name.replace("-@", ""): path.read_bytes() for path in done.glob("firmware/*-@.*")}
    for name, data in {**stock, "bootcode.bin": "flashed", "copyright.txt": ""}.items():
        put(tree / boot_set.STOCK, name, data)
    for name in ("u-boot.bin", "tryboot.efi", "../usr/lib/systemd/boot/efi/systemd-bootaa64.efi"):
        put(tree / "loaders", name, "a loader")
    for name, content in files.items():
        put(tree / "boot/firmware", name, content)
