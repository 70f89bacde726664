"""Running arm64 programs on another kind of machine, as package scripts need."""

import os
import platform
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from abupdate.host import cache
from abupdate.host.tools import Tools
from abupdate.process import run


@contextmanager
def arm64(tools: Tools, slot: str) -> Iterator[None]:
    """Registers the tool tree's QEMU with the kernel, for the time of the block. Needs the build slot."""
    if platform.machine() == "aarch64":
        yield
        return
    with ExitStack() as stack:
        registry = Path("/proc/sys/fs/binfmt_misc")
        if not (registry / "register").exists():
            registry = cache.folder(f"binfmt-{slot}")  # its own, since each build unmounts it
            if not os.path.ismount(registry):
                run("mount", "-t", "binfmt_misc", "binfmt_misc", registry)
            stack.callback(run, "umount", registry, check=False)
        # Builds in other slots or caches must not remove this one's entry. In containers, paths are alike.
        own = cache.folder().stat()
        entry = registry / f"abupdate-{own.st_dev}-{own.st_ino}-{slot}"
        if entry.exists():
            entry.write_text("-1")  # left by a build that was killed
        fields = (tools.tree / "usr/share/qemu/binfmt.d/qemu-aarch64.conf").read_text().strip().split(":")
        # With F the kernel opens the interpreter now, so it is found inside every chroot.
        fields[1], fields[-2], fields[-1] = entry.name, str(tools.tree / "usr/bin/qemu-aarch64"), "OPF"
        (registry / "register").write_text(":".join(fields))
        stack.callback(entry.write_text, "-1")
        yield
