"""`abupdate build`: running mkosi in the tool tree, then signing what it made."""

import os
import re
import shutil
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from abupdate import progress
from abupdate.build import devkey, lock
from abupdate.build.image import disk_image, layers
from abupdate.build.image.workspace import Settings, Workspace
from abupdate.build.lock import Lock
from abupdate.errors import Code, Error
from abupdate.host import binfmt, cache, loaders, tools
from abupdate.process import run
from abupdate.release import envelope
from abupdate.release.version import check_name
from abupdate.signing import keys, signers
from abupdate.tree import scan

_SUFFIXES = {
    "bundle": ".abu",
    "sbom": ".cdx.json",
    "image": ".img.zst",
    "block_map": ".img.bmap",
    "raw_image": ".img",
}
_BLOCK_LIFETIME = 30 * 86400


@dataclass(frozen=True, kw_only=True)
class Request:
    """What is left empty is the project's to say. Without a project, the reference appliance is built."""

    output: Path
    project: Path | None = None
    version: str = ""
    compatible: str = ""
    strategy: str = ""
    profiles: Sequence[str] = ()
    key: str | Path | None = None
    trust: Sequence[Path] = ()
    extra_trees: Sequence[Path] = ()
    sizes: Mapping[str, int] = field(default_factory=dict)
    image: bool = True
    refresh: bool = False
    locked: bool = False
    apt_sources: Path | None = None


def project_in(folder: Path) -> Path | None:
    is_checkout = (folder / "updater/abupdate").is_dir()
    return folder if (folder / "mkosi.conf").is_file() and not is_checkout else None


def build(request: Request) -> dict[str, Path]:
    """Returns the files made. The tree lies in the cache, until the next build."""
    _check(request)
    trusted = list(map(keys.load_public, request.trust))
    key = signers.load(request.key) if request.key else None
    tree = tools.ensure(request.apt_sources)
    with cache.locked("build"), binfmt.arm64(tree):
        work = Workspace(request.project, tree)
        settings = work.settings([*request.profiles, *([] if request.project else ["example"])])
        request = replace(
            request,
            version=check_name("version", request.version or settings["ImageVersion"]),
            compatible=check_name("compatible name", request.compatible or settings["ImageId"]),
        )
        _warn_of_order(request.version)
        if not key:
            key = devkey.ensure(Path.cwd())
            _give_to_caller(devkey.PATH.parent, *devkey.PATH.parent.iterdir())
        if not request.output.is_dir():
            request.output.mkdir(parents=True)
            _give_to_caller(request.output)
        progress.say(f"Building release {request.version}; the log is {work.log}")
        before = lock.load(work.project, request.compatible)
        after = _make(work, settings, request, before, [keys.public_of(key), *trusted])
        if request.project and after != before:
            _update_lock(request.project, request, before, after)
        files = _deliver(work.folder / "output", request, key)
    _expire_blocks()
    if not request.key:
        devkey.warn()
    return files


def _check(request: Request) -> None:
    """What can be told before any tool is installed."""
    check_name("version", request.version or "1")
    check_name("compatible name", request.compatible or "a")
    disk_image.Sizes.of(request.sizes)
    for extra in request.extra_trees:
        if not extra.is_dir():
            raise Error(
                f"the extra tree {extra} is not a folder", hint="Check the path.", code=Code.NOT_FOUND
            )
    if request.locked and not (request.project and (request.project / lock.FILE).exists()):
        raise Error(
            f"there is no {lock.FILE}",
            hint="Build once without --locked, and commit it.",
            code=Code.LOCK_MISMATCH,
        )


def _warn_of_order(version: str) -> None:
    if match := re.fullmatch(r"(.*?[0-9])[._+-]?((?:alpha|beta|dev|pre|rc|snapshot).*)", version, re.I):
        final, mark = match.groups()
        progress.warn(
            f"{version} sorts after {final}, so devices would refuse {final} as older; write {final}~{mark}"
        )


def _make(work: Workspace, settings: Settings, request: Request, old: Lock, trusted: list[bytes]) -> Lock:
    """The steps inside mkosi read the lock from the kit, and add to it there."""
    pinned = replace(old, base={}, added={}) if request.refresh else old
    lock.save(work.kit, request.compatible, pinned)
    shutil.copytree(loaders.ensure(loaders.PI, request.apt_sources), work.kit / "loaders")
    base = layers.base(work, settings, pinned.base_pins(), refresh=request.refresh)

    (folder := work.folder / "keys").mkdir()
    for public in trusted:
        (folder / f"{keys.fingerprint(public)}.pub").write_bytes(keys.encode_public(public))
    run("chmod", "-R", "u=rwX,go=rX", folder)
    extras = [*settings["ExtraTrees"], *({"Source": path} for path in request.extra_trees)]
    extras = [{"Source": folder, "Target": f"/{keys.TRUSTED_FOLDER}"}, *extras]

    variables: dict[str, object] = {f"SIZE_{name.upper()}": size for name, size in request.sizes.items()}
    variables |= {"IMAGE": int(request.image), "STRATEGY": request.strategy}
    options = work.options(settings["Profiles"])
    # mkosi reads the last three again from their full paths, which it would split at a comma.
    for option, trees in {
        "extra-tree": extras,
        "sandbox-tree": settings["SandboxTrees"],
        "package-directory": [{"Source": path} for path in settings["PackageDirectories"]],
        "volatile-package-directory": [{"Source": path} for path in settings["VolatilePackageDirectories"]],
    }.items():
        options += [f"--{option}={tree}" for tree in ("", *_copies(trees, work.folder / option))]
    for package in work.folder.glob("package-directory/*/*/*"):
        os.utime(package, (0, 0), follow_symlinks=False)  # a new date would cost the cached layer
    options += [f"--environment=ABUPDATE_{name}={value}" for name, value in variables.items() if value != ""]
    more = {
        "output-directory": work.folder / "output",
        "finalize-script": work.kit / "mkosi.finalize",
        "image-id": request.compatible,
        "image-version": request.version,
    }
    layer = layers.Layer(work, settings, base, pinned, refresh=request.refresh)
    added = layer.build(options, _copies(settings["SkeletonTrees"], work.folder / "skeleton"), more)
    return replace(
        lock.load(work.kit, request.compatible), base=scan.packages(base), added={**pinned.added, **added}
    )


def _copies(trees: list[dict[str, Any]], folder: Path) -> list[str]:
    """A checkout's umask and dates must not reach the release. Returns the copies, as mkosi names trees."""
    names = []
    for number, tree in enumerate(trees):
        source = Path(tree["Source"]).resolve()
        (copy := folder / str(number) / re.sub(r"[^\w.-]", "_", source.name)).parent.mkdir(parents=True)
        run("cp", "-RPT", "--preserve=mode,links", "--", source, copy)
        run("chmod", "-R", "go-w", copy)
        names.append(f"{copy}:{tree['Target']}" if tree.get("Target") else str(copy))
    return names


def _update_lock(project: Path, request: Request, before: Lock, after: Lock) -> None:
    if request.locked:
        if outdated := ", ".join(before.outdated(after)):
            hint = "Build without --locked, and commit the file."
            raise Error(f"{lock.FILE} is out of date, in: {outdated}", hint=hint, code=Code.LOCK_MISMATCH)
        if new := sorted(after.base.keys() - before.base_pins().keys()):
            progress.warn(
                f"this abupdate needs packages that {lock.FILE} does not hold: {', '.join(new)}. "
                "To lock them, build once without --locked"
            )
        return
    changed = ", ".join(name for name, value in vars(after).items() if value != getattr(before, name))
    lock.save(project, request.compatible, after)
    _give_to_caller(project / lock.FILE)
    progress.say(f"Changed {lock.FILE} ({changed}); commit it")


def _deliver(built: Path, request: Request, key: keys.Signer) -> dict[str, Path]:
    stem = f"{request.compatible}_{request.version}"
    envelope.add_signature(built / f"{stem}.abu", key)
    files = {}
    for name, suffix in _SUFFIXES.items():
        target = request.output / (stem + suffix)
        if (built / target.name).exists():
            run("mv", "-fT", "--", built / target.name, target)  # unlike shutil, it keeps holes
            _give_to_caller(target)
            files[name] = target
        else:
            target.unlink(missing_ok=True)  # an image from an earlier build would not match the bundle
    return {**files, "tree": built / "tree"}


def _give_to_caller(*paths: Path) -> None:
    if "SUDO_UID" in os.environ and "SUDO_GID" in os.environ:
        for path in paths:
            os.chown(path, int(os.environ["SUDO_UID"]), int(os.environ["SUDO_GID"]), follow_symlinks=False)


def _expire_blocks() -> None:
    for path in cache.folder("blocks").iterdir():
        if path.stat().st_mtime < time.time() - _BLOCK_LIFETIME:
            path.unlink(missing_ok=True)
