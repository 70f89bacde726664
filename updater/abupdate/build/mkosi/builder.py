"""`abupdate build`: running mkosi in the tool tree, then signing what it made."""

import shutil
import time
from dataclasses import replace
from pathlib import Path

from abupdate import progress
from abupdate.build.compose import model
from abupdate.build.containers import fetch
from abupdate.build.mkosi import choices, composed, layers, module_requests, vendor
from abupdate.build.mkosi.choices import Choices
from abupdate.build.mkosi.choices import Request as Request
from abupdate.build.mkosi.results import Results
from abupdate.build.mkosi.workspace import Workspace
from abupdate.build.project import builds, dates, devkey, lock, versions
from abupdate.build.project.inputs import Inputs
from abupdate.build.project.lock import Lock
from abupdate.build.project.settings import Settings
from abupdate.errors import Code, Error
from abupdate.host import binfmt, cache, caller, loaders, pi_firmware
from abupdate.host.archive import Archive
from abupdate.process import run
from abupdate.release import record
from abupdate.signing import keys, signers
from abupdate.tree import scan

_LIFETIME = 30 * 86400  # of a compressed block or a container image that no build has used


def project_in(folder: Path) -> Path | None:
    is_checkout = (folder / "updater/abupdate").is_dir()
    if not (folder / "mkosi.conf").exists() and (file := model.find(folder)):
        hint = "Make it one with 'abupdate init .'."
        raise Error(f"this folder has a {file.name}, but is no project yet", hint=hint, code=Code.BAD_PROJECT)
    return folder if (folder / "mkosi.conf").is_file() and not is_checkout else None


def build(request: Request) -> dict[str, Path]:
    """Returns the files made. The tree lies in the cache, until the next build."""
    if request.tag:
        request = replace(request, version=versions.of_tag(request.tag))
    request.check()
    for path in request.trust:
        keys.load_public(path)
    key = signers.load(request.key) if request.key else None
    archive = Archive(request.apt_sources, vendor=request.vendor)
    if request.tag == "":
        request = replace(request, version=versions.of_commit(archive.tools, request.project or Path()))
    # Builds take turns only where they would write the same lock file or record of dates.
    place = cache.key(str((request.project or request.output).resolve()))
    with cache.locked(f"project-{place}"), cache.slot("build") as slot, binfmt.arm64(archive.tools, slot):
        work = Workspace(request.project, archive, slot)
        chosen = choices.make(work, request, keys.public_of(key) if key else None)
        request = replace(request, version=chosen.version, compatible=chosen.compatible)
        files = _build(work, request, chosen, devkey.ensure(Path.cwd()) if chosen.development_key else key)
        _expire()
    if chosen.development_key and not request.save_inputs:
        devkey.warn()
    return files


def _build(work: Workspace, request: Request, chosen: Choices, key: keys.Signer | None) -> dict[str, Path]:
    if not request.output.is_dir():
        request.output.mkdir(parents=True)
        caller.give(request.output)
    progress.say(f"Building release {request.version}; the log is {work.log}")
    progress.say(f"It trusts the keys {', '.join(map(keys.fingerprint, chosen.trusted))}")
    before, settings = lock.load(work.project, request.compatible), chosen.settings
    if (request.vendor or request.save_inputs) and not before.debs:
        hint = "Build once without --locked, and commit the file."
        raise Error(f"{lock.FILE} has no hashes yet", hint=hint, code=Code.LOCK_MISMATCH)
    if request.locked and not dates.load(work.project, request.compatible):
        hint = "Build once without --locked, and commit that file."
        raise Error(f"there is no {dates.FILE} for {request.compatible}", hint=hint, code=Code.LOCK_MISMATCH)
    sources = builds.in_trees(work.project, builds.trees_of(work.project, settings, work.kit))
    hashes = {name: builds.hash_of(path) for name, path in sources.items()}

    after, prepared = _make(work, chosen, request, before)
    if not request.refresh and (changed := before.other_bytes(after)):
        raise Error(
            f"the archive's {changed[0]} does not have the hash that {lock.FILE} holds",
            hint="If you know why it has changed, take it with --refresh.",
            code=Code.LOCK_MISMATCH,
        )
    results = Results(work.folder / "output", request, chosen)
    _check_packages(work.needed, results.tree)
    known = choices.check_built(chosen, request, results.bundle, results.id)
    results.protect_flashed()

    if request.project:
        if after != before:
            _update_lock(request.project, request, before, after)
        choices.remember(request.project, request.compatible, known, locked=request.locked)
    _update_dates(work, request)
    if request.save_inputs:
        vendor.save(request.save_inputs, work, settings, after)
    files = results.deliver(key)
    if request.project:
        made = builds.describe(request.project, settings, work.kit, hashes, prepared)
        _note_for_push(request.project, results.id, made, files["bundle"])
    return files


def _check_packages(needed: list[str], tree: Path) -> None:
    if lost := sorted({name.partition("/")[0] for name in needed} - scan.packages(tree).keys()):
        raise Error(
            f"the release lacks the package {lost[0]}, which one of its profiles needs",
            hint="See whether RemovePackages= or a script removes it.",
            code=Code.BAD_PROJECT,
        )


def _own_files(work: Workspace, chosen: Choices) -> dict[str, object]:
    """The keys and the record, as an extra tree."""
    files = {
        f"{keys.TRUSTED_FOLDER}/{keys.fingerprint(key)}.pub": keys.encode_public(key)
        for key in chosen.trusted
    }
    for name, data in {**files, record.FILE: chosen.record.encode()}.items():
        (path := work.folder / "own" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
    run("chmod", "-R", "u=rwX,go=rX", work.folder / "own")
    return {"Source": work.folder / "own"}


def _make(work: Workspace, chosen: Choices, request: Request, old: Lock) -> tuple[Lock, list[Path]]:
    """Returns the lock, as the steps inside mkosi have added to it, and what prepare scripts have read."""
    settings = chosen.settings
    pinned = old.without_versions() if request.refresh else old
    lock.save(work.kit, request.compatible, pinned)
    options = work.options(settings["Profiles"])
    if settings["SyncScripts"]:  # first, since they may change any file of the project
        work.mkosi(
            [*options, "--build-script="],
            {"format": "none", "cache-only": "always", "output-directory": work.folder / "sync"},
        )

    extras = [*settings["ExtraTrees"], *({"Source": path} for path in request.extra_trees)]
    extras.append(_own_files(work, chosen))
    services = composed.of(work, settings, extras)
    extras += [{"Source": tree} for tree in services.trees] if services else []
    inputs = Inputs(work.folder, work.project, settings, extras, git=work.tools.command("git"))
    digests = old.containers
    if request.vendor:
        options += vendor.use(request.vendor, work)
    if services:
        digests = services.get_images(inputs, pinned.containers, refresh=request.refresh)
    elif "containers" in settings["Profiles"]:
        digests = fetch.fetch_all(
            work.tools, work.project, inputs.extras, pinned.containers, work.kit / "containers"
        )

    variables = {
        **chosen.memory.disk_variables,
        "ABUPDATE_IMAGE": int(request.image),
        "ABUPDATE_DEVELOPMENT": int(bool(chosen.development_key)),
        "ABUPDATE_DATES_AFTER": _lay_out_dates(work, settings, request),
    }
    options += [*inputs.options(), "--sync-script="]
    options += [f"--environment={name}={value}" for name, value in variables.items()]

    u_boot = loaders.source(work.archive, pinned.files("u_boot"), refresh=request.refresh)
    shutil.copytree(loaders.ensure(loaders.PI, work.archive, u_boot), work.kit / "loaders")
    firmware = pi_firmware.choose(work.archive, old.files("pi_firmware"), refresh=request.refresh)
    base = layers.base(work, settings, pinned, firmware, refresh=request.refresh)
    layer = layers.Layer(work, settings, inputs, base, pinned)
    modules = module_requests.Server(
        work.archive, work.folder / "scratch", pinned, refresh=request.refresh, locked=request.locked
    )
    work.listener = modules.hear
    added = layer.build(options, name=request.compatible, version=request.version, refresh=request.refresh)

    made = lock.load(work.folder / "output", request.compatible)
    made = replace(made, base=scan.packages(base), added={**pinned.added, **added}, containers=digests)
    still_pinned = {
        key: file for key, file in pinned.files("debs").items() if key in map("=".join, made.added.items())
    }
    debs = still_pinned | layers.debs_of(base) | layer.debs
    # By the old lock, so that --refresh changes no line for a file that has stayed.
    made = replace(made, debs=old.debs, pi_firmware=old.pi_firmware, u_boot=old.u_boot)
    made = replace(made, kernel_source=old.kernel_source, u_boot_patches=loaders.patches())
    made = made.with_files(debs=debs, pi_firmware=firmware, u_boot=u_boot, kernel_source=modules.files)
    return made, layer.read


def _lay_out_dates(work: Workspace, settings: Settings, request: Request) -> int:
    """Returns the time after which changed files are dated."""
    stamps = dates.load(request.project or request.output, request.compatible)
    dates.save(work.kit, request.compatible, stamps)
    checkout = dates.of_checkout(work.tools, work.project) if stamps and request.project else 0
    return max(int(settings["SourceDateEpoch"]), checkout)


def _update_dates(work: Workspace, request: Request) -> None:
    """Without a project, the record lies beside the releases."""
    folder = request.project or request.output
    stamps = dates.load(work.folder / "output", request.compatible)
    if stamps == dates.load(folder, request.compatible):
        return
    if not request.locked:
        dates.save(folder, request.compatible, stamps)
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
        return
    changed = ", ".join(name for name, value in vars(after).items() if value != getattr(before, name))
    lock.save(project, request.compatible, after)
    caller.give(project / lock.FILE)
    progress.say(f"Changed {lock.FILE} ({changed}); commit it")


def _note_for_push(project: Path, release_id: str, made: builds.Build, bundle: Path) -> None:
    private = devkey.folder(project)
    builds.save(project, release_id, made, bundle)
    caller.give(
        private, private / ".gitignore", project / builds.FOLDER, *(project / builds.FOLDER).iterdir()
    )


def _expire() -> None:
    for path in (*cache.folder("blocks").iterdir(), *cache.folder("containers").iterdir()):
        if path.stat().st_mtime < time.time() - _LIFETIME:
            cache.discard(path) if path.is_dir() else path.unlink(missing_ok=True)
