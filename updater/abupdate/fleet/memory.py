"""What the maker's machine remembers of each object, where no device can write. It can be lost."""

import hashlib
import json
import os
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import fields
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from abupdate import progress
from abupdate.fleet.sighting import Doubt, Sighting
from abupdate.release.report import Fallback, Release, Report

# A later abupdate may read more of a report, so it starts a table of its own.
_TABLE = "objects_" + hashlib.sha256(" ".join(f.name for f in fields(Report)).encode()).hexdigest()[:8]
_COLUMNS = "name PRIMARY KEY, tag, digest, key, report, changed, doubt, why, boards, clashed, behind_since"
_release = lru_cache(1024)(Release)


class Known(NamedTuple):
    tag: str  # from the listing, when the object was last fetched
    digest: bytes  # of its bytes then
    sighting: Sighting


def _values(item: Any) -> dict[str, Any]:
    return {
        name: getattr(item, name)
        for name in item.__slots__ + getattr(item.__class__.__base__, "__slots__", ())
    }


def _report(text: str) -> Report:
    """It was checked when it was fetched, and a second check would double the time of a later read."""
    values = json.loads(text)
    for name in ("running", "default", "staged", "trial"):
        if release := values[name]:
            values[name] = _release(release["version"], release["id"])
    if values["fallback"]:
        values["fallback"] = Fallback(**values["fallback"])
    return Report(**values)


def _row(known: Known) -> tuple[object, ...]:
    s = known.sighting
    report = s.report and json.dumps(s.report, default=_values, separators=(",", ":"))
    history = s.changed, s.doubt, s.why, json.dumps(s.boards), s.clashed, s.behind_since
    return s.name, known.tag, known.digest, s.key, report, *history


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
            database.execute(f"CREATE TABLE IF NOT EXISTS {_TABLE} ({_COLUMNS})")
            yield database

    def _do_without(self, error: Exception) -> None:
        if not self._has_warned:
            progress.warn(f"{self._path} cannot be used, so earlier reports are not remembered: {error}")
        self._has_warned = True
        if not isinstance(error, OSError | sqlite3.OperationalError):  # it is damaged
            self._path.unlink(missing_ok=True)

    def load(self) -> dict[str, Known]:
        found = {}
        try:
            with self._opened() as database:
                for row in database.execute(f"SELECT * FROM {_TABLE}"):
                    name, tag, digest, key, report, changed, doubt, why, boards, clashed, behind = row
                    sighting = Sighting(
                        name,
                        key,
                        report=_report(report) if report else None,
                        changed=changed,
                        doubt=Doubt(doubt) if doubt else None,
                        why=why,
                        boards=tuple(json.loads(boards)),
                        clashed=clashed,
                        behind_since=behind,
                    )
                    found[name] = Known(tag, digest, sighting)
        except (OSError, sqlite3.Error, ValueError, KeyError, TypeError) as error:
            self._do_without(error)
            return {}
        return found

    def save(self, changed: Iterable[Known] = (), *, forget: Iterable[str] = ()) -> None:
        try:
            with self._opened() as database:
                database.executemany(
                    f"REPLACE INTO {_TABLE} VALUES ({', '.join('?' * 11)})", map(_row, changed)
                )
                database.executemany(f"DELETE FROM {_TABLE} WHERE name = ?", ((name,) for name in forget))
        except (OSError, sqlite3.Error) as error:
            self._do_without(error)
