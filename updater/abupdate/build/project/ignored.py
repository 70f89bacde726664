"""What git ignores in a project. That is where secrets lie, and a clone would not have it."""

import os
import pwd
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from pathlib import Path, PurePath

from abupdate.host import caller
from abupdate.process import Argument, run

# These hold the whole history, and often a login.
REPOSITORIES = frozenset([".git", ".hg", ".svn"])
# What tools and editors leave behind. No release needs it.
_LITTER = (
    *("__pycache__", ".*_cache", ".abupdate", "mkosi.output"),
    *(".DS_Store", "Thumbs.db", ".idea", ".vscode", "*~", ".*.sw?"),
)


def is_litter(path: PurePath) -> bool:
    return any(fnmatchcase(part, pattern) for part in path.parts for pattern in (*_LITTER, *REPOSITORIES))


def is_commonplace(path: Path) -> bool:
    """Whether a release may well have the same without a copy, as when a script runs pip or npm."""
    in_venv = any((folder / "pyvenv.cfg").exists() for folder in (path, path.parent))
    return in_venv or path.name in ("node_modules", "__pycache__", ".gitignore")


def _home() -> dict[str, str]:
    """The caller's own list of what to ignore counts, under sudo too."""
    if owner := caller.ids():
        with suppress(KeyError):
            return {"HOME": pwd.getpwuid(owner[0]).pw_dir}
    return {name: os.environ[name] for name in ("HOME", "XDG_CONFIG_HOME") if name in os.environ}


def _paths(printed: bytes) -> Iterator[PurePath]:
    return (PurePath(os.fsdecode(name)) for name in printed.split(b"\0") if name)


class Ignored:
    def __init__(self, project: Path, git: Sequence[Argument] = ("git",)) -> None:
        self._project = project.resolve()
        self._git: list[Argument] = [*git, "-c", "safe.directory=*", "-c", "core.fsmonitor=false"]

    def under(self, top: Path) -> list[Path]:
        """The ignored files and folders in `top`, without what lies in those folders.

        If `top` itself is ignored, then to ask for it is to name all that is in it.
        """
        if not top.is_dir():
            return []
        if self._is_in_repository(top):
            found = self._listed(top)
        elif (
            top.is_relative_to(self._project)
            and self._is_in_repository(self._project)
            and not self._ignores(top)
        ):
            found = set()
        else:
            found = self._listed_without_repository(top)
        return sorted({*found, *(path for inner in self._inner(top, found) for path in self.under(inner))})

    def has(self, path: Path) -> bool:
        """Whether this file or folder is there, and is ignored or lies in a folder that is."""
        if not os.path.lexists(path) or path == self._project:
            return False
        if self._is_in_repository(self._project) or not path.is_relative_to(self._project):
            return not self._ignores(path)
        with self._stand_in(self._project) as options:
            return not self._ignores(path, *options)

    def _ignores(self, folder: Path, *options: Argument) -> int:
        """git's answer: 0 for yes, 1 for no, and more if there is no repository."""
        command = (*self._git, *options, "-C", folder.parent, "check-ignore", "-q", f"./{folder.name}")
        return run(*command, environment=_home(), check=False).returncode

    def _is_in_repository(self, folder: Path) -> bool:
        if (folder / ".git").exists():  # that of a submodule which was copied elsewhere leads nowhere
            command = (*self._git, "rev-parse", "--resolve-git-dir", folder / ".git")
            return not run(*command, check=False).returncode
        return self._ignores(folder) == 1

    def _listed(self, top: Path, *options: Argument) -> set[Path]:
        """Not by ls-files --directory, which also lists a folder that only holds ignored files."""
        git = (*self._git, *options, "-C", top)
        command = ("ls-files", "-z", "--others", "--ignored", "--exclude-standard")
        files = set(_paths(run(*git, *command, environment=_home()).stdout))
        folders = {folder for path in {path.parent for path in files} for folder in (path, *path.parents)}
        asked = b"".join(b"./%s\0" % bytes(path) for path in folders - {PurePath()})
        answer = run(*git, "check-ignore", "-z", "--stdin", stdin=asked, environment=_home(), check=False)
        found = {*files, *_paths(answer.stdout)}
        return {top / path for path in found if path.parent not in found}

    @contextmanager
    def _stand_in(self, root: Path) -> Iterator[tuple[str, ...]]:
        """The .gitignore files count before the first `git init`, and in an unpacked archive."""
        with tempfile.TemporaryDirectory() as empty:
            run(*self._git, "init", "--quiet", "--bare", "--template=", empty)
            yield f"--git-dir={empty}", f"--work-tree={root}"

    def _listed_without_repository(self, top: Path) -> set[Path]:
        root = self._project if top.is_relative_to(self._project) else top
        with self._stand_in(root) as options:
            return set() if top != root and not self._ignores(top, *options) else self._listed(top, *options)

    def _inner(self, top: Path, ignored: set[Path]) -> Iterator[Path]:
        """Submodules and other repositories, into which git does not look."""
        for folder, names, files in os.walk(top):
            if Path(folder) != top and ".git" in (*names, *files):
                names.clear()
                yield Path(folder)
            names[:] = [n for n in names if n not in REPOSITORIES and Path(folder, n) not in ignored]
