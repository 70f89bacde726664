"""What a boot loader can start."""

from enum import Enum, auto
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from abupdate.release.manifest import Manifest


class DeploymentState(Enum):
    COMMITTED = auto()
    DEMOTED = auto()  # by the initrd, which could not mount it, or saw too many of its boots fail
    UNCOMMITTED = auto()


class Deployment(NamedTuple):
    """A release as installed on one device."""

    number: int  # never given to another deployment of this device
    compatible: str
    version: str
    id: str  # of the release
    partition: str
    local: bool = False  # made by `abupdate run`
    state: DeploymentState = DeploymentState.UNCOMMITTED

    @property
    def committed(self) -> bool:
        return self.state is DeploymentState.COMMITTED

    @property
    def uncommitted(self) -> bool:
        return self.state is DeploymentState.UNCOMMITTED

    @classmethod
    def of(cls, release: "Manifest", release_id: str, *, number: int, partition: str) -> "Deployment":
        return cls(number, release.compatible, release.version, release_id, partition, release.local)
