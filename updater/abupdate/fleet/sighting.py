"""What the maker knows of one key: all that `fleet` shows, and all that a rollout goes by.

Nothing here does input or output.
"""

from dataclasses import dataclass, replace
from enum import StrEnum

from abupdate.release import report as reports
from abupdate.release.report import Report

# Two cards take turns in one object, so the doubt has to outlast the reports that look right.
_TWO_CARDS_FOR = 7 * 86400
_BOARDS = 4


class Doubt(StrEnum):
    JUNK = "junk"  # what lies in the key's place is no valid report of its own
    REPLAYED = "replayed"  # it is an older one than has been seen
    TWO_CARDS = "two-cards"  # two boards report under this key


@dataclass(slots=True)  # not frozen, which would take a second for 100,000
class Sighting:
    name: str  # of its object, which follows from the key
    key: bytes = b""  # raw and public; empty for junk that no known key would have written
    # Its device's ID in the ledger, or as the maker has accepted it; empty if it has no vote.
    enrolled_as: str = ""
    report: Report | None = None  # the last good one
    seen: float | None = None  # when its object was last written, by the store's clock; None if there is none
    changed: float | None = None  # as `seen` was, when this report was first read
    doubt: Doubt | None = None
    why: str = ""  # it is junk; holds nothing that a device wrote
    retired_as: str = ""  # its device's ID, if the maker has retired the key
    boards: tuple[str, ...] = ()  # the last values of `hardware`, the latest last
    clashed: float | None = None  # when two boards last showed under this key
    behind_since: float | None = None  # since when an update has been staged, waiting or failing


def junk(before: Sighting, why: str, time: float) -> Sighting:
    return replace(before, seen=time, doubt=Doubt.JUNK, why=why)


def step(before: Sighting, data: bytes, time: float) -> Sighting:
    """What is known once `data` was written into the key's object at `time`.

    Of a key that is new, `before` is `Sighting(name, key, enrolled_as)`, or just `Sighting(name)`.
    """
    try:
        key, report = reports.decode(before.name, data)
    except ValueError as error:
        return junk(before, str(error), time)
    last, boards, clashed = before.report, before.boards, before.clashed
    if last and report.hardware and boards and report.hardware != boards[-1]:
        # A card that has moved to another board counts on, and the old board is not heard of again.
        if report.counter <= last.counter or report.hardware in boards:
            clashed = time
        if report.counter <= last.counter:
            return replace(before, seen=time, doubt=Doubt.TWO_CARDS, why="", clashed=clashed)
    elif last and report.counter < last.counter:
        return replace(before, seen=time, doubt=Doubt.REPLAYED, why="")
    if report.hardware:
        boards = (*(board for board in boards if board != report.hardware), report.hardware)[-_BOARDS:]
    behind_since = None
    if report.staged or report.waiting or report.error:
        goes_on = last and last.default == report.default and before.behind_since is not None
        behind_since = before.behind_since if goes_on else time
    return Sighting(
        before.name,
        key,
        before.enrolled_as,
        report,
        seen=time,
        changed=before.changed if report == last else time,
        doubt=Doubt.TWO_CARDS if clashed is not None and time - clashed < _TWO_CARDS_FOR else None,
        retired_as=before.retired_as,
        boards=boards,
        clashed=clashed,
        behind_since=behind_since,
    )
