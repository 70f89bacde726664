"""The two cached layers of packages, abupdate's and the project's, held to the locked versions."""

import json
import os
import re
import shutil
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from abupdate import progress
from abupdate.build.mkosi import native, pool
from abupdate.build.mkosi.workspace import Workspace
from abupdate.build.project import reads
from abupdate.build.project.inputs import Inputs
from abupdate.build.project.lock import FILE, Lock
from abupdate.build.project.settings import Settings
from abupdate.errors import Code, Error
from abupdate.host import archive, cache, expiry, indexes
from abupdate.host.indexes import Files
from abupdate.process import Argument, output, run
from abupdate.tree import scan

Versions = Mapping[str, str]

_BASE = "mkosi.images/base"
_KEPT = 6  # of each kind; each takes 600 MB or more
_CHOICES = ("Repositories", "WithDocs", "WithNetwork", "WithRecommends", "WithTests", "BuildPackages")
_READS, _USED = "reads.json", "variables"  # in a layer's folder
_DEBS = "debs.json"  # there, once it is complete, and in a base's
# mkosi sets these for every script, and the first differs in each build. They count only if they are named.
_AMBIENT = ("IMAGE_VERSION", "IMAGE_ID", "PROFILES", "MKOSI_CONFIG")
_AFTER_THE_LAYER = (
    "build-script",
    "postinst-script",
    "finalize-script",
    "postoutput-script",
    "extra-tree",
    "volatile-package",
    "remove-package",
    "remove-files",
)
_REFRESH = "Take today's versions with --refresh, or name a folder that has the old ones with --vendor."


def _moved(found: Versions, pins: Versions) -> list[str]:
    return [f"{name} {version}" for name, version in pins.items() if found.get(name, version) != version]


def _latest_first(kind: str) -> list[Path]:
    return sorted(cache.folder(kind).iterdir(), key=lambda path: -path.stat().st_mtime)


def _use(folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    os.utime(folder)
    for stale in _latest_first(folder.parent.name)[_KEPT:]:
        shutil.rmtree(stale)


def _sandbox(work: Workspace, name: str, sources: str, pins: Versions, locked: Files) -> Path:
    """apt's settings. It takes a package from the first source that has it, so the locked files lead."""
    folder = work.folder / name
    own = pool.lay_out(folder, work.archive, locked.values())
    # mkosi's own list has Debian's debug archive, which most mirrors lack.
    files = {
        "sources.list.d/00-abupdate.sources": own,
        "sources.list.d/mkosi.sources": "" if work.archive.vendor else sources,
        "preferences.d/abupdate": "".join(
            f"Package: {name}\nPin: version {pattern}\nPin-Priority: {priority}\n\n"
            for name, version in pins.items()
            for pattern, priority in ((version, 1001), ("*", -1))
        ),
    }
    for name, text in files.items():
        (path := folder / "etc/apt" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    return folder


def _check_expiry(work: Workspace, debs: Files, locked: Files, *, refresh: bool) -> None:
    """After mkosi's apt has installed `debs`. Its indexes count only if it has chosen a version."""
    if debs.keys() - locked.keys():
        ours = (source.line("deb") for source in work.archive.sources)
        copies = (
            path for path in work.folder.glob("sandbox-tree/**/*") if path.suffix in (".list", ".sources")
        )
        theirs = (path.read_text(errors="replace") for path in copies if path.is_file())
        expiry.check(work.packages / "lib/apt/lists", (*ours, *theirs), first_choice=not refresh)


def debs_of(folder: Path) -> Files:
    """What a base or a layer was made from."""
    return archive.load(folder / _DEBS)


def _fits(folder: Path, versions: Versions, pins: Versions, locked: Files) -> bool:
    same_bytes = all(locked.get(key, file).sha256 == file.sha256 for key, file in debs_of(folder).items())
    return same_bytes and not _moved(versions, pins)


@contextmanager
def _explained(work: Workspace, pins: Versions, locked: Files) -> Iterator[None]:
    """apt says only that a package has no candidate, or that another cannot be installed."""
    try:
        yield
    except Error as error:
        match = re.search(r"E: Unable to locate package (.+?)(;|$)", str(error))
        if match and match[1] not in pins:
            raise Error(
                f"no archive has the package {match[1]}",
                hint="Check its name in Packages=. Put a comma or a new line between names.",
                code=Code.BAD_PROJECT,
            ) from None
        if ": E: " not in str(error) or "dpkg returned" in str(error):
            raise
        offered = {found[:2] for found in indexes.binaries(work.packages / "lib/apt/lists", pins)}
        if gone := [pin for pin in pins.items() if pin not in offered]:
            named = ", ".join(map(" ".join, gone[:3])) + (f", and {len(gone) - 3} more" if gone[3:] else "")
            cause = f" ({work.archive.cause(file)})" if (file := locked.get("=".join(gone[0]))) else ""
            raise Error(
                f"no archive has what {FILE} holds: {named}{cause}", hint=_REFRESH, code=Code.LOCK_MISMATCH
            ) from None
        raise


def base(work: Workspace, settings: Settings, lock: Lock, firmware: Files, *, refresh: bool) -> Path:
    """A folder with base.tar, and dpkg's list of what is in it."""
    recipe = work.kit / _BASE
    hashes = (file.sha256 for file in firmware.values())
    name = cache.key(work.tools.tree.name, recipe, str(settings["SourceDateEpoch"]), *hashes)

    def cached() -> Path | None:
        pins, locked = lock.base_pins(), lock.files("debs")
        ours = (folder for folder in _latest_first("bases") if folder.name.startswith(name) and not refresh)
        return next((folder for folder in ours if _fits(folder, scan.packages(folder), pins, locked)), None)

    if not (folder := cached()):
        with cache.locked("base"):  # whose holder may be making this very one
            folder = cached() or _install_base(work, settings, lock, firmware, name, refresh=refresh)
    _use(folder)
    return folder


def _install_base(
    work: Workspace, settings: Settings, lock: Lock, firmware: Files, name: str, *, refresh: bool
) -> Path:
    progress.say("Installing Debian; this takes minutes, and is cached")
    pins, locked = lock.base_pins(), lock.files("debs")
    draft = work.folder / "base"
    ours = {key: locked[key] for key in map("=".join, pins.items()) if key in locked}
    sandbox = _sandbox(work, "base-sandbox", work.tools.apt_sources(), pins, ours)
    work.archive.copy_into(sandbox / "opt/abupdate-firmware", firmware.values())
    native.lay_out(work.tools, skeleton := work.folder / "native", sandbox)
    options = {
        **{option: settings[option.title()] for option in ("distribution", "release", "architecture")},
        "source-date-epoch": settings["SourceDateEpoch"],
        "sandbox-tree": sandbox,
        "skeleton-tree": skeleton,
        "output-directory": draft,
        "format": "tar",
        "compress-output": "no",
        "remove-files": "/bin,/lib,/sbin",  # mkosi makes these links again, and fails if they are there
    }
    with _explained(work, pins, locked):
        work.mkosi([f"--directory={work.kit / _BASE}"], options)
    run("tar", "-xf", draft / "base.tar", "-C", draft, "./var/lib/dpkg/status")
    archive.save(draft / _DEBS, debs := pool.used(work.packages, scan.packages(draft), locked))
    _check_expiry(work, debs, locked, refresh=refresh)
    folder = cache.folder("bases") / f"{name}-{cache.key(*sorted(file.sha256 for file in debs.values()))}"
    if not folder.exists():
        draft.rename(folder)
    return folder


class Layer:
    """The project's packages on a base, with what its prepare scripts have done.

    mkosi keeps it, but knows neither of the lock, nor of anything that those scripts have read.
    """

    def __init__(self, work: Workspace, settings: Settings, inputs: Inputs, base: Path, lock: Lock) -> None:
        self._work, self._settings, self._inputs, self._base = work, settings, inputs, base
        self._named = [*settings["Packages"], *settings["BuildPackages"]]
        debs = [
            deb for folder in settings["PackageDirectories"] for deb in sorted(Path(folder).glob("*.deb"))
        ]
        # The project itself says which version these have.
        self._exempt = {name.partition("=")[0] for name in self._named if "=" in name}
        self._exempt |= {output(*work.tools.command("dpkg-deb", "--field", deb, "Package")) for deb in debs}
        self._pins = {name: version for name, version in lock.added.items() if name not in self._exempt}

        self._locked, self._in_base = lock.files("debs"), debs_of(base)
        # Once it is built: what the prepare scripts have read, and the files of its packages.
        self.read: list[Path] = []
        self.debs: Files = {}
        self._scripts = [Path(script) for script in settings["PrepareScripts"]]
        programs = [path for path in map(Path, settings["ExtraSearchPaths"]) if not self._is_ours(path)]
        choices = [settings[name] for name in _CHOICES]
        variables = {
            name: value
            for name, value in settings["Environment"].items()
            if name not in (*_AMBIENT, "TERM") and not name.startswith("ABUPDATE_")
        }
        texts = [base.name, self._named, choices, variables, inputs.below_packages()]
        texts += [
            [script.name for script in self._scripts],
            [tree["Target"] for tree in settings["BuildSources"]],
        ]
        self._name = cache.key(json.dumps(texts, sort_keys=True), *debs, *self._scripts, *programs)

    def _is_ours(self, path: Path) -> bool:
        return path.is_relative_to(self._work.kit)

    def _installed(self, folder: Path) -> dict[str, str]:
        """On top of the base, for the release or for its build scripts."""
        found = {pair for tree in folder.glob("*.cache") for pair in scan.packages(tree).items()}
        return dict(sorted(found - scan.packages(self._base).items()))

    def _versions(self, folder: Path) -> dict[str, str]:
        return {
            name: version for name, version in self._installed(folder).items() if name not in self._exempt
        }

    def _used(self, folder: Path, ambient: Mapping[str, str]) -> str:
        """A hash of those of the variables that a prepare script names, or a file that one has read."""
        texts = [
            path.read_bytes()
            for path in (*self._scripts, *reads.files(folder / _READS, self._inputs.sources))
        ]
        return cache.key(
            *(
                f"{name}={value}"
                for name, value in ambient.items()
                if any(name.encode() in text for text in texts)
            )
        )

    def _cached(self, ambient: Mapping[str, str]) -> Path | None:
        for folder in _latest_first("layers"):
            if (
                folder.name.startswith(self._name)
                and (folder / _DEBS).exists()
                and _fits(folder, self._versions(folder), self._pins, self._locked)
                and reads.holds(folder / _READS, self._inputs.sources)
                and (folder / _USED).read_text() == self._used(folder, ambient)
            ):
                return folder
        return None

    def _prepare(self, folder: Path, options: list[str], more: Mapping[str, object]) -> None:
        """Has mkosi make only the layer, from a view of the sources that records what is read."""
        (view := self._work.folder / "view").mkdir()
        views = [view / str(number) for number in range(len(self._inputs.sources))]
        options = [
            *options,
            *self._inputs.source_options(views),
            *(f"--{name}=" for name in _AFTER_THE_LAYER),
        ]
        more = {**more, "output-directory": self._work.folder / "layer"}
        if self._settings["BuildScripts"]:  # without one, mkosi would leave out what they need
            more |= {"build-script": "/usr/bin/true", "format": "none"}
        watcher: list[Argument] = ["python3", "-B", "-P", "-m", "abupdate.build.mkosi.watcher"]
        watcher += [folder / _READS, view]
        under: list[Argument] = ["unshare", "--mount", "env", f"PYTHONPATH={self._work.kit / 'updater'}"]
        self._work.mkosi(options, more, under=[*under, *watcher, *self._inputs.sources, "--"])

    def build(self, options: list[str], *, name: str, version: str, refresh: bool) -> dict[str, str]:
        """Runs mkosi for the whole release. Returns the versions to lock."""
        backports = {name.partition("/")[0] for name in self._named if name.endswith("-backports")}
        # NAME/trixie-backports ignores pins, so that archive is left out once the package is locked.
        locked_names = {key.partition("=")[0] for key in self._locked}
        sources = self._work.tools.apt_sources(
            self._settings["Repositories"], backports=bool(backports - locked_names)
        )
        # A new package must not raise those of the base, unless it is one that the project asks to be newer.
        held = {} if backports else scan.packages(self._base)
        pins = {name: version for name, version in {**held, **self._pins}.items() if name not in self._exempt}
        trees = ("", self._base / "base.tar", *self._inputs.skeletons)
        options = [*options, *(f"--skeleton-tree={tree}" for tree in trees)]

        whole = json.dumps({**self._settings, "Seed": None, "ImageId": name, "ImageVersion": version})
        ambient = dict(
            zip(_AMBIENT, (version, name, " ".join(self._settings["Profiles"]), whole), strict=True)
        )
        cached = None if refresh else self._cached(ambient)
        _use(folder := cached or cache.folder("layers") / f"{self._name}-{uuid.uuid4().hex[:16]}")
        locked = (
            {} if cached else {key: file for key, file in self._locked.items() if key not in self._in_base}
        )
        sandbox = _sandbox(self._work, "sandbox", sources, pins, locked)
        if self._work.archive.vendor:
            self._inputs.hide_apt_sources(sandbox)
        more = {
            "image-id": name,
            "image-version": version,
            "cache-directory": folder,
            "sandbox-tree": sandbox,
        }
        with _explained(self._work, pins, locked), self._completing(folder):
            if not cached:
                self._start(folder, options, more, ambient)
            ends = {
                "output-directory": self._work.folder / "output",
                "finalize-script": self._work.kit / "mkosi.finalize",
            }
            self._work.mkosi([*options, *self._inputs.source_options()], {**more, **ends})
        self.read, self.debs = reads.files(folder / _READS, self._inputs.originals), debs_of(folder)
        if not cached:
            _check_expiry(self._work, self.debs, self._locked, refresh=refresh)
        if moved := _moved(found := self._versions(folder), self._pins):
            raise Error(
                f"the build did not get what {FILE} holds: {', '.join(moved[:3])}",
                hint=_REFRESH,
                code=Code.LOCK_MISMATCH,
            )
        return found

    @contextmanager
    def _completing(self, folder: Path) -> Iterator[None]:
        """A layer is good once mkosi has saved it, even if a later step of the build fails."""
        try:
            yield
        finally:
            is_made = (folder / _USED).exists() and any(folder.glob("*.manifest"))
            if is_made and not (folder / _DEBS).exists():
                archive.save(
                    folder / _DEBS, pool.used(self._work.packages, self._installed(folder), self._locked)
                )
            if not (folder / _DEBS).exists():
                cache.discard(folder)  # failures must not push good layers out of the cache

    def _start(
        self, folder: Path, options: list[str], more: Mapping[str, object], ambient: Mapping[str, str]
    ) -> None:
        reads.save(folder / _READS, {})
        # apt sees the sources too, and takes a path in place of a package's name.
        if not all(map(self._is_ours, self._scripts)) or any(name.endswith(".deb") for name in self._named):
            self._prepare(folder, options, more)
        (folder / _USED).write_text(self._used(folder, ambient))
