"""Gathering a release's licence texts, and the source packages that it was built from."""

import re
import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from abupdate import log, progress
from abupdate.build.compliance import inventory, outdated
from abupdate.build.compliance.inventory import System
from abupdate.build.project.lock import Lock
from abupdate.errors import Code, Error
from abupdate.host import cache, indexes, loaders, modules, pi_firmware
from abupdate.host.archive import Archive
from abupdate.host.indexes import File, Files
from abupdate.host.tools import Source
from abupdate.release.bundle import Bundle
from abupdate.release.extract import extract

Wanted = tuple[str, str]  # a source package's name and version


class Gathered(NamedTuple):
    licences: int  # files
    without_licence: list[str]
    sources: list[str]
    missing: list[str]
    not_gathered: list[str]  # packages whose sources are not in Debian's archives for the release


def _plain(name: str) -> str:
    return re.sub(r"[^\w.+~@-]", "_", name).lstrip(".")


def _save_licences(tree: Path, systems: list[System], folder: Path) -> tuple[int, list[str]]:
    """Returns the number of files, and the packages that have none."""
    lacking = []
    copies = {Path("common-licenses", path.name): path for path in tree.glob("usr/share/common-licenses/*")}
    for system in systems:
        for package in system.packages:
            home = Path(
                _plain(system.container) or "release",
                package.kind,
                _plain(f"{package.name}_{package.version}"),
            )
            for number, path in enumerate(package.notices):
                copies[home / (f"{number}-{path.name}" if home / path.name in copies else path.name)] = path
            if not package.notices:
                lacking.append(f"{package.name} {package.version}")
    count = 0
    for name, path in copies.items():
        if found := inventory.inside(tree, str(path.relative_to(tree))):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(found, folder / name)
            count += 1
    return count, lacking


def _wanted(system: System, lock: Lock) -> dict[Wanted, File | None]:
    """Each source package, with the locked file of a package that was built from it."""
    locked = lock.files("debs") | lock.files("pi_firmware") | lock.files("kernel_source")
    wanted: dict[Wanted, File | None] = {}
    for package in (package for package in system.packages if package.kind == "deb"):
        file = locked.get(f"{package.name}={package.version}")
        if package.name == "u-boot":
            file = next(iter(lock.files("u_boot").values()), None)
        for source in (inventory.source_of(package.fields), *inventory.built_using(package.fields)):
            wanted[source] = wanted.get(source) or file
    return wanted


def _look_up(archive: Archive, sources: Iterable[Source], wanted: Iterable[Wanted]) -> dict[Wanted, Files]:
    asked = set(wanted)
    with archive.indexes_of_any_age("deb-src", sources) as lists:
        offers = indexes.sources(lists, {name for name, _ in asked})
        return {(name, version): files for name, version, files in offers if (name, version) in asked}


def _find(archive: Archive, lock: Lock, wanted: dict[Wanted, File | None]) -> dict[Wanted, Files]:
    """In today's indexes, and then in those of the day on which each package was locked."""
    firmware = pi_firmware.sources(archive) if any(name == pi_firmware.PACKAGE for name, _ in wanted) else []
    found = _look_up(archive, [*outdated.sources_for(archive, lock), *firmware], wanted)
    asked: set[Source] = set()
    for source, file in wanted.items():
        for past in archive.past_sources(file) if file else ():
            if source not in found and past not in asked:
                asked.add(past)
                with log.ignoring("reading a snapshot's index"):
                    found |= _look_up(archive, [past], wanted.keys() - found.keys())
    return found


def _save_recipe(files: Iterable[Path], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for path in files:
        shutil.copyfile(path, folder / path.name)


def _save_sources(archive: Archive, lock: Lock, system: System, folder: Path) -> tuple[list[str], list[str]]:
    """Returns those that were saved, and those that cannot be had."""
    wanted = _wanted(system, lock)
    found = _find(archive, lock, wanted)
    progress.say(f"Fetching {len(found)} source packages")
    fetched = archive.fetch(file for files in found.values() for file in files.values())
    saved, missing = [], []
    for source in sorted(wanted):
        if source in found and all(file in fetched for file in found[source].values()):
            archive.copy_into(folder / _plain("_".join(source)), found[source].values())
            saved.append(" ".join(source))
        else:
            missing.append(" ".join(source))
    # What abupdate adds to a source, and how it compiles it, is part of that source.
    if any(name == "u-boot" for name, _ in wanted):
        _save_recipe(loaders.recipe(), folder / "abupdate-loaders")
    if any(package.name.startswith("linux-source-") and package.place for package in system.packages):
        _save_recipe(modules.recipe(), folder / "abupdate-modules")
    return saved, missing


def gather(bundle: Bundle, folder: Path, archive: Archive | None, lock: Lock) -> Gathered:
    """Without an archive, only the licence texts. The lock has the dates for what Debian has dropped."""
    if bundle.header.base:
        raise Error(
            f"{bundle.source.name} is a delta", hint="Name a full bundle.", code=Code.INVALID_ARGUMENT
        )
    with tempfile.TemporaryDirectory(dir=cache.folder("inputs")) as work:
        extract(bundle, tree := Path(work, "tree"))
        systems = inventory.take(tree)
        count, lacking = _save_licences(tree, systems, folder / "licences")
    saved, missing = _save_sources(archive, lock, systems[0], folder / "sources") if archive else ([], [])
    others = (p for system in systems for p in system.packages if system.container or p.kind != "deb")
    return Gathered(count, lacking, saved, missing, sorted({f"{p.name} {p.version}" for p in others}))
