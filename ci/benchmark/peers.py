"""Other ways to get from one tree to another, as Debian 13 has them."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from abupdate.disk.initrd import SYSTEM_OPTIONS
from abupdate.host import cache
from abupdate.process import Argument, output, run
from benchmark import meter, trees
from benchmark.meter import Figures

PACKAGES = ("casync", "ostree", "rsync", "time", "xdelta3")
_HDIFFPATCH = "hdiffpatch==2.6.0"
_DISK_SIZE = 4 * 1024**3  # as the system partition


@contextmanager
def mounted_btrfs(image: Path) -> Iterator[tuple[Path, Path]]:
    """Makes an image if need be, and mounts it as a system partition. Gives the folder and the device."""
    if not image.exists():
        image.touch()
        os.truncate(image, _DISK_SIZE)
        run("mkfs.btrfs", "--quiet", "--nodiscard", "--sectorsize=4096", image)
    (folder := image.with_suffix(".mnt")).mkdir(exist_ok=True)
    run("mount", "--no-mtab", "-o", f"loop,{SYSTEM_OPTIONS}", image, folder)
    try:
        yield folder, Path(output("findmnt", "-nvo", "SOURCE", folder))
    finally:
        run("umount", "--no-mtab", folder)


def _install(image: Path, runs: int, commands: Callable[[Path], list[list[Argument]]]) -> Figures:
    """Runs the commands for a mount point, and a sync, on copies of a disk."""
    results: list[Figures] = []
    for _ in range(runs):
        with meter.copy_of(image) as copy, mounted_btrfs(copy) as (folder, device):
            before = meter.traffic(device)[1]
            steps = commands(folder)
            steps.append(["sync", "-f", folder])
            cpu = meter.cpu_of_children()
            times, memory = zip(*(meter.timed(*step) for step in steps), strict=True)
            results.append(
                {
                    "written": meter.traffic(device)[1] - before,
                    "seconds": sum(times),
                    "cpu": meter.cpu_of_children() - cpu,
                    "memory": max(memory),
                }
            )
    return meter.median(results)


def ostree(old: Path, new: Path, work: Path, runs: int) -> Figures:
    repository, delta = f"--repo={work / 'repository'}", work / "delta"
    run("ostree", "init", repository, "--mode=bare")
    commits = [
        output("ostree", "commit", repository, "--fsync=false", f"--branch={name}", f"--tree=dir={tree}")
        for name, tree in (("old", old), ("new", new))
    ]
    # With every object inside, since a large one would otherwise be fetched whole and apart.
    options = ["--from=old", "--to=new", "--inline", "--min-fallback-size=0", f"--filename={delta}"]
    making, _ = meter.timed("ostree", "static-delta", "generate", repository, *options)
    with mounted_btrfs(work / "disk") as (folder, _):
        run("ostree", "init", f"--repo={folder}/repository", "--mode=bare")
        run(
            "ostree",
            "pull-local",
            f"--repo={folder}/repository",
            "--disable-fsync",
            work / "repository",
            "old",
        )
        run("ostree", "checkout", f"--repo={folder}/repository", "-H", "old", folder / "old")

    def install(folder: Path) -> list[list[Argument]]:
        return [
            ["ostree", "static-delta", "apply-offline", f"--repo={folder}/repository", delta],
            ["ostree", "checkout", f"--repo={folder}/repository", "-H", commits[1], folder / "new"],
        ]

    return {"download": delta.stat().st_size, "making": making, **_install(work / "disk", runs, install)}


def btrfs(old: Path, new: Path, work: Path, runs: int) -> Figures:
    """The new snapshot is the old one changed in place, which gives the smallest stream."""
    with mounted_btrfs(work / "sender") as (folder, _):
        run("btrfs", "subvolume", "create", folder / "tree")
        for name, tree in (("old", old), ("new", new)):
            options = ["-aHAX", "--numeric-ids", "--checksum", "--delete", "--inplace", "--no-whole-file"]
            run("rsync", *options, f"{tree}/", folder / "tree")
            run("btrfs", "subvolume", "snapshot", "-r", folder / "tree", folder / name)
        run("btrfs", "send", "-f", work / "old.stream", folder / "old")
        run("btrfs", "send", "-f", work / "new.stream", "-p", folder / "old", folder / "new")
    with mounted_btrfs(work / "disk") as (folder, _):
        run("btrfs", "receive", "-f", work / "old.stream", folder)
    run("zstd", "-19", "-T0", work / "new.stream")
    costs = _install(
        work / "disk", runs, lambda folder: [["btrfs", "receive", "-f", work / "new.stream", folder]]
    )
    return {"download": (work / "new.stream.zst").stat().st_size, **costs}


def casync(old: Path, new: Path, work: Path, runs: int) -> Figures:
    """The new index, and the chunks that the old one does not have."""
    seen: set[Path] = set()
    for tree in (old, new):
        before = seen
        run("casync", "make", "--with=unix", f"--store={work / 'store'}", work / "index.caidx", tree)
        seen = set(work.glob("store/*/*"))
    files = [work / "index.caidx", *seen - before]
    return {"download": sum(file.stat().st_size for file in files), "requests": len(files)}


def _tar(old: Path, new: Path, work: Path) -> None:
    for name, tree in (("old", old), ("new", new)):
        run(
            "tar",
            "--create",
            "--sort=name",
            "--numeric-owner",
            "--xattrs",
            "-f",
            work / name,
            "-C",
            tree,
            ".",
        )


def xdelta3(old: Path, new: Path, work: Path, runs: int) -> Figures:
    _tar(old, new, work)
    window = min(max((work / "old").stat().st_size, 1 << 20), 1 << 30)
    run("xdelta3", "-e", "-9", "-B", str(window), "-s", work / "old", work / "new", work / "delta")
    return {"download": (work / "delta").stat().st_size}


def zstd(old: Path, new: Path, work: Path, runs: int) -> Figures:
    _tar(old, new, work)
    run("zstd", "-19", "--long=31", "--patch-from", work / "old", work / "new", "-o", work / "delta")
    return {"download": (work / "delta").stat().st_size}


def install_hdiffpatch() -> None:
    """Debian does not have it."""
    if not (folder := cache.folder("bench") / _HDIFFPATCH).exists():
        options = ["--quiet", "--only-binary=:all:", "--python-version=3.13", "--target", str(folder)]
        trees.fetch("python3", "-m", "pip", "install", *options, _HDIFFPATCH)


def hdiffpatch(old: Path, new: Path, work: Path, runs: int) -> Figures:
    _tar(old, new, work)
    script = "import hdiffpatch, sys; tars = (open(name, 'rb').read() for name in sys.argv[1:]); "
    script += "print(len(hdiffpatch.diff(*tars, compression='lzma2')))"
    python = ["env", f"PYTHONPATH={cache.folder('bench') / _HDIFFPATCH}", "python3", "-c", script]
    return {"download": int(output(*python, work / "old", work / "new"))}


ALL = {
    "OSTree": ostree,
    "HDiffPatch": hdiffpatch,
    "zstd": zstd,
    "btrfs send": btrfs,
    "casync": casync,
    "xdelta3": xdelta3,
}
FOR_APPS = ["OSTree", "HDiffPatch", "zstd"]
FOR_SYSTEMS = [name for name in ALL if name != "zstd"]  # which takes too long on such trees
