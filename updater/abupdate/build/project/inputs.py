"""The files of a project as mkosi gets them: free of the checkout's umask and dates, at paths of our own."""

import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from abupdate.build.project import checkout, findings, ignored, reads
from abupdate.build.project.ignored import Ignored
from abupdate.build.project.settings import Settings
from abupdate.build.project.trees import Selection, Tree
from abupdate.process import Argument
from abupdate.tree import listing, scan

IGNORED = "ignored.json"  # in the kit: what git ignores of all that scripts can see


def _tree(setting: dict[str, Any]) -> Tree:
    return Path(setting["Source"]).resolve(), setting.get("Target") or ""


def _named(source: Path, target: str | None) -> str:
    """A tree, as mkosi's options take it."""
    return f"{source}:{target}" if target else str(source)


class Inputs:
    def __init__(
        self,
        folder: Path,
        project: Path,
        settings: Settings,
        extras: list[dict[str, Any]],
        *,
        git: Sequence[Argument] = ("git",),
    ) -> None:
        """`folder` is the workspace, which has abupdate's own sources, and takes the copies."""
        self._folder = folder
        configuration = project / "mkosi.conf"
        self._ordinary = configuration.stat().st_mode if configuration.exists() else 0o644
        checkout.warn_of_umask(self._ordinary)

        repository = Ignored(project, git)
        shipped = [_tree(tree) for tree in (*settings["SkeletonTrees"], *extras)]
        shipped = [tree for tree in shipped if not tree[0].is_relative_to(folder)]
        selection = Selection(shipped, settings["RemoveFiles"], repository)
        findings.report(list(selection.findings(project.resolve(), settings)))
        self._left_out = selection.left_out

        self.extras = self._copies(extras, "extra-tree")
        self._skeletons = self._copies(settings["SkeletonTrees"], "skeleton")
        self.skeletons = [_named(*tree) for tree in self._skeletons]
        # mkosi reads the last three again from their full paths, which it would split at a comma.
        self._copied = {
            "extra-tree": self.extras,
            "sandbox-tree": self._copies(settings["SandboxTrees"], "sandbox-tree"),
        }
        for option, name in (
            ("package-directory", "PackageDirectories"),
            ("volatile-package-directory", "VolatilePackageDirectories"),
        ):
            self._copied[option] = self._copies([{"Source": path} for path in settings[name]], option)
        for package in folder.glob("package-directory/*/*/*"):
            os.utime(package, (0, 0), follow_symlinks=False)  # a new date would cost the cached layer

        self._mounts = [(Path(tree["Source"]), tree["Target"]) for tree in settings["BuildSources"]]
        ours = [(folder / name).resolve() for name in ("kit", "blocks")]
        self._theirs = [number for number, (source, _) in enumerate(self._mounts) if source not in ours]
        self.originals = [self._mounts[number][0] for number in self._theirs]
        self._list_ignored(repository, [source for source, _ in shipped])
        self._umask = checkout.umask_of([self._ordinary])
        for number in self._theirs if self._umask else ():
            (source, target), copy = self._mounts[number], folder / "sources" / str(number)
            checkout.copy_sources(source, copy, self._umask, without=reads.PRODUCTS - {"abupdate.lock"})
            self._mounts[number] = copy, target
        self.sources = [self._mounts[number][0] for number in self._theirs]  # what scripts see of the project

    def _list_ignored(self, repository: Ignored, tops: list[Path]) -> None:
        """For the last step of the build, which looks for copies. A tree is named by being one."""
        names = [
            str(Path((target or "").lstrip("/"), path.relative_to(source)))
            for source, target in (self._mounts[number] for number in self._theirs)
            if not source.is_relative_to(self._folder)
            for path in repository.under(source)
            if not ignored.is_commonplace(path) and not any(top.is_relative_to(path) for top in tops)
        ]
        (self._folder / "kit" / IGNORED).write_text(json.dumps(names))

    def _copies(self, trees: list[dict[str, Any]], kind: str) -> list[tuple[Path, str]]:
        copies = []
        for number, tree in enumerate(trees):
            source, target = _tree(tree)
            copy = self._folder / kind / str(number) / re.sub(r"[^\w.-]", "_", source.name)
            copy.parent.mkdir(parents=True)
            without = self._left_out.get((source, target), ())
            hidden = checkout.copy_tree(
                source, copy, ordinary=self._ordinary, is_root=target in ("", "/"), without=without
            )
            if kind in ("extra-tree", "skeleton"):
                checkout.warn_of_hidden(hidden)
            copies.append((copy, target))
        return copies

    def options(self) -> list[str]:
        return [
            f"--{option}={tree}"
            for option, trees in self._copied.items()
            for tree in ("", *(_named(*tree) for tree in trees))
        ]

    def source_options(self, views: Sequence[Path] = ()) -> list[str]:
        """`views` take the place of `sources`."""
        if not views and not self._umask:
            return []
        replaced = dict(zip(self._theirs, views, strict=False))
        mounts = [_named(replaced.get(n, source), target) for n, (source, target) in enumerate(self._mounts)]
        return [f"--build-sources={mount}" for mount in ("", *mounts)]

    def hide_apt_sources(self, sandbox: Path) -> None:
        """Covers each of the project's own with an empty file, in a sandbox tree that comes after its."""
        for copy, target in self._copied["sandbox-tree"]:
            for path in (copy, *copy.rglob("*")):
                name = Path(target.lstrip("/"), path.relative_to(copy))
                if (
                    path.is_file()
                    and str(name).startswith("etc/apt/sources.list")
                    and not (sandbox / name).exists()
                ):
                    (sandbox / name).touch()

    def below_packages(self) -> list[str]:
        """A hash of each tree that is in place when packages are installed, with its links and modes."""
        hashes = []
        for copy, target in (*self._copied["sandbox-tree"], *self._skeletons):
            lines = (listing.encode(entry._replace(mtime=0)) for entry in scan.scan(copy.parent)[1:])
            hashes.append(f"{target} {listing.digest(b''.join(lines)).hex()}")
        return hashes
