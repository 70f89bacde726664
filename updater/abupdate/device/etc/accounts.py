"""Merging a release's users and groups into account files that were edited on the device."""

import os
import stat
from pathlib import Path

from abupdate import durable

Rows = dict[str, list[str]]  # each line's fields, by the first

FILES = ("passwd", "shadow", "group", "gshadow")
_MEMBERS = 3


def _rows(path: Path) -> Rows:
    lines = path.read_text(errors="surrogateescape").split("\n") if path.is_file() else []
    rows: Rows = {}
    for number, line in enumerate(lines):
        if line:
            # A comment, or a second line of one name, stays as it is.
            name = line.partition(":")[0]
            rows[name if ":" in line and name not in rows else f":{number}"] = line.split(":")
    return rows


def _members(local: str, old: str, new: str) -> str:
    mine, was, now = (list(filter(None, names.split(","))) for names in (local, old, new))
    kept = [name for name in mine if name in now or name not in was]
    return ",".join(kept + [name for name in now if name not in (*was, *mine)])


def merged(local: Rows, old: Rows, new: Rows, *, groups: bool) -> Rows:
    """Each line follows the release from `old` to `new`, but for the fields that were changed locally."""
    result: Rows = {}
    for name, row in local.items():
        was, now = old.get(name), new.get(name)
        if name.startswith(":") or (not now and row != was):
            result[name] = row
        elif now and len(row) == len(now) == len(was or row):
            result[name] = (
                row if not was else [n if r == w else r for r, w, n in zip(row, was, now, strict=True)]
            )
            if groups and row[_MEMBERS:]:
                members = _members(row[_MEMBERS], was[_MEMBERS] if was else "", now[_MEMBERS])
                result[name] = [*result[name][:_MEMBERS], members, *row[_MEMBERS + 1 :]]
        elif now:
            result[name] = row
    return result | {name: row for name, row in new.items() if name[:1] != ":" and name not in {*old, *local}}


def merge(lower: Path, changes: Path) -> list[str]:
    """Needs the overlay to be unmounted. Returns a warning for each new account whose ID is taken."""
    warnings = []
    for name in FILES:
        file = changes / "upper" / name
        if not file.is_file() or file.is_symlink() or not (lower / name).is_file():
            continue
        local = _rows(file)
        rows = merged(local, _rows(changes / "below" / name), _rows(lower / name), groups=name[0] == "g")
        if name in ("passwd", "group"):
            owners = {tuple(row[2:3]): owner for owner, row in rows.items() if owner in local}
            warnings += [
                f"the release's new {new} has the same ID in /etc/{name} as {owners[tuple(row[2:3])]}"
                for new, row in rows.items()
                if new not in local and tuple(row[2:3]) in owners
            ]
        if rows != local:
            status = file.stat()
            with durable.replacing(file) as draft:
                os.fchown(draft.fileno(), status.st_uid, status.st_gid)
                os.fchmod(draft.fileno(), stat.S_IMODE(status.st_mode))
                draft.writelines(os.fsencode(":".join(row) + "\n") for row in rows.values())
    return warnings
