"""The two programs of the boot chain that abupdate compiles: U-Boot, and the one that asks for tryboot."""

import hashlib
import shutil
from functools import partial
from pathlib import Path

from abupdate import progress
from abupdate.errors import Code, Error
from abupdate.host import cache, indexes, tools
from abupdate.host.archive import Archive
from abupdate.host.indexes import Files
from abupdate.host.logged import run_logged

PI, VIRT = "rpi_arm64", "qemu_arm64"  # U-Boot's names for its configurations

_HERE = Path(__file__).parent


def packages() -> list[str]:
    """Of the compilers' tree."""
    return (_HERE / "packages.txt").read_text().split()


def recipe() -> list[Path]:
    return sorted(path for path in _HERE.iterdir() if path.is_file() and path.suffix != ".py")


def patches() -> dict[str, str]:
    """The hash of each of abupdate's changes to U-Boot."""
    return {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in _HERE.glob("*.patch")}


def _newest(archive: Archive, *, refresh: bool) -> Files:
    sources = [source._replace(components=("main",)) for source in archive.sources]
    with archive.indexes("deb-src", sources, first_choice=not refresh) as lists:
        found = {version: files for _, version, files in indexes.sources(lists, {"u-boot"})}
    if not found:
        raise Error("no archive has U-Boot's source", hint="Use a mirror with sources.", code=Code.NOT_FOUND)
    return found[max(found, key=archive.by_age)]


def source(archive: Archive, pinned: Files, *, refresh: bool = False) -> Files:
    """The files of Debian's source package of U-Boot."""
    return archive.choose("u-boot", pinned, partial(_newest, archive, refresh=refresh), refresh=refresh)


def ensure(target: str, archive: Archive | None = None, files: Files | None = None) -> Path:
    """A folder with u-boot.bin and tryboot.efi, compiled now if the cache lacks them."""
    archive = archive or Archive()
    compilers, files = archive.tree_of(packages()), files or source(archive, {})
    hashes = sorted(file.sha256 for file in files.values())
    folder = cache.folder("loaders") / cache.key(target, compilers.tree.name, *hashes, *recipe())
    with cache.locked(f"loaders-{target}"):
        if not folder.exists():
            progress.say(f"Compiling U-Boot for {target}; this takes a minute or two, and is cached")
            shutil.rmtree(draft := folder.with_suffix(".part"), ignore_errors=True)
            archive.copy_into(draft / "source", files.values())
            command = compilers.command("bash", _HERE / "compile.sh", target, draft, draft / "source")
            log = cache.folder("logs") / f"u-boot-{target}.log"
            run_logged("compiling U-Boot", command, log, environment=tools.environment())
            shutil.rmtree(draft / "source")
            draft.rename(folder)
    return folder
