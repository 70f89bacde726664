"""A folder with all the inputs of a build: filling it, and building from it."""

import csv
import os
import shutil
import tempfile
import zipfile
from collections import defaultdict
from pathlib import Path

from abupdate import progress
from abupdate.build.compliance import inventory
from abupdate.build.containers import fetch
from abupdate.build.mkosi.workspace import Workspace
from abupdate.build.project.lock import Lock
from abupdate.build.project.settings import Settings
from abupdate.host import archive, caller, loaders, saved_trees, tools
from abupdate.process import run

_CONTAINERS, _WHEELS = "containers", "wheels"


def save(folder: Path, work: Workspace, settings: Settings, lock: Lock) -> None:
    """After a build, which has fetched nearly all of it. What the folder has for other releases stays."""
    progress.say(f"Saving the inputs in {folder}")
    work.archive.copy_into(folder / archive.FILES, lock.all_files())
    for packages in (tools.packages(), loaders.packages(), *work.more_trees):
        saved_trees.save(folder / archive.TREES, packages, work.archive.tree_of(packages), using=work.tools)
    if (fetched := work.kit / "containers").exists():
        digests = {*lock.containers.values(), *fetch.digests_named(fetched)}
        for image in (*map(fetch.cached, digests), *work.built_images):
            shutil.copytree(image, folder / _CONTAINERS / image.name, dirs_exist_ok=True)
    _save_wheels(folder / _WHEELS, work, settings)
    if volatile := settings["VolatilePackages"]:
        progress.warn(f"VolatilePackages= are not locked, so they are not saved: {', '.join(volatile)}")
    caller.give(folder, *folder.rglob("*"))


def use(folder: Path, work: Workspace) -> list[str]:
    """Lays out what apt does not fetch. Returns further options for mkosi."""
    for image in folder.glob(f"{_CONTAINERS}/*"):
        if not (cached := fetch.cached(image.name)).exists():
            shutil.copytree(image, draft := cached.with_suffix(".part"), dirs_exist_ok=True)
            draft.rename(cached)
    (work.kit / _WHEELS).mkdir()
    for wheel in folder.glob(f"{_WHEELS}/*.whl"):
        shutil.copyfile(wheel, work.kit / _WHEELS / wheel.name)
    return ["--environment=PIP_NO_INDEX=1", f"--environment=PIP_FIND_LINKS=/work/abupdate/{_WHEELS}"]


def _hashes(record: str) -> set[tuple[str, ...]]:
    """Of a RECORD's files, less those that pip moves or makes."""
    rows = (row for row in csv.reader(record.splitlines()) if row[1:] and row[1])
    return {(path, sha256) for path, sha256, *_ in rows if ".data/" not in path}


def _save_wheels(folder: Path, work: Workspace, settings: Settings) -> None:
    """Asks pip for the wheel of each package that it has installed, whichever script had it do so."""
    by_platform: dict[tuple[str, ...], list[Path]] = defaultdict(list)
    for info in inventory.installed_by_pip(work.folder / "output/tree"):
        tags = [
            line.split("-")[-1] for line in (info / "WHEEL").read_text().splitlines() if line[:4] == "Tag:"
        ]
        by_platform[tuple(sorted(set(".".join(tags).split("."))))].append(info)
    variables = {**os.environ, **settings["Environment"]}
    environment = tools.environment() | {name: text for name, text in variables.items() if name[:4] == "PIP_"}
    pip = ["pip", "download", "--no-deps", "--no-cache-dir", "--only-binary=:all:", "--python-version=3.13"]
    pip += ["--disable-pip-version-check", "--cert=/etc/ssl/certs/ca-certificates.crt"]

    def download(platforms: tuple[str, ...], infos: list[Path]) -> list[Path]:
        """Returns those whose wheel cannot be had."""
        with tempfile.TemporaryDirectory(dir=work.folder) as draft:
            pins = ["==".join(info.stem.split("-", 1)) for info in infos]
            options = [f"--dest={draft}", *(f"--platform={name}" for name in platforms)]
            run(*work.tools.command(*pip, *options, "--", *pins), environment=environment, check=False)
            lacking = [info for info in infos if not _keep_wheel(info, Path(draft), folder)]
        # One that fails takes the others with it.
        return [lost for info in lacking for lost in download(platforms, [info])] if infos[1:] else lacking

    for platforms, infos in by_platform.items():
        for info in download(platforms, infos):
            progress.warn(
                f"no index has the wheel that {info.stem} was installed from. "
                f"Unless the project has that wheel, put it into {folder}"
            )


def _keep_wheel(info: Path, downloads: Path, folder: Path) -> bool:
    """Only the one that was installed: an index may have another package of that name."""
    installed = _hashes((info / "RECORD").read_text())
    for path in downloads.glob("*.whl"):
        with zipfile.ZipFile(path) as wheel:
            records = [name for name in wheel.namelist() if name == f"{info.name}/RECORD"]
            if records and _hashes(wheel.read(records[0]).decode()) <= installed:
                folder.mkdir(exist_ok=True)
                shutil.copyfile(path, folder / path.name)
                return True
    return False
