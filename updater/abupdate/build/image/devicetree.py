"""Merging a HAT's overlays into a board's device tree, which the release then carries."""

import tempfile
from pathlib import Path

from abupdate import parsing
from abupdate.build.image import base_trees, kernel
from abupdate.errors import Code, Error
from abupdate.process import run

FILE = "usr/lib/abupdate/devicetree"


def _lines(tree: Path) -> list[tuple[int, str]]:
    data = file.read_bytes() if (file := tree / FILE).is_file() else b""
    return [(number, parsing.unquoted(line)) for number, line in parsing.lines(data, f"/{FILE}")]


def is_asked_for(tree: Path) -> bool:
    return bool(_lines(tree))


def merge(tree: Path) -> None:
    """Puts the result beside the kernel, if the tree asks for one."""
    if not is_asked_for(tree):
        return
    (number, board), *overlays = _lines(tree)
    boards = {path.stem: path for path in kernel.device_trees(tree).glob("*/*-rpi-*.dtb")}
    if not (base := boards.get(board.lower().removesuffix(".dtb"))):
        raise Error(
            f"/{FILE}, line {number}: the kernel has no board {board[:60]!r}",
            hint=f"It has: {', '.join(sorted(boards))}.",
            code=Code.BAD_PROJECT,
        )
    (merged := kernel.folder(tree) / "devicetree").write_bytes(base_trees.adapt(base.read_bytes()))
    for at, name in overlays:
        try:
            _lay_over(merged, tree, name)
        except Error as error:
            hint = "Name a .dtbo or a .dtso by its path in the release, and check the labels that it uses."
            raise Error(f"/{FILE}, line {at}: {error}", hint=hint, code=Code.BAD_PROJECT) from None


def _lay_over(merged: Path, tree: Path, name: str) -> None:
    overlay = (tree / name.lstrip("/")).resolve()
    if not overlay.is_relative_to(tree.resolve()) or not overlay.is_file():
        raise Error(f"the release has no file {name[:200]!r}", code=Code.BAD_PROJECT)
    with tempfile.NamedTemporaryFile() as compiled:
        if not overlay.read_bytes().startswith(b"\xd0\x0d\xfe\xed"):
            run("dtc", "--quiet", "--symbols", "-I", "dts", "-O", "dtb", "-o", compiled.name, overlay)
            overlay = Path(compiled.name)
        run("fdtoverlay", "--input", merged, "--output", merged, overlay)
