"""The releases on one mounted Btrfs. Both strategies keep them alike."""

import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from abupdate import durable, log
from abupdate.disk import btrfs
from abupdate.disk.initrd import RELEASES, TREE

# Beside a tree: its last change, as it was installed. A tree that mkfs.btrfs wrote has had none.
_SEAL = "last-change"


def _is_sealed(tree: Path) -> bool:
    """False if root has made the tree writable and changed it, or if an older updater has installed it."""
    with log.ignoring("reading a release's last change", OSError, ValueError):
        change, seal = btrfs.last_change(tree), tree.with_name(_SEAL)
        return change == (int(seal.read_bytes()) if seal.exists() else 0)
    return False


@dataclass
class Draft:
    """A release that is being written."""

    folder: Path
    base: Path | None  # the tree that it started as a snapshot of
    subvolumes: list[Path] = field(default_factory=list)
    is_as_installed: bool = False  # nothing had changed that tree since it was installed

    @property
    def tree(self) -> Path:
        return self.folder / TREE

    def make_subvolume(self, path: bytes) -> None:
        """Makes a folder of the tree a subvolume: a snapshot of the base's, if that is one too."""
        name = os.fsdecode(path)
        source = self.base and self.base / name
        if source and source.is_dir() and source.resolve() == source and btrfs.is_subvolume(source):
            btrfs.snapshot(source, self.tree / name)
        else:
            btrfs.create(self.tree / name)
        self.subvolumes.append(self.tree / name)


class Store:
    """All that changes something needs the filesystem to be writable."""

    def __init__(self, mount: Path) -> None:
        self.mount = mount
        self._staging = mount / "staging"

    def folder(self, number: int) -> Path:
        return self.mount / RELEASES / str(number)

    def other_than(self, numbers: Collection[int]) -> list[Path]:
        wanted = set(map(self.folder, numbers))
        found = [*self.mount.glob(f"{RELEASES}/[0-9]*"), *self.mount.glob(self._staging.name)]
        return [folder for folder in found if folder not in wanted]

    def remove(self, folders: Collection[Path]) -> None:
        for folder in folders:
            btrfs.remove(folder)
        if btrfs.has_unreclaimed(self.mount):
            btrfs.reclaim(self.mount)

    @contextmanager
    def draft(self, number: int, base: int | None) -> Iterator[Draft]:
        """If the block succeeds, the draft becomes a read-only release. If not, nothing is left of it."""
        draft = Draft(self._staging, None if base is None else (self.folder(base) / TREE).resolve())
        try:
            self._staging.mkdir(0o700)
            draft.make_subvolume(b"")
            draft.is_as_installed = bool(draft.base and _is_sealed(draft.base))
            yield draft
            # A subvolume can be read-only and still lack its data after a crash.
            btrfs.sync(self.mount)
            for subvolume in draft.subvolumes:
                btrfs.set_read_only(subvolume, True)
            draft.tree.with_name(_SEAL).write_bytes(b"%d\n" % btrfs.last_change(draft.tree))
            self.folder(number).parent.mkdir(exist_ok=True)
            durable.rename(self._staging, self.folder(number))
            btrfs.sync(self.mount)
        except BaseException:
            # If this fails too, the first failure is the one to report. The next run cleans up.
            with log.ignoring("removing a draft"):
                self.remove([self._staging])
            raise
