"""What applications do to their folders."""

import itertools
import os
from contextlib import suppress

from cards import fill, sh
from trees import put

DEPTH = 1100  # beyond Python's recursion, and with these names beyond the longest path


def _descend(folder, *, make):
    fd = os.open(folder, os.O_RDONLY)
    for _ in range(DEPTH):
        if make:
            os.mkdir("deeper", dir_fd=fd)
        fd, above = os.open("deeper", os.O_RDONLY, dir_fd=fd), fd
        os.close(above)
    return fd


def deep_tree(folder):
    fd = _descend(folder, make=True)
    os.symlink("the end", "bottom", dir_fd=fd)
    os.close(fd)


def bottom_of(folder):
    fd = _descend(folder, make=False)
    try:
        return os.readlink("bottom", dir_fd=fd)
    finally:
        os.close(fd)


def odd_attributes(folder):
    os.link(put(folder, "sealed/fixed", "fixed"), folder / "twin")
    sh("chattr", "+a", put(folder, "audit.log", "line"))
    sh("chattr", "+i", folder / "twin", folder / "sealed")


def nested_subvolumes(folder):
    (folder / "layers").mkdir()
    for name in ("layers/one", "layers/one/two"):
        sh("btrfs", "subvolume", "create", folder / name)
        put(folder, f"{name}/inside", name)
    sh("btrfs", "property", "set", "-ts", folder / "layers/one", "ro", "true")


def swap_file(folder):
    """It is not switched on, which would touch the host."""
    sh("btrfs", "filesystem", "mkswapfile", "--size=1m", folder / "swap")


ODDITIES = [deep_tree, odd_attributes, nested_subvolumes, swap_file]


def expect_oddities(folder):
    assert bottom_of(folder) == "the end"
    listed = sh("lsattr", "-d", "twin", "sealed", "audit.log", "swap", cwd=folder).stdout.decode()
    assert listed.replace("-", "").split() == ["i", "twin", "i", "sealed", "a", "audit.log", "C", "swap"]
    assert (folder / "twin").samefile(folder / "sealed/fixed")
    assert (folder / "layers/one/two/inside").read_text() == "layers/one/two"
    assert sh("btrfs", "property", "get", "-ts", folder / "layers/one", "ro").stdout == b"ro=true\n"


def fill_with_one_file(folder, spare=0):
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        fill(folder / f"large-{len(os.listdir(folder))}", spare)


def fill_with_tiny_files(folder):
    """Btrfs keeps these in its metadata. Returns how many there was room for."""
    # A large file takes what could become more metadata. Writing a tiny one needs a free block for a moment.
    fill_with_one_file(folder, spare=2 << 20)
    count = 0
    for _ in range(2):
        with suppress(OSError):
            for number in itertools.count(len(os.listdir(folder))):
                (folder / f"tiny-{number}").write_bytes(bytes(1500))
                count += 1
        sh("sync", "-f", folder.parent, check=False)
    return count
