"""What the maker's machine remembers of each object, where no device can write. It can be lost."""

import gc
import hashlib
import marshal
import os
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import astuple, fields
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from abupdate import progress
from abupdate.fleet.sighting import Doubt, Sighting
from abupdate.release.report import Answer, Fallback, Release, Report

_FIELDS = [field.name for field in fields(Report)]
# A later abupdate may read more of a report, so it starts a table of its own.
_TABLE = f"sightings_{hashlib.sha256(' '.join(_FIELDS).encode()).hexdigest()[:8]}"
_ANSWERS = _FIELDS.index("answers")
_release = lru_cache(1024)(Release)


class Known(NamedTuple):
    tag: str  # from the listing, when the object was last fetched
    digest: bytes  # of its bytes then
    sighting: Sighting


def _row(known: Known) -> tuple[str, str, bytes, bytes]:
    """Marshalled, since JSON would take a third of the time of a later read."""
    s, values = known.sighting, None
    if s.report:
        values = [getattr(s.report, name) for name in _FIELDS]
        values = [astuple(value) if isinstance(value, Release) else value for value in values]
        values[_ANSWERS] = list(map(astuple, s.report.answers))
    history = s.key, values, s.changed, s.doubt and s.doubt.value, s.why, s.boards, s.clashed, s.behind_since
    return s.name, known.tag, known.digest, marshal.dumps(history, 4)


def _sighting(name: str, data: bytes) -> Sighting:
    """Its report was checked when it was fetched."""
    key, values, changed, doubt, why, boards, clashed, behind_since = marshal.loads(data)
    report = None
    if values:
        named = dict(zip(_FIELDS, values, strict=True))
        for field in ("running", "default", "staged", "trial", "booted"):
            named[field] = named[field] and _release(*named[field])
        named["fallback"] = named["fallback"] and Fallback(*named["fallback"])
        named["answers"] = [Answer(*answer) for answer in named["answers"]]
        report = Report(**named)
    return Sighting(
        name,
        key,
        report=report,
        changed=changed,
        doubt=doubt and Doubt(doubt),
        why=why,
        boards=boards,
        clashed=clashed,
        behind_since=behind_since,
    )


@contextmanager
def uncollected() -> Iterator[None]:
    """For making many objects that stay. Searching them for cycles would take a quarter of the time."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


class Memory:
    def __init__(self, place: str) -> None:
        home = os.environ.get("XDG_CACHE_HOME", "")
        folder = Path(home if os.path.isabs(home) else os.path.expanduser("~/.cache"), "abupdate/fleet")
        self._path = folder / f"{hashlib.sha256(os.fsencode(place)).hexdigest()[:16]}.sqlite"
        self._has_warned = False

    @contextmanager
    def _opened(self) -> Iterator[sqlite3.Connection]:
        self._path.parent.mkdir(0o700, parents=True, exist_ok=True)
        os.close(os.open(self._path, os.O_RDWR | os.O_CREAT, 0o600))
        with closing(sqlite3.connect(self._path, timeout=60)) as database, database:
            database.execute(f"CREATE TABLE IF NOT EXISTS {_TABLE} (name PRIMARY KEY, tag, digest, sighting)")
            yield database

    def _do_without(self, error: Exception) -> None:
        if not self._has_warned:
            progress.warn(f"{self._path} cannot be used, so earlier reports are not remembered: {error}")
        self._has_warned = True
        if not isinstance(error, OSError | sqlite3.OperationalError):  # it is damaged
            self._path.unlink(missing_ok=True)

    def load(self) -> dict[str, Known]:
        try:
            with self._opened() as database, uncollected():
                rows = database.execute(f"SELECT * FROM {_TABLE}")
                return {name: Known(tag, digest, _sighting(name, data)) for name, tag, digest, data in rows}
        except (OSError, sqlite3.Error, ValueError, EOFError, TypeError) as error:
            self._do_without(error)
            return {}

    def save(self, changed: Iterable[Known] = (), *, forget: Iterable[str] = ()) -> None:
        try:
            with self._opened() as database:
                database.executemany(f"REPLACE INTO {_TABLE} VALUES (?, ?, ?, ?)", map(_row, changed))
                database.executemany(f"DELETE FROM {_TABLE} WHERE name = ?", ((name,) for name in forget))
        except (OSError, sqlite3.Error) as error:
            self._do_without(error)
