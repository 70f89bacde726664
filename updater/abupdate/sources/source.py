"""What every source of releases has in common."""

from collections.abc import Mapping, Sequence
from enum import IntEnum
from types import MappingProxyType
from typing import TYPE_CHECKING, NamedTuple

from abupdate.device.record.outcome import Outcome
from abupdate.device.record.state import State
from abupdate.errors import Error

if TYPE_CHECKING:  # the API starts without cryptography
    from abupdate.release.channel import Recall


class Goal(IntEnum):
    """How far an update goes."""

    CHECK = 1
    DOWNLOAD = 2
    INSTALL = 3


class File(NamedTuple):
    location: str
    size: int = 0  # if it is known
    is_delta: bool = False  # then `size` is all that the update costs


class Offer(NamedTuple):
    id: str
    version: str
    files: Sequence[File]  # the cheapest first
    rolled_out: bool = True  # to this device
    required: bool = False
    urgent: bool = False
    assigned: bool = False  # the server asks for this very release, so a refusal is an error
    renewed: bool = False  # and asks anew, so an earlier rejection no longer counts
    most: Goal = Goal.INSTALL


class Answer(NamedTuple):
    offers: Sequence[Offer]  # the oldest first
    idle: Outcome  # the result if none of them is taken
    withdrawn: Mapping[str, str] = MappingProxyType({})  # by ID, why a staged release must not start
    keep: bool = False  # a withdrawn release may yet be wanted, so it stays on the disk
    window_open: bool = False  # the server has a window of its own for the reboot, which is open
    recalls: "Mapping[str, Recall] | None" = None  # by ID. None if the source knows of no such thing


class Source:
    interval = 0  # seconds until the next check, if the server names them

    def ask(self) -> Answer:
        raise NotImplementedError

    def hurry(self) -> None:
        """Somebody is waiting, so `ask` soon gives up on a silent server."""

    def notes(self, offer: Offer) -> str | None:
        """What its maker says of an offer of the last answer. It never fails."""
        return None

    def remember(self, state: State) -> None:
        """Enters into `state` what the next check has to know. The service saves it."""

    def hear_start(self, offer: Offer, goal: Goal) -> None:
        """The device is about to fetch the offer."""

    def hear_progress(self, done: int, total: int) -> None:
        """Of the download, in bytes."""

    def hear_result(self, outcome: Outcome) -> Outcome | None:
        """Returns the outcome for the user, or None to be asked again."""
        return outcome

    def hear_failure(self, error: Error) -> bool:
        """Returns whether to ask again."""
        return False
