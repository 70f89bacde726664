"""What boots next: the default, or once a one-shot. Entries and boot sets each have a class of their own."""

from collections.abc import Collection
from pathlib import Path

from abupdate.boot import oneshot
from abupdate.boot.deployment import Deployment
from abupdate.boot.entries import name_of
from abupdate.boot.entry_store import EntryStore
from abupdate.boot.slots import Slots
from abupdate.disk.fat import Fat
from abupdate.errors import Code, Error


class BootLoader:
    def __init__(self, partitions: Path, root: Path | None) -> None:
        """`partitions` has the disk's partitions by name. `root` is None for a disk on a workstation."""
        esp = Fat(partitions / "esp")
        self.slots = Slots(Fat(partitions / "firmware", "firmware"), esp, root)
        self.entries = EntryStore(esp, self.slots.board)
        self._one_shot = oneshot.choose(root, esp)

    def default(self) -> Deployment:
        if not (deployments := self.entries.deployments()):
            raise Error(
                "the boot partition has no entry of abupdate's",
                hint="Flash the card anew.",
                code=Code.DAMAGED_DISK,
            )
        return deployments[0]

    def set_default(self, deployment: Deployment) -> None:
        """One sector, in place. This is the commit point of a commit and of a rollback."""
        self.entries.put_first(deployment)

    def one_shot(self) -> Deployment | None:
        """What the next boot starts in place of the default, and the boot after it does not."""
        name = self._one_shot.get()
        return next((found for found in self.entries.deployments() if name_of(found) == name), None)

    def set_one_shot(self, deployment: Deployment | None, *, slot: str | None = None) -> None:
        """With `slot`, the next boot also asks the firmware to start that slot's boot set, once."""
        program = None if slot is None else self.slots.aim_tryboot(slot)
        self._one_shot.set(deployment and name_of(deployment), program)

    def tryboot_armed(self) -> bool:
        return bool(self._one_shot.program())

    def retain(self, numbers: Collection[int]) -> None:
        """Makes all other deployments unbootable, the one-shot first."""
        if (armed := self.one_shot()) and armed.number not in numbers:
            self.set_one_shot(None)
        self.entries.retain(numbers)
