"""The two cached layers of packages, abupdate's and the project's, held to the locked versions."""

import json
import os
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from abupdate import progress
from abupdate.build.image.workspace import Settings, Workspace
from abupdate.build.lock import FILE, Lock
from abupdate.errors import Code, Error
from abupdate.host import cache
from abupdate.process import output, run
from abupdate.tree import scan

Versions = Mapping[str, str]

_KEPT = 6  # of each kind; each takes 600 MB or more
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
        if match := re.search(r"E: Unable to locate package (\S+)", str(error)):
            raise Error(
                f"no archive has the package {match[1]}",
                hint="Check its name in Packages=.",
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
    """The project's packages on a base. mkosi keeps it, but does not know of the lock or the archives."""

    def __init__(self, work: Workspace, settings: Settings, base: Path, lock: Lock, *, refresh: bool) -> None:
        self._work, self._settings, self._base = work, settings, base
        self._named = [*settings["Packages"], *settings["BuildPackages"]]
        debs = [
            deb for folder in settings["PackageDirectories"] for deb in sorted(Path(folder).glob("*.deb"))
        ]
        # The project itself says which version these have.
        self._exempt = {name.partition("=")[0] for name in self._named if "=" in name}
        self._exempt |= {output(*work.tools.command("dpkg-deb", "--field", deb, "Package")) for deb in debs}
        self._pins = {name: version for name, version in lock.added.items() if name not in self._exempt}

        trees = [*settings["SandboxTrees"], *settings["SkeletonTrees"]]
        files = [*debs, *map(Path, settings["PrepareScripts"]), *(Path(tree["Source"]) for tree in trees)]
        choices = [settings[name] for name in ("Repositories", "WithDocs", "WithRecommends", "BuildPackages")]
        texts = [base.name, self._named, choices, [tree["Target"] for tree in trees]]
        self._folder = cache.folder("layers") / cache.key(json.dumps(texts), *files)
        if self._folder.exists() and (refresh or _moved(self._versions(), self._pins)):
            shutil.rmtree(self._folder)
        _use(self._folder)

    def _versions(self) -> dict[str, str]:
        """Of what was installed on top of the base, for the release or for its build scripts."""
        below = scan.packages(self._base)
        found = {pair for tree in self._folder.glob("*.cache") for pair in scan.packages(tree).items()}
        return {name: version for name, version in sorted(found - below.items()) if name not in self._exempt}

    def build(self, options: list[str], skeletons: list[str], more: Mapping[str, object]) -> dict[str, str]:
        """Runs mkosi for the whole release. Returns the versions to lock."""
        backports = {name.partition("/")[0] for name in self._named if name.endswith("-backports")}
        sources = self._work.tools.apt_sources(self._settings["Repositories"], backports=bool(backports))
        # A new package must not raise those of the base, unless it is one that the project asks to be newer.
        held = {} if backports else scan.packages(self._base)
        pins = {name: version for name, version in {**held, **self._pins}.items() if name not in self._exempt}
        trees = [f"--skeleton-tree={tree}" for tree in ("", self._base / "base.tar", *skeletons)]
        sandbox = _sandbox(self._work.folder / "sandbox", sources, pins)
        with _explained(pins):
            self._work.mkosi(
                [*options, *trees], {**more, "cache-directory": self._folder, "sandbox-tree": sandbox}
            )
        if moved := _moved(found := self._versions(), self._pins):
            raise Error(
                f"the build did not get what {FILE} holds: {', '.join(moved[:3])}",
                hint=_REFRESH,
                code=Code.LOCK_MISMATCH,
            )
        return found
