"""What the life cycle needs from a way of laying releases on disk."""

from collections.abc import Collection
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple, Protocol

from abupdate.boot.deployment import Deployment


class System(NamedTuple):
    """The mounted top level of the partition that holds the running release."""

    mount: Path
    partition: str
    devices: Path  # a folder that has each of the disk's partitions by name


class Draft(Protocol):
    """A release that is being written."""

    folder: Path
    is_as_installed: bool  # it starts from a tree that nothing has changed since its installation

    @property
    def tree(self) -> Path: ...

    def make_subvolume(self, path: bytes) -> None: ...


class Strategy(Protocol):
    name: str

    def folder(self, deployment: Deployment) -> Path:
        """Where an installed release can be read."""

    def target(self) -> str:
        """The name of the partition on which the next release will lie."""

    def overwrites(self, deployment: Deployment) -> bool:
        """Whether staging destroys this release, so that its entry has to go first."""

    def can_share(self) -> bool:
        """Whether the next release can start as a snapshot of the running one."""

    def free(self, *, sharing: bool) -> int:
        """The bytes that the next release may add to that snapshot, or take up without it."""

    def stage(self, number: int, base: int | None) -> AbstractContextManager[Draft]:
        """Gives a writable snapshot of `base`, the running release, or else an empty tree.

        If the block succeeds, that becomes the deployment `number`, durably.
        """

    def retain(self, numbers: Collection[int]) -> None:
        """Frees the space of all other releases, and of what interrupted updates left."""

    def close(self) -> None: ...
