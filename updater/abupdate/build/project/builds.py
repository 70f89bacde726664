"""What a project's files were when a release was built, so that `push` can tell what has changed."""

import json
import os
import stat
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from functools import cmp_to_key
from pathlib import Path

from abupdate import log
from abupdate.build.project import ignored, reads
from abupdate.build.project.reads import Access
from abupdate.build.project.settings import Settings
from abupdate.release import live, opening
from abupdate.release.bundle import open_bundle
from abupdate.release.version import compare

FOLDER = Path(".abupdate/builds")
_KEPT = 50
_BUNDLES_KEPT = 3
_LARGE = 1 << 20  # such a file is judged by its time, to keep a push quick
_SCRIPTS = ("BuildScripts", "PostInstallationScripts", "FinalizeScripts")
_ALWAYS_READ = ("mkosi.", "compose.", "docker-compose.")
_NEVER = {*ignored.REPOSITORIES, "__pycache__", ".abupdate", "mkosi.output"}
_NO_INPUT = {*reads.PRODUCTS, "mkosi.builddir", "mkosi.cache"}
# Docs, and what lies in a local channel or in the folder of `vm --reports`.
_ASIDE = (".md", ".abu", ".index", ".rollout", ".req", ".report", ".answer")


@dataclass(frozen=True, kw_only=True)
class Build:
    trees: list[tuple[str, str]]  # each one's path from the project, and its place in the release
    files: dict[str, str]  # a hash of each path that those give the release
    others: dict[str, str]  # and of each further file that the build may have read
    prepared: list[str]  # what the prepare scripts have read
    has_scripts: bool  # which may read any file
    restart: list[str]
    reload: list[str]
    removed: list[str] = field(default_factory=list)  # the patterns of RemoveFiles=


def _walk(top: Path, *, hidden: bool) -> Iterator[Path]:
    if not top.is_dir() or top.is_symlink():
        yield top
        return
    for path in sorted(top.iterdir()):
        if path.name not in _NEVER and (hidden or not (path.name[0] == "." or path.name in _NO_INPUT)):
            yield from _walk(path, hidden=hidden)


def in_trees(project: Path, trees: list[tuple[str, str]]) -> dict[str, Path]:
    """The source of each path in the release. A later tree covers an earlier one."""
    found: dict[str, Path] = {}
    for source, target in trees:
        if (top := (project / source).resolve()).is_dir() or (top.exists() and target):
            found |= {
                str(Path(target or "/", path.relative_to(top))): path for path in _walk(top, hidden=True)
            }
    return found


def hash_of(path: Path) -> str:
    return f"{reads.answer(path, Access.CONTENT)} {path.lstat().st_mode & stat.S_IXUSR}"


def others(project: Path, trees: list[tuple[str, str]], *, has_scripts: bool) -> dict[str, str]:
    tops, found = [(project / source).resolve() for source, _ in trees], {}
    for path in _walk(project.resolve(), hidden=False):
        name = path.relative_to(project.resolve())
        is_aside = path.suffix in _ASIDE or path.name.startswith(("test_", "conftest."))
        in_a_tree = any(path.is_relative_to(top) and top.is_dir() for top in tops)
        if not in_a_tree and (name.parts[0].startswith(_ALWAYS_READ) or (has_scripts and not is_aside)):
            found[str(name)] = (
                hash_of(path) if path.lstat().st_size < _LARGE else f"{path.stat().st_mtime_ns}"
            )
    return found


def trees_of(project: Path, settings: Settings, ours: Path) -> list[tuple[str, str]]:
    sources = ((Path(tree["Source"]), tree["Target"] or "") for tree in settings["ExtraTrees"])
    return [
        (os.path.relpath(path, project.resolve()), target)
        for path, target in sources
        if not path.is_relative_to(ours)
    ]


def has_own_scripts(settings: Settings, ours: Path, kinds: Sequence[str] = _SCRIPTS) -> bool:
    return any(not Path(script).is_relative_to(ours) for name in kinds for script in settings[name])


def describe(
    project: Path, settings: Settings, ours: Path, files: dict[str, str], prepared: list[Path]
) -> Build:
    """`files` are the hashes from before the build. `ours` is the folder of abupdate's own configuration."""
    trees = trees_of(project, settings, ours)
    has_scripts = has_own_scripts(settings, ours)
    units = {
        name: settings["Environment"].get(f"ABUPDATE_PUSH_{name.upper()}", "")
        for name in ("restart", "reload")
    }
    return Build(
        trees=trees,
        files=files,
        others=others(project, trees, has_scripts=has_scripts),
        prepared=[os.path.relpath(path, project.resolve()) for path in prepared],
        has_scripts=has_scripts,
        restart=units["restart"].replace(",", " ").split(),
        reload=units["reload"].replace(",", " ").split(),
        removed=settings["RemoveFiles"],
    )


def save(project: Path, release_id: str, build: Build, bundle: Path) -> None:
    """With a second name for the bundle. The next build of this version replaces it, and a delta needs it."""
    (folder := project / FOLDER).mkdir(exist_ok=True)
    (folder / f"{release_id}.json").write_text(json.dumps(asdict(build)))
    with suppress(OSError):
        os.link(bundle, folder / f"{release_id}.abu")
    latest = sorted(folder.glob("*.json"), key=lambda path: -path.stat().st_mtime_ns)
    for number, path in enumerate(latest[_BUNDLES_KEPT:], _BUNDLES_KEPT):
        path.with_suffix(".abu").unlink(missing_ok=True)
        if number >= _KEPT:
            path.unlink()


def load(project: Path, release_id: str) -> Build | None:
    with suppress(OSError, ValueError, TypeError):
        return Build(**json.loads((project / FOLDER / f"{Path(release_id).name}.json").read_bytes()))
    return None


def switch_to(bundle: Path, project: Path | None) -> tuple[str, live.Switch] | None:
    """From the release before it that was built here, with that one's version. None if neither is live."""
    with open_bundle(str(bundle.absolute()), None) as opened:
        new, earlier = opened.header, []
        for path in (*bundle.parent.glob("*.abu"), *(project.glob(f"{FOLDER}/*.abu") if project else ())):
            with log.ignoring(f"reading {path}"), open_bundle(str(path.absolute()), None) as other:
                old = other.header
                if (
                    not old.base
                    and old.compatible == new.compatible
                    and compare(old.version, new.version) < 0
                ):
                    earlier.append((cmp_to_key(compare)(old.version), path.stat().st_mtime_ns, path))
        if not earlier:
            return None
        with open_bundle(str(max(earlier)[2].absolute()), None) as last:
            switch = live.compare(*(opening.reader_of(one).manifest.lines() for one in (last, opened)))
            return (last.header.version, switch) if switch.is_declared else None
