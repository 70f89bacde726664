"""`abupdate build`: running mkosi in the tool tree, then signing what it made."""

import shutil
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from abupdate import progress
from abupdate.build import devkey, lock, vendor
from abupdate.build.containers import fetch
from abupdate.build.image import disk_image, layers, pi_firmware
from abupdate.build.image.workspace import Workspace
from abupdate.build.lock import Lock
from abupdate.build.project import builds, dates, versions
from abupdate.build.project.inputs import Inputs
from abupdate.build.project.settings import Settings
from abupdate.errors import Code, Error
from abupdate.host import binfmt, cache, caller, loaders
from abupdate.host.archive import Archive
from abupdate.process import run
from abupdate.release import envelope
from abupdate.release.bundle import open_bundle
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
_LIFETIME = 30 * 86400  # of a compressed block or a container image that no build has used


@dataclass(frozen=True, kw_only=True)
class Request:
    """What is left empty is the project's to say. Without a project, the reference appliance is built."""

    output: Path
    project: Path | None = None
    version: str = ""
    tag: str | None = None  # in place of the version; empty for a commit that has none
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
    vendor: Path | None = None  # the folder to take all inputs from
    save_inputs: Path | None = None  # the folder to make such a one of


def project_in(folder: Path) -> Path | None:
    is_checkout = (folder / "updater/abupdate").is_dir()
    return folder if (folder / "mkosi.conf").is_file() and not is_checkout else None


def build(request: Request) -> dict[str, Path]:
    """Returns the files made. The tree lies in the cache, until the next build."""
    if request.tag:
        request = replace(request, version=versions.of_tag(request.tag))
    _check(request)
    trusted = list(map(keys.load_public, request.trust))
    key = signers.load(request.key) if request.key else None
    archive = Archive(request.apt_sources, vendor=request.vendor)
    if request.tag == "":
        request = replace(request, version=versions.of_commit(archive.tools, request.project or Path()))
    # Builds take turns only where they would write the same lock file or record of dates.
    place = cache.key(str((request.project or request.output).resolve()))
    with cache.locked(f"project-{place}"), cache.slot("build") as slot, binfmt.arm64(archive.tools, slot):
        work = Workspace(request.project, archive, slot)
        settings = work.settings([*request.profiles, *([] if request.project else ["example"])])
        request = replace(
            request,
            version=check_name("version", request.version or settings["ImageVersion"]),
            compatible=check_name("compatible name", request.compatible or settings["ImageId"]),
        )
        _warn_of_order(request.version)
        if not key:
            key = devkey.ensure(Path.cwd())
            caller.give(devkey.PATH.parent, *devkey.PATH.parent.iterdir())
        if not request.output.is_dir():
            request.output.mkdir(parents=True)
            caller.give(request.output)
        progress.say(f"Building release {request.version}; the log is {work.log}")
        before = lock.load(work.project, request.compatible)
        if (request.vendor or request.save_inputs) and not before.debs:
            hint = "Build once without --locked, and commit the file."
            raise Error(f"{lock.FILE} has no hashes yet", hint=hint, code=Code.LOCK_MISMATCH)
        sources = builds.in_trees(work.project, builds.trees_of(work.project, settings, work.kit))
        hashes = {name: builds.hash_of(path) for name, path in sources.items()}
        after, prepared = _make(work, settings, request, before, [keys.public_of(key), *trusted])
        if not request.refresh and (changed := before.other_bytes(after)):
            raise Error(
                f"the archive's {changed[0]} does not have the hash that {lock.FILE} holds",
                hint="If you know why it has changed, take it with --refresh.",
                code=Code.LOCK_MISMATCH,
            )
        if request.project and after != before:
            _update_lock(request.project, request, before, after)
        _update_dates(work, request)
        if request.save_inputs:
            vendor.save(request.save_inputs, work, settings, after)
        files = _deliver(work.folder / "output", request, key)
        if request.project:
            made = builds.describe(request.project, settings, work.kit, hashes, prepared)
            _remember(request.project, made, files["bundle"])
        _expire()
    if not request.key and not request.save_inputs:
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
    if request.vendor and request.refresh:
        raise Error(
            "--vendor has only the locked versions", hint="Leave out --refresh.", code=Code.INVALID_ARGUMENT
        )
    if request.locked and not (request.project and (request.project / lock.FILE).exists()):
        raise Error(
            f"there is no {lock.FILE}",
            hint="Build once without --locked, and commit it.",
            code=Code.LOCK_MISMATCH,
        )


def _warn_of_order(version: str) -> None:
    if match := versions.PRE_RELEASE.fullmatch(version):
        final, mark = match.groups()
        progress.warn(
            f"{version} sorts after {final}, so devices would refuse {final} as older; write {final}~{mark}"
        )


def _make(
    work: Workspace, settings: Settings, request: Request, old: Lock, trusted: list[bytes]
) -> tuple[Lock, list[Path]]:
    """Returns the lock, as the steps inside mkosi have added to it, and what prepare scripts have read."""
    pinned = old.without_versions() if request.refresh else old
    lock.save(work.kit, request.compatible, pinned)
    options = work.options(settings["Profiles"])
    if settings["SyncScripts"]:  # first, since they may change any file of the project
        work.mkosi(
            [*options, "--build-script="],
            {"format": "none", "cache-only": "always", "output-directory": work.folder / "sync"},
        )

    (folder := work.folder / "keys").mkdir()
    for public in trusted:
        (folder / f"{keys.fingerprint(public)}.pub").write_bytes(keys.encode_public(public))
    run("chmod", "-R", "u=rwX,go=rX", folder)
    extras = [*settings["ExtraTrees"], *({"Source": path} for path in request.extra_trees)]
    extras = [{"Source": folder, "Target": f"/{keys.TRUSTED_FOLDER}"}, *extras]
    inputs = Inputs(work.folder, work.project, settings, extras)
    digests = old.containers
    if request.vendor:
        options += vendor.use(request.vendor, work)
    if "containers" in settings["Profiles"]:
        digests = fetch.fetch_all(
            work.tools, work.project, inputs.extras, pinned.containers, work.kit / "containers"
        )

    variables: dict[str, object] = {f"SIZE_{name.upper()}": size for name, size in request.sizes.items()}
    variables |= {
        "IMAGE": int(request.image),
        "STRATEGY": request.strategy,
        "DEVELOPMENT": int(not request.key),
    }
    variables["DATES_AFTER"] = _lay_out_dates(work, settings, request)
    options += [*inputs.options(), "--sync-script="]
    options += [f"--environment=ABUPDATE_{name}={value}" for name, value in variables.items() if value != ""]

    u_boot = loaders.source(work.archive, pinned.files("u_boot"), refresh=request.refresh)
    shutil.copytree(loaders.ensure(loaders.PI, work.archive, u_boot), work.kit / "loaders")
    firmware = pi_firmware.choose(work.archive, pinned.files("pi_firmware"), refresh=request.refresh)
    base = layers.base(work, settings, pinned, firmware, refresh=request.refresh)
    layer = layers.Layer(work, settings, inputs, base, pinned)
    added = layer.build(options, name=request.compatible, version=request.version, refresh=request.refresh)

    made = lock.load(work.folder / "output", request.compatible)
    made = replace(made, base=scan.packages(base), added={**pinned.added, **added}, containers=digests)
    still_pinned = {
        key: file for key, file in pinned.files("debs").items() if key in map("=".join, made.added.items())
    }
    debs = still_pinned | layers.debs_of(base) | layer.debs
    # By the old lock, so that --refresh changes no line for a file that has stayed.
    made = replace(made, debs=old.debs, pi_firmware=old.pi_firmware, u_boot=old.u_boot)
    return made.with_files(debs=debs, pi_firmware=firmware, u_boot=u_boot), layer.read


def _lay_out_dates(work: Workspace, settings: Settings, request: Request) -> int | str:
    """Returns the time after which changed files are dated, or "" to leave all dates alone."""
    record = dates.load(request.project or request.output, request.compatible)
    if request.locked and not record:
        progress.warn(
            f"without {dates.FILE}, a changed file keeps its date, and a browser may keep its old copy. "
            "Build once without --locked, and commit that file"
        )
        return ""
    dates.save(work.kit, request.compatible, record)
    checkout = dates.of_checkout(work.tools, work.project) if record and request.project else 0
    return max(int(settings["SourceDateEpoch"]), checkout)


def _update_dates(work: Workspace, request: Request) -> None:
    """Without a project, the record lies beside the releases."""
    folder = request.project or request.output
    record = dates.load(work.folder / "output", request.compatible)
    if record == dates.load(folder, request.compatible):
        return
    if not request.locked:
        dates.save(folder, request.compatible, record)
        caller.give(folder / dates.FILE)
        if request.project:
            progress.say(f"Changed {dates.FILE}; commit it")
    elif not dates.of_checkout(work.tools, folder):
        progress.warn(
            f"files have changed since {dates.FILE} was written, and the next build with --locked would give "
            "them the same date. Build from a git checkout, or without --locked"
        )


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
        elif after.debs and not before.debs:
            progress.warn(
                f"{lock.FILE} has no hashes and dates yet, so it builds only while Debian's mirrors have its "
                "versions. To add them, build once without --locked"
            )
        return
    changed = ", ".join(name for name, value in vars(after).items() if value != getattr(before, name))
    lock.save(project, request.compatible, after)
    caller.give(project / lock.FILE)
    progress.say(f"Changed {lock.FILE} ({changed}); commit it")


def _deliver(built: Path, request: Request, key: keys.Signer) -> dict[str, Path]:
    stem = f"{request.compatible}_{request.version}"
    envelope.add_signature(built / f"{stem}.abu", key)
    files = {}
    for name, suffix in _SUFFIXES.items():
        target = request.output / (stem + suffix)
        if (built / target.name).exists():
            run("mv", "-fT", "--", built / target.name, target)  # unlike shutil, it keeps holes
            caller.give(target)
            files[name] = target
        else:
            target.unlink(missing_ok=True)  # an image from an earlier build would not match the bundle
    for path in built.iterdir():  # what the project's scripts have left
        if path.name not in ("tree", lock.FILE, dates.FILE):
            run("cp", "-RPT", "--remove-destination", "--", path, request.output / path.name)
            caller.give(request.output / path.name, *(request.output / path.name).rglob("*"))
    return {**files, "tree": built / "tree"}


def _remember(project: Path, made: builds.Build, bundle: Path) -> None:
    private = devkey.folder(project)
    with open_bundle(str(bundle), None) as opened:
        builds.save(project, opened.header.id, made, bundle)
    caller.give(
        private, private / ".gitignore", project / builds.FOLDER, *(project / builds.FOLDER).iterdir()
    )


def _expire() -> None:
    for path in (*cache.folder("blocks").iterdir(), *cache.folder("containers").iterdir()):
        if path.stat().st_mtime < time.time() - _LIFETIME:
            cache.discard(path) if path.is_dir() else path.unlink(missing_ok=True)
