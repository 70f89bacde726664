"""What a project's scripts, archives and packages have put into a release, and should not have."""

import filecmp
import json
import os
import re
import shutil
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path, PurePath

from abupdate import progress
from abupdate.build.project import discarded, ignored, public_files, trees
from abupdate.build.project.findings import Finding
from abupdate.build.steps.packaged import Packaged
from abupdate.errors import printable

# What mkosi and a kernel's package leave in /boot.
_GENERATED = re.compile(
    r"(vmlinu[xz]|initrd\.img|initramfs|System\.map|config|dtb)-.*|initrd|(dtbs|loader)/.*"
)


def remove_repositories(tree: Path) -> None:
    for folder, names, files in os.walk(tree):
        for name in ignored.REPOSITORIES.intersection([*names, *files]):
            path = Path(folder, name)
            shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()
            progress.warn(printable(f"/{path.relative_to(tree)} is left out, as every repository is"))


def without_effect(tree: Path, packaged: Packaged) -> Iterator[Finding]:
    paths = [
        path
        for path in trees.files(tree / "boot")
        if not (path.is_symlink() or _GENERATED.fullmatch(str(path.relative_to(tree / "boot"))))
    ]
    for path in (*paths, *trees.files(tree / "efi"), tree / discarded.DEVICE_TREE):
        if path.is_file() and not packaged.has(path):
            place = PurePath("/", path.relative_to(tree))
            yield from discarded.by_place(place, str(place))


def lasting_logins(tree: Path) -> Iterator[Finding]:
    """A device copies a home folder's files once, so no later release could revoke a key in there."""
    for home in (tree / "root", *tree.glob("home/*")):
        for path in sorted(home.glob(".ssh/authorized_keys*")):
            if path.is_file() and path.stat().st_size:
                yield Finding(
                    printable(f"no update could revoke the keys in /{path.relative_to(tree)}"),
                    printable(f"Move them to mkosi.extra/etc/ssh/{home.name}.authorized_keys."),
                )


def _is_copy(source: Path, copy: Path) -> bool:
    both = all(path.is_file() and not path.is_symlink() for path in (source, copy))
    return both and bool(copy.stat().st_size) and filecmp.cmp(source, copy, shallow=False)


def copies_of_ignored(tree: Path, sources: Path, listed: Path, packaged: Packaged) -> Iterator[Finding]:
    """A script that copies a folder takes its ignored files along, each with its name and its content.

    `listed` has the ignored files and folders, by their paths in `sources`.
    """
    by_name = defaultdict(list)
    for name in json.loads(listed.read_bytes()) if listed.exists() else ():
        by_name[PurePath(name).name].append(name)
    named = public_files.read(tree / public_files.FILE)
    for folder, names, files in os.walk(tree) if by_name else ():
        for top in sorted(Path(folder, name) for name in by_name.keys() & {*names, *files}):
            for name in by_name[top.name]:
                if any(
                    _is_copy(sources / name / path.relative_to(top), path)
                    and not (named.cover(path.relative_to(tree)) or packaged.has(path))
                    for path in trees.files(top)
                ):
                    place = PurePath("/", top.relative_to(tree))
                    yield trees.ignored_finding(name, place, "Keep it out of what your scripts copy")
