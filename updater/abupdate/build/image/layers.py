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
from abupdate.build.image.workspace import Workspace
from abupdate.build.lock import FILE, Lock
from abupdate.build.project import reads
from abupdate.build.project.inputs import Inputs
from abupdate.build.project.settings import Settings
from abupdate.errors import Code, Error
from abupdate.host import cache
from abupdate.process import Argument, output, run
from abupdate.tree import scan

Versions = Mapping[str, str]

_KEPT = 6  # of each kind; each takes 600 MB or more
_CHOICES = ("Repositories", "WithDocs", "WithNetwork", "WithRecommends", "WithTests", "BuildPackages")
_READS, _USED = "reads.json", "variables"  # in a layer's folder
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
_REFRESH = (
    "Take today's versions with --refresh, or name an archive that has the old ones with --apt-sources."
)


def _moved(found: Versions, pins: Versions) -> list[str]:
    return [f"{name} {version}" for name, version in pins.items() if found.get(name, version) != version]


def _latest_first(kind: str) -> list[Path]:
    return sorted(cache.folder(kind).iterdir(), key=lambda path: -path.stat().st_mtime)


def _use(folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    os.utime(folder)
    for stale in _latest_first(folder.parent.name)[_KEPT:]:
        shutil.rmtree(stale)


def _sandbox(folder: Path, sources: str, pins: Versions) -> Path:
    # mkosi's own list has Debian's debug archive, which most mirrors lack.
    files = {
        "sources.list.d/mkosi.sources": sources,
        "preferences.d/abupdate": "".join(
            f"Package: {name}\nPin: version {pattern}\nPin-Priority: {priority}\n\n"
            for name, version in pins.items()
            for pattern, priority in ((version, 1001), ("*", -1))
        ),
    }
    for name, text in files.items():
        (path := folder / "etc/apt" / name).parent.mkdir(parents=True)
        path.write_text(text)
    return folder


@contextmanager
def _explained(pins: Versions) -> Iterator[None]:
    """apt says only that a package has no candidate, or that another cannot be installed."""
    try:
        yield
    except Error as error:
        if match := re.search(r"E: Unable to locate package (.+?)(;|$)", str(error)):
            raise Error(
                f"no archive has the package {match[1]}",
                hint="Check its name in Packages=. Put a comma or a new line between names.",
                code=Code.BAD_PROJECT,
            ) from None
        if ": E: " not in str(error) or "dpkg returned" in str(error):
            raise
        offered = set()
        for index in cache.folder("packages").glob("lib/apt/lists/*_Packages"):
            offered |= set(re.findall(r"^Package: (.*)\n(?:.+\n)*?Version: (.*)", index.read_text(), re.M))
        if gone := [" ".join(pin) for pin in pins.items() if pin not in offered]:
            more = f", and {len(gone) - 3} more" if gone[3:] else ""
            raise Error(
                f"no archive has what {FILE} holds: {', '.join(gone[:3])}{more}",
                hint=_REFRESH,
                code=Code.LOCK_MISMATCH,
            ) from None
        raise


@contextmanager
def _kept_if_made(layer: Path) -> Iterator[None]:
    """Failures must not push good layers out of the cache."""
    try:
        yield
    finally:
        if not ((layer / _USED).exists() and any(layer.glob("*.cache"))):
            cache.discard(layer)


def base(work: Workspace, settings: Settings, pins: Versions, *, refresh: bool) -> Path:
    """A folder with base.tar, and dpkg's list of what is in it."""
    recipe = work.kit / "mkosi.images/base"
    name = cache.key(work.tools.tree.name, recipe, str(settings["SourceDateEpoch"]))
    for folder in _latest_first("bases"):
        if not refresh and folder.name.startswith(name) and not _moved(scan.packages(folder), pins):
            _use(folder)
            return folder
    progress.say("Installing Debian; this takes minutes, and is cached")
    draft = work.folder / "base"
    options = {
        **{option: settings[option.title()] for option in ("distribution", "release", "architecture")},
        "source-date-epoch": settings["SourceDateEpoch"],
        "sandbox-tree": _sandbox(work.folder / "base-sandbox", work.tools.apt_sources(), pins),
        "output-directory": draft,
        "format": "tar",
        "compress-output": "no",
        "remove-files": "/bin,/lib,/sbin",  # mkosi makes these links again, and fails if they are there
    }
    with _explained(pins):
        work.mkosi([f"--directory={recipe}"], options)
    run("tar", "-xf", draft / "base.tar", "-C", draft, "./var/lib/dpkg/status")
    folder = cache.folder("bases") / f"{name}-{cache.key(json.dumps(scan.packages(draft)))}"
    if not folder.exists():
        draft.rename(folder)
    _use(folder)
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

        self.read: list[Path] = []  # by the prepare scripts, once it is built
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

    def _versions(self, folder: Path) -> dict[str, str]:
        """Of what was installed on top of the base, for the release or for its build scripts."""
        below = scan.packages(self._base)
        found = {pair for tree in folder.glob("*.cache") for pair in scan.packages(tree).items()}
        return {name: version for name, version in sorted(found - below.items()) if name not in self._exempt}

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
                and (folder / _USED).exists()
                and not _moved(self._versions(folder), self._pins)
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
        watcher: list[Argument] = ["python3", "-B", "-P", "-m", "abupdate.build.project.watcher"]
        watcher += [folder / _READS, view]
        under: list[Argument] = ["unshare", "--mount", "env", f"PYTHONPATH={self._work.kit / 'updater'}"]
        self._work.mkosi(options, more, under=[*under, *watcher, *self._inputs.sources, "--"])

    def build(self, options: list[str], *, name: str, version: str, refresh: bool) -> dict[str, str]:
        """Runs mkosi for the whole release. Returns the versions to lock."""
        backports = {name.partition("/")[0] for name in self._named if name.endswith("-backports")}
        sources = self._work.tools.apt_sources(self._settings["Repositories"], backports=bool(backports))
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
        more = {
            "image-id": name,
            "image-version": version,
            "cache-directory": folder,
            "sandbox-tree": _sandbox(self._work.folder / "sandbox", sources, pins),
        }
        with _explained(pins), _kept_if_made(folder):
            if not cached:
                self._start(folder, options, more, ambient)
            ends = {
                "output-directory": self._work.folder / "output",
                "finalize-script": self._work.kit / "mkosi.finalize",
            }
            self._work.mkosi([*options, *self._inputs.source_options()], {**more, **ends})
        self.read = reads.files(folder / _READS, self._inputs.originals)
        if moved := _moved(found := self._versions(folder), self._pins):
            raise Error(
                f"the build did not get what {FILE} holds: {', '.join(moved[:3])}",
                hint=_REFRESH,
                code=Code.LOCK_MISMATCH,
            )
        return found

    def _start(
        self, folder: Path, options: list[str], more: Mapping[str, object], ambient: Mapping[str, str]
    ) -> None:
        reads.save(folder / _READS, {})
        # apt sees the sources too, and takes a path in place of a package's name.
        if not all(map(self._is_ours, self._scripts)) or any(name.endswith(".deb") for name in self._named):
            self._prepare(folder, options, more)
        (folder / _USED).write_text(self._used(folder, ambient))
