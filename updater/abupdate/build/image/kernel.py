"""Where a release's kernel lies, whether it is Debian's or a maker's own."""

import gzip
from pathlib import Path

from abupdate.errors import Code, Error


def folder(tree: Path) -> Path:
    """That of its modules, which also holds the kernel itself."""
    kernels = sorted(tree.glob("usr/lib/modules/*/vmlinuz"))
    if len(kernels) != 1:
        raise Error(
            f"a release needs one kernel, and this has {len(kernels)}",
            hint="To replace Debian's, add the profile own-kernel.",
            code=Code.BAD_PROJECT,
        )
    return kernels[0].parent


def device_trees(tree: Path) -> Path:
    """The folder that holds broadcom/, and overlays/ if the kernel has any."""
    modules = folder(tree)
    return modules / "dtb" if (modules / "dtb").is_dir() else tree / f"usr/lib/linux-image-{modules.name}"


def unpack(tree: Path) -> None:
    """Raspberry Pi packs its kernel with gzip, which only its firmware undoes."""
    file = folder(tree) / "vmlinuz"
    if (data := file.read_bytes()).startswith(b"\x1f\x8b"):
        file.write_bytes(data := gzip.decompress(data))
    if not data.startswith(b"MZ"):
        raise Error(
            f"the kernel {file.parent.name} is no EFI program",
            hint="Build it with CONFIG_EFI=y.",
            code=Code.BAD_PROJECT,
        )
