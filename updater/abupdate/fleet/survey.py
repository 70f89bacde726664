"""Reading the place of the reports: one listing, and the objects that have changed since the last time."""

import hashlib
from argparse import Namespace
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from abupdate.factory import ledger
from abupdate.fleet import place as places
from abupdate.fleet import roll as rolls
from abupdate.fleet.memory import Known, Memory, uncollected
from abupdate.fleet.sighting import Doubt, Sighting, junk, step
from abupdate.publish.server import Stored
from abupdate.release import report as reports
from abupdate.release.request import ANSWER_NAME


@dataclass(frozen=True, kw_only=True)
class Inputs:
    reports: str
    sheets: tuple[Path, ...] = ()
    ledgers: tuple[Path, ...] = ()
    accepted: Path | None = None  # None for the default file, which need not exist

    @classmethod
    def of(cls, args: Namespace) -> "Inputs":
        """From the options of `cli.fleet_options.add_inputs`."""
        return cls(
            reports=args.reports, sheets=tuple(args.sheet), ledgers=tuple(args.ledger), accepted=args.accepted
        )

    def roll(self) -> rolls.Roll:
        for sheet in self.sheets:
            sheet.stat()  # a sheet need not have a ledger yet, but a mistyped name must not cost the votes
        beside = filter(Path.exists, map(ledger.path_for, self.sheets))
        return rolls.read([*beside, *self.ledgers], self.accepted)


def _tag(stored: Stored) -> str:
    return f"{stored.size} {stored.tag or stored.time}"


def _is_outdated(known: Known | None, stored: Stored) -> bool:
    """The doubt about two cards ends with time, also if the bytes stay the same."""
    return not known or known.tag != _tag(stored) or known.sighting.doubt is Doubt.TWO_CARDS


def _fetched(place: places.Place, listed: dict[str, Stored], known: dict[str, Known]) -> Iterator[Known]:
    def before(name: str) -> Known:
        return known.get(name) or Known("", b"", Sighting(name))

    names = [
        n for n, stored in listed.items() if _is_outdated(known.get(n), stored) and reports.NAME.fullmatch(n)
    ]
    places.check_is_private(place, names[0] if names else None)
    for name in (name for name in names if listed[name].size > reports.MAX_SIZE):
        yield Known(
            _tag(listed[name]), b"", junk(before(name).sighting, "it is too large", listed[name].time)
        )
    small = [name for name in names if listed[name].size <= reports.MAX_SIZE]
    for name, data in place.read(small, reports.MAX_SIZE + 1):
        _, last_digest, sighting = before(name)
        digest = hashlib.sha256(data).digest()[:16]
        if digest != last_digest or sighting.doubt is Doubt.TWO_CARDS:
            sighting = step(sighting, data, listed[name].time)
        yield Known(_tag(listed[name]), digest, sighting)


def _joined(roll: rolls.Roll, listed: dict[str, Stored], known: dict[str, Known]) -> list[Sighting]:
    enrolled = {reports.name_for(key): key for key in roll.enrolled}
    retired = {reports.name_for(key): key for key in roll.retired}
    sightings = []
    for name in sorted(listed.keys() | enrolled.keys()):
        stored = listed.get(name)
        if item := known.pop(name, None):
            s = item.sighting
        elif stored and not reports.NAME.fullmatch(name):
            s = junk(Sighting(name), "no report has such a name", stored.time)
        else:
            s, stored = Sighting(name), None  # if it was listed, it has been deleted since
        s.key = enrolled.get(name) or retired.get(name) or s.key
        s.enrolled_as, s.retired_as = roll.enrolled.get(s.key, ""), roll.retired.get(s.key, "")
        if stored:
            s.seen = stored.time
        else:
            s.doubt, s.why = None, ""
        sightings.append(s)
    return sightings


def survey(inputs: Inputs, *, channel_place: str | None) -> list[Sighting]:
    """One for each object in the place, and for each enrolled key. `channel_place` is what `--to` names.

    Without the memory of an earlier read, as in a fresh CI job, junk hides a key's last good report,
    `changed` is `seen`, and neither a replay nor two cards can show.
    """
    roll = inputs.roll()
    with closing(places.at(inputs.reports, channel_place)) as place:
        memory = Memory(places.identity(inputs.reports))
        # In this order, so that what another command remembers meanwhile is never newer than the listing.
        known = memory.load()
        # A name with a dot at its start is an upload that is under way.
        listed = {
            name: stored
            for name, stored in place.list().items()
            if not name.startswith(".") and not ANSWER_NAME.fullmatch(name)
        }
        fresh: list[Known] = []
        try:
            fresh.extend(_fetched(place, listed, known))
        finally:
            memory.save(
                fresh, forget=[n for n, k in known.items() if not k.sighting.report and n not in listed]
            )
    known.update((item.sighting.name, item) for item in fresh)
    del fresh
    with uncollected():
        return _joined(roll, listed, known)
