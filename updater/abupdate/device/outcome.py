"""What a verb did."""

from dataclasses import dataclass, field
from enum import Enum


class Result(Enum):
    DONE = "done"
    NOTHING_TO_DO = "nothing-to-do"
    UPDATE_AVAILABLE = "update-available"
    REBOOT_NEEDED = "reboot-needed"


@dataclass(frozen=True)
class Outcome:
    result: Result
    version: str
    message: str
    figures: dict[str, int] = field(default_factory=dict)
