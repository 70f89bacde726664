"""Keeping the IDs of users and groups, which own files on devices, the same in every release.

Debian hands out system IDs in the order of installation, so one new package moves others.
"""

import os
import re
import stat
from pathlib import Path

from abupdate import progress
from abupdate.build.project.lock import FILE, Lock
from abupdate.errors import Code, Error

_HANDED_OUT = range(100, 1000)
# Its numbers only keep these groups out of the way of others. The lock may hold different ones.
_SUGGESTED = "zz-abupdate.conf"
_CAPABILITY = "security.capability"


def _rows(tree: Path, name: str) -> list[list[str]]:
    return [
        line.split(":") for line in (tree / "etc" / name).read_text(errors="surrogateescape").splitlines()
    ]


def _ids(tree: Path, name: str) -> dict[str, int]:
    return {row[0]: int(row[2]) for row in _rows(tree, name) if row[3:]}


def _chosen(tree: Path) -> set[int]:
    """The numbers that someone wrote into sysusers.d."""
    files = [*tree.glob("usr/lib/sysusers.d/*.conf"), *tree.glob("etc/sysusers.d/*.conf")]
    text = "\n".join(
        file.read_text(errors="replace") for file in files if file.is_file() and file.name != _SUGGESTED
    )
    return {
        int(n) for ids in re.findall(r"^\s*[ug]!?\s+\S+\s+(\S+)", text, re.M) for n in re.findall(r"\d+", ids)
    }


def _moves(kind: str, found: dict[str, int], pinned: dict[str, int], chosen: set[int]) -> dict[int, int]:
    owners = {number: name for name, number in pinned.items()}
    free = (number for number in _HANDED_OUT if number not in {*owners, *found.values(), *chosen})
    moves = {}
    for name, number in found.items():
        if pinned.get(name) == number or (name not in pinned and number not in owners):
            continue
        if number not in _HANDED_OUT or number in chosen:
            clash = f"had {pinned[name]}" if name in pinned else f"that belongs to {owners[number]}"
            raise Error(
                f"the {kind} {name} has the ID {number}, but {clash}, so files on devices would change hands",
                hint=f"Choose its ID to suit {FILE}. If no device has shipped, delete the entry there.",
                code=Code.LOCK_MISMATCH,
            )
        moves[number] = pinned[name] if name in pinned else next(free)
        progress.say(f"‣  The {kind} {name} gets the ID {moves[number]}, to suit {FILE}")
    return moves


def pin(tree: Path, lock: Lock) -> None:
    """Moves what was handed out to its locked ID, and adds the new accounts to the lock."""
    chosen = _chosen(tree)
    users = _moves("user", _ids(tree, "passwd"), lock.users, chosen)
    groups = _moves("group", _ids(tree, "group"), lock.groups, chosen)
    if users or groups:
        _renumber(tree, "passwd", {2: users, 3: groups})
        _renumber(tree, "group", {2: groups})
        # All are looked at first, or a file with two names would move twice.
        for path, status in [(path, path.lstat()) for path in tree.rglob("*")]:
            _hand_over(path, status, users, groups)
    lock.users |= _ids(tree, "passwd")
    lock.groups |= _ids(tree, "group")


def _renumber(tree: Path, name: str, columns: dict[int, dict[int, int]]) -> None:
    rows = _rows(tree, name)
    for row in rows:
        for column, moves in columns.items() if row[3:] else ():
            row[column] = str(moves.get(int(row[column]), row[column]))
    (tree / "etc" / name).write_text("".join(":".join(row) + "\n" for row in rows), errors="surrogateescape")


def _hand_over(path: Path, status: os.stat_result, users: dict[int, int], groups: dict[int, int]) -> None:
    if status.st_uid not in users and status.st_gid not in groups:
        return
    # A new owner would cost a program its capabilities and its set-ID bits.
    regular = stat.S_ISREG(status.st_mode)
    capability = os.getxattr(path, _CAPABILITY) if regular and _CAPABILITY in os.listxattr(path) else None
    os.lchown(path, users.get(status.st_uid, -1), groups.get(status.st_gid, -1))
    if regular:
        path.chmod(stat.S_IMODE(status.st_mode))
    if capability:
        os.setxattr(path, _CAPABILITY, capability)
