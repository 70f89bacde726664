"""Which files of a project's trees go into a release."""

import os
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path, PurePath

from abupdate.build.project import discarded, ignored, public_files
from abupdate.build.project.findings import Finding
from abupdate.build.project.ignored import Ignored
from abupdate.build.project.public_files import Patterns
from abupdate.build.project.settings import Settings
from abupdate.errors import printable

Tree = tuple[Path, str]  # its source, and its place in the release, which may be empty


def place_of(path: Path, tree: Tree) -> PurePath:
    return PurePath("/", tree[1], path.relative_to(tree[0]))


def files(top: Path, without: Collection[Path] = ()) -> Iterator[Path]:
    """All but folders, and nothing of a repository."""
    if top in without or top.name in ignored.REPOSITORIES:
        return
    if top.is_dir() and not top.is_symlink():
        for path in sorted(top.iterdir()):
            yield from files(path, without)
    else:
        yield top


def _repositories(top: Path, without: Collection[Path]) -> Iterator[Path]:
    for folder, names, others in os.walk(top):
        yield from (Path(folder, name) for name in ignored.REPOSITORIES.intersection([*names, *others]))
        names[:] = [n for n in names if n not in ignored.REPOSITORIES and Path(folder, n) not in without]


def ignored_finding(shown: str, place: PurePath, hint: str) -> Finding:
    message = f"git ignores {shown}, but it would ship as {place}, and anyone with the bundle could read it"
    return Finding(printable(message), printable(f"{hint}, or name that path in /{public_files.FILE}."))


class Selection:
    """`removed` are the patterns of RemoveFiles=. mkosi applies them, once scripts have had those files."""

    def __init__(self, trees: Sequence[Tree], removed: Sequence[str], git: Ignored) -> None:
        self._trees, self._removed = trees, Patterns(removed)
        wanted = PurePath("/", public_files.FILE)
        lists = [
            source / wanted.relative_to(PurePath("/", target))
            for source, target in trees
            if wanted.is_relative_to(PurePath("/", target))
        ]
        self.named = public_files.read(next((path for path in reversed(lists) if path.is_file()), None))
        self.left_out: dict[Tree, set[Path]] = {tree: set() for tree in trees}
        self.refused: dict[Path, PurePath] = {}  # with the place that each would have
        for tree in trees:
            for path in git.under(tree[0]):
                self._judge(path, tree)
            self.left_out[tree] |= set(_repositories(tree[0], self.left_out[tree]))

    def _judge(self, path: Path, tree: Tree) -> None:
        """Of an ignored file or folder."""
        place, is_a_tree = place_of(path, tree), any(path == top for top, _ in self._trees)
        if is_a_tree or self.named.cover(place) or self._removed.cover(place):
            return
        if ignored.is_litter(path.relative_to(tree[0])):
            self.left_out[tree].add(path)
        elif not path.is_dir() or path.is_symlink():
            self.left_out[tree].add(path)
            self.refused[path] = place
        elif children := sorted(path.iterdir()):
            before = len(self.refused)
            for inner in children:
                self._judge(inner, tree)
            if self.left_out[tree].issuperset(children) and len(self.refused) > before:
                while len(self.refused) > before:  # one line speaks for the whole folder
                    self.refused.popitem()
                self.left_out[tree].add(path)
                self.refused[path] = place

    def findings(self, project: Path, settings: Settings) -> Iterator[Finding]:
        def shown(path: Path) -> str:
            return os.path.relpath(path, project) if path.is_relative_to(project) else str(path)

        for path, target in self.refused.items():
            yield ignored_finding(
                shown(path), target, f"Leave it out with RemoveFiles={target} in mkosi.conf"
            )
        for tree in self._trees:
            for path in files(tree[0], self.left_out[tree]) if tree[0].is_dir() or tree[1] else ():
                if not self._removed.cover(place := place_of(path, tree)):
                    yield from discarded.in_tree(place, shown(path), settings, self.named)
