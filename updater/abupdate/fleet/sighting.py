"""What the maker knows of one key: all that `fleet` shows, and all that a rollout goes by."""

from dataclasses import dataclass
from enum import StrEnum

from abupdate.release.report import Report


class Doubt(StrEnum):
    JUNK = "junk"  # what lies in the key's place is no valid report of its own
    REPLAYED = "replayed"  # it is an older one than has been seen
    TWO_CARDS = "two-cards"  # two boards report under this key


@dataclass(frozen=True, slots=True)
class Sighting:
    name: str  # of its object, which follows from the key
    key: bytes  # raw and public; empty for junk that no known key would have written
    enrolled_as: (
        str  # its device's ID in the ledger, or as the maker has accepted it; empty if it has no vote
    )
    report: Report | None  # the last good one
    seen: float | None  # when its object was last written, by the store's clock; None if there is none
    changed: float | None  # as `seen` was, when this report was first read
    doubt: Doubt | None = None
