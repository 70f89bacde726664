"""What a verb did."""

from collections.abc import Mapping
from enum import Enum
from types import MappingProxyType
from typing import NamedTuple


class Result(Enum):
    DONE = "done"
    NOTHING_TO_DO = "nothing-to-do"
    UPDATE_AVAILABLE = "update-available"
    REBOOT_NEEDED = "reboot-needed"


class Outcome(NamedTuple):
    result: Result
    version: str
    message: str
    figures: Mapping[str, int] = MappingProxyType({})
    notes: str = ""  # what its maker says of the release

    def as_json(self) -> dict[str, object]:
        notes = {"notes": self.notes} if self.notes else {}
        return {"result": self.result.value, "version": self.version, **self.figures, **notes}
