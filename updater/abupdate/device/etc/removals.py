"""Having the removal of a folder hide only what was in it.

An overlay hides such a folder whole, also once it is made anew. `systemctl disable` removes a .wants folder
with its last link, and so would disable all that a later release enables there.
"""

import os
import stat
from pathlib import Path

from abupdate.device.etc import layers, origins
from abupdate.device.record.this_boot import ThisBoot
from abupdate.disk import walking
from abupdate.disk.initrd import RELEASES, TREE
from abupdate.process import run
from abupdate.tree import scan
from abupdate.tree.writer import set_attributes

_HIDDEN = "hidden.json"  # the paths that the removed folders had


def narrow(boot: ThisBoot, changes: Path) -> None:
    """Needs the overlay to be unmounted. A folder to which the release adds nothing stays removed."""
    upper, lower = changes / "upper", boot.release / TREE / "etc"
    if not upper.is_dir() or (earlier := _earlier_paths(boot, changes)) is None:
        return
    record = origins.load(changes / _HIDDEN)
    known = record["paths"] | earlier
    folders = [
        cover.path
        for cover in layers.covers(upper, lower)
        if (cover.removes and known.get(str(cover.path))) or _is_made_anew(upper / cover.path)
    ]
    record["paths"] = hidden = {name: known[name] for name in known if _lies_in(name, folders)}
    origins.save(changes / _HIDDEN, record)
    added = [name for name in layers.listing(lower) if _lies_in(name, folders) and name not in hidden]
    for folder in sorted({way for name in added for way in Path(name).parents if _lies_in(way, folders)}):
        _open(changes, lower, folder, hidden)


def _earlier_paths(boot: ThisBoot, changes: Path) -> dict[str, bool] | None:
    """Of the release under which the changes were last made. Earlier updaters have left no list."""
    number = origins.load(changes / origins.ORIGINS).get("install")
    if (shipped := origins.load(changes / origins.SHIPPED)).get("install", 0) == number:
        return dict(shipped["paths"])
    etc = boot.system / RELEASES / str(number) / TREE / "etc"
    return layers.listing(etc) if etc.is_dir() else None


def _is_made_anew(path: Path) -> bool:
    return walking.is_folder(path) and layers.is_opaque(path)


def _lies_in(name: str | Path, folders: list[Path]) -> bool:
    return any(map(Path(name).is_relative_to, folders))


def _open(changes: Path, lower: Path, folder: Path, hidden: dict[str, bool]) -> None:
    """Hides its former contents one by one, and lets the rest through. No step shows any of those."""
    status, path = layers.look_up(changes / "upper", folder), changes / "upper" / folder
    if status and stat.S_ISCHR(status.st_mode) and not status.st_rdev:
        walking.remove(draft := changes / "draft")
        draft.mkdir()
        set_attributes(bytes(draft), scan.describe(bytes(lower / folder), b"", (lower / folder).lstat()))
        os.setxattr(draft, *layers.OPAQUE)
        run("mv", "-T", "--exchange", "--", draft, path)
        draft.unlink()
    if not status or not _is_made_anew(path):
        return
    for child in (changes / "upper" / name for name in hidden if Path(name).parent == folder):
        if not os.path.lexists(child):
            os.mknod(child, stat.S_IFCHR)
        elif walking.is_folder(child):
            os.setxattr(child, *layers.OPAQUE)
    os.removexattr(path, layers.OPAQUE[0])
