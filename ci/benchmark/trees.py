"""The pairs of trees to measure. Those from Debian's archive are kept, by day."""

import os
import random
import re
import shutil
import stat
import time
from collections.abc import Callable
from pathlib import Path

from abupdate import progress
from abupdate.build.mkosi import builder, workspace
from abupdate.host import binfmt, cache, tools
from abupdate.host.logged import run_logged
from abupdate.process import Argument, run
from abupdate.signing import keys
from benchmark.ours import CHECKOUT

_KERNEL = ("boot", "usr/lib/modules", "usr/lib/linux-image-*")


def kept(name: str, make: Callable[[Path], object], *inputs: str | Path) -> Path:
    tree = cache.folder("bench", "trees") / f"{name}-{cache.key(time.strftime('%F'), *inputs)}"
    if not tree.exists():
        for stale in tree.parent.glob(f"{name}-{'?' * 16}"):
            shutil.rmtree(stale)
        progress.say(f"Building the tree {name}")
        shutil.rmtree(draft := tree.with_name("draft"), ignore_errors=True)
        make(draft)
        draft.rename(tree)
    return tree


def fetch(*command: Argument) -> None:
    """Runs one of this machine's package managers, with its mirrors and certificates."""
    run(*command, environment=os.environ)


def _sources(*, security: bool, suite: str = tools.SUITE) -> list[str]:
    lines = tools.read_sources(tools.ensure().tree / "etc/apt/sources.list")
    return [line.replace(tools.SUITE, suite) for line in lines if security or "-security" not in line]


def debian(suite: str, *, security: bool) -> Path:
    """The appliance's packages as plain Debian installs them, with all modules, uncompressed."""
    configuration = (CHECKOUT / "mkosi.images/base/mkosi.conf").read_text()
    packages = re.findall(r"^ +([a-z0-9][^\s#]*)", configuration, re.M)
    if suite == "bookworm":
        packages.remove("systemd-boot-tools")  # it is part of systemd-boot there

    def make(tree: Path) -> None:
        command: list[Argument] = ["unshare", "--mount", "mmdebstrap", "--mode=root", "--variant=essential"]
        command += ["--architectures=arm64", "--skip=check/qemu", f"--include={','.join(packages)}"]
        command += [
            f"--dpkgopt=path-exclude=/usr/share/{name}/*" for name in ("doc", "info", "locale", "man")
        ]
        command += [
            f"--keyring={tools.ensure().tree}{tools.KEYRING}",
            '--aptopt=Acquire::Check-Valid-Until "false"',
        ]
        command += [suite, tree, *_sources(security=security, suite=suite)]
        with cache.slot("build") as slot, binfmt.arm64(tools.ensure(), slot):
            run_logged(
                "mmdebstrap", command, cache.folder("logs") / "bench.log", environment=tools.environment()
            )
        [modules] = tree.glob("usr/lib/modules/*")
        run("find", modules, "-name", "*.ko.xz", "-exec", "xz", "--decompress", "{}", "+")
        run(*tools.ensure().command("depmod", "--basedir", tree, modules.name))
        (tree / f"boot/vmlinuz-{modules.name}").rename(modules / "vmlinuz")
        (tree / f"boot/initrd.img-{modules.name}").unlink(missing_ok=True)
        # Each device makes its own.
        for path in (*tree.glob("etc/ssh/ssh_host_*"), *tree.glob("var/log/*.log")):
            path.unlink()

    return kept(f"{suite}-{'new' if security else 'old'}", make, *packages)


def appliance(key: Path, *, security: bool, extra: str = "") -> Path:
    def make(tree: Path) -> None:
        sources = None
        if not security:
            sources = cache.folder("bench") / "sources.list"
            sources.write_text("\n".join(_sources(security=False)))
        request = builder.Request(
            version="2" if extra else "1.1" if security else "1",
            compatible="appliance",
            output=cache.folder("bench", "output"),
            key=key,
            extra_trees=[CHECKOUT / extra] if extra else [],
            image=False,
            apt_sources=sources,
        )
        builder.build(request)["tree"].rename(tree)
        shutil.rmtree(request.output)

    return kept(
        f"appliance-{'app' if extra else 'new' if security else 'old'}", make, key, *workspace.sources()
    )


def with_kernel_of(old: Path, new: Path, tree: Path) -> Path:
    run("cp", "-al", new, tree)
    for pattern in _KERNEL:
        for folder in tree.glob(pattern):
            shutil.rmtree(folder)
        for folder in old.glob(pattern):
            run("cp", "-al", folder, tree / folder.relative_to(old))
    run("touch", "--reference", new / "usr/lib", tree / "usr/lib")
    return tree


def as_release(source: Path, tree: Path, key: Path) -> Path:
    """A copy with what `apply` needs and the tree lacks, and without device nodes: no image holds them."""
    run("cp", "-aT", "--", source.resolve(), tree)
    for path in tree.rglob("*"):
        if stat.S_IFMT(path.lstat().st_mode) in (stat.S_IFCHR, stat.S_IFBLK):
            path.unlink()
    kernels = [path.parent.name for path in tree.glob("usr/lib/modules/*/vmlinuz")] or ["0"]
    needed = {
        f"usr/lib/modules/{version}/{name}": b"stand-in"
        for version in kernels
        for name in ("vmlinuz", "initrd")
    }
    needed["usr/lib/systemd/systemd"] = b"stand-in"
    needed[f"{keys.TRUSTED_FOLDER}/bench.pub"] = Path(f"{key}.pub").read_bytes()
    for name, content in needed.items():
        if not os.path.lexists(path := tree / name) and path.resolve().is_relative_to(tree):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
            path.chmod(0o755)
            for touched in (path, *path.parents[: name.count("/") + 1]):
                os.utime(touched, (0, 0))
    return tree


def many_files(tree: Path, *, changed: bool, count: int = 130_000, every: int = 3) -> Path:
    """By default ten times the appliance's files, of which a third change, as with a new kernel."""
    for number in range(count):
        path = tree / f"usr/share/package-{number // 2000}/folder-{number // 20}/some-file-{number}.txt"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"file {number}\n" * 20 + "changed" * (changed and number % every == 0))
        os.utime(path, (0, 0))
    return tree


def large_file(tree: Path, *, changed: bool) -> Path:
    """2 GB that compress well. An insertion at a tenth of it moves all the rest."""
    tree.mkdir()
    with (tree / "large").open("wb") as file:
        for number in range(2000):
            file.write(b"inserted" * (changed and number == 200))
            file.write(random.Random(number).randbytes(50_000).hex().encode() * 10)
    return tree


def new_file(tree: Path, *, changed: bool, holes: bool) -> Path:
    """64 MiB of data. With holes, as many zeros follow each 128 KiB."""
    tree.mkdir()
    for number in range(512 * changed):
        with (tree / "new").open("ab") as file:
            file.write(random.Random(number).randbytes(64 * 1024).hex().encode() + bytes(128 * 1024 * holes))
    return tree
