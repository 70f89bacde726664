"""What the life cycle needs from a way of laying releases on disk."""

from collections.abc import Collection
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Protocol

# An installed release is a folder that holds these two.
TREE = "root"
MANIFEST = "manifest"


class Strategy(Protocol):
    name: str

    def folder(self, install: int) -> Path:
        """Where an installed release can be read."""

    def installs(self) -> set[int]:
        """The releases that are whole on disk, with or without a boot entry."""

    def target(self) -> str:
        """The name of the partition on which the next release will lie."""

    def free(self) -> int:
        """The bytes that the next release may add to the running one."""

    def stage(self, install: int, base: int) -> AbstractContextManager[Path]:
        """Gives a folder whose tree is a writable snapshot of `base`.

        If the block succeeds, that becomes the release `install`, durably and read-only.
        If not, nothing is left of it.
        """

    def retain(self, installs: Collection[int]) -> None:
        """Removes all other releases, and what interrupted updates left."""
