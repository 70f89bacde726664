"""Copying what a release ships in /var, /home and /root to the data partition. The initrd runs this.

Each path is offered once, so what the application deletes stays deleted. The record of that lies beside the
changes to /etc: it falls back with a trial, as the declared folders do, and goes with a factory reset.
"""

import json
import os
import re
import shutil
import time
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from abupdate import durable, log
from abupdate.device.record.data import Data
from abupdate.device.record.this_boot import ThisBoot
from abupdate.device.userdata import declared
from abupdate.disk.initrd import FACTORY, TREE
from abupdate.errors import Error
from abupdate.process import run

_RECORD = "populated.json"
# One program owns such a folder, and a file from another release could ruin its database.
_STATE_FOLDER = re.compile(r"var/(lib|cache|spool|opt|local)/(private/[^/]+|(?!private$)[^/]+)")
_TIME_LIMIT = 300  # seconds, well within what the initrd's watchdog allows


@dataclass
class _Record:
    offered: set[str] = field(default_factory=set)  # with a / at its end, a state folder's contents
    # For those in a declared folder, the deployment that brought each.
    brought_by: dict[str, int] = field(default_factory=dict)

    @classmethod
    def load(cls, path: Path) -> "_Record":
        """Without one, as on a card of the first release, whatever is missing is copied once more."""
        with log.ignoring(f"reading {path}", OSError, ValueError, LookupError, TypeError, AttributeError):
            fields = json.loads(path.read_bytes())
            return cls(set(map(str, fields["offered"])), {k: int(v) for k, v in fields["brought_by"].items()})
        return cls()

    def save(self, path: Path) -> None:
        fields = {"format": 1, "offered": sorted(self.offered), "brought_by": self.brought_by}
        durable.write(path, json.dumps(fields).encode())

    def forget_later_than(self, number: int) -> None:
        """`rollback --with-data` takes away what later releases brought, but leaves /etc and this record."""
        self.offered -= {name for name, by in self.brought_by.items() if by > number}
        self.brought_by = {name: by for name, by in self.brought_by.items() if by <= number}


def _is_folder(path: Path) -> bool:
    return not path.is_symlink() and path.is_dir()


def _shipped(factory: Path, name: str) -> Iterator[str]:
    """What lies in the folder `name`, each folder before its contents."""
    for child in sorted(os.listdir(factory / name)):
        yield (path := f"{name}/{child}")
        if not _is_folder(factory / path):
            continue
        if not _STATE_FOLDER.fullmatch(path):
            yield from _shipped(factory, path)
        elif os.listdir(factory / path):
            yield f"{path}/"


def _is_vacant(data: Path, name: str) -> bool:
    """Follows no link, since the application may have made it. An empty state folder holds no state."""
    for parent in reversed(Path(name).parents):
        if not _is_folder(data / parent):
            return not os.path.lexists(data / parent)
    if name.endswith("/") and _is_folder(data / name):
        return not os.listdir(data / name)
    return not os.path.lexists(data / name)


def _remove(path: Path) -> None:
    shutil.rmtree(path) if _is_folder(path) else path.unlink(missing_ok=True)


def _draft_of(target: Path) -> Path:
    """Beside it, since no rename leaves a subvolume. The next attempt finds what a power cut has left."""
    return target.with_name(f".abupdate-{zlib.crc32(os.fsencode(target.name)):08x}")


def _copy_to_draft(factory: Path, data: Path, path: Path, deadline: float) -> None:
    for parent in reversed(path.parents):
        if not (data / parent).exists():
            (data / parent).mkdir(0o700)
            status = (factory / parent).stat()
            os.chown(data / parent, status.st_uid, status.st_gid)
            shutil.copystat(factory / parent, data / parent)
    _remove(draft := _draft_of(data / path))
    try:
        run("cp", "-aT", "--", factory / path, draft, timeout=max(1, int(deadline - time.monotonic())))
    except Error:
        _remove(draft)
        raise


def _copy(factory: Path, data: Path, paths: list[Path]) -> dict[Path, Error | OSError]:
    """Each path appears whole or not at all. Returns those that failed."""
    failed: dict[Path, Error | OSError] = {}
    deadline = time.monotonic() + _TIME_LIMIT
    for path in paths:
        try:
            _copy_to_draft(factory, data, path, deadline)
        except (Error, OSError) as error:
            failed[path] = error
    durable.sync_filesystem(data)
    for path in (path for path in paths if path not in failed):
        try:
            if _is_folder(data / path):
                (data / path).rmdir()  # it may be a subvolume, which no rename replaces
            _draft_of(data / path).rename(data / path)
        except OSError as error:
            failed[path] = error
    durable.sync_filesystem(data)
    return failed


def populate(boot: ThisBoot) -> None:
    factory, data = boot.release / TREE / FACTORY, boot.data
    file = Data(data, persistent=True).etc_changes(boot.number) / _RECORD
    record = _Record.load(file)
    record.forget_later_than(boot.number)
    tops = [top for top in ("var", "home", "root") if _is_folder(factory / top)]
    new = [name for top in tops for name in _shipped(factory, top) if name not in record.offered]
    vacant = {Path(name) for name in new if _is_vacant(data, name)}
    failed = _copy(factory, data, sorted(path for path in vacant if vacant.isdisjoint(path.parents)))

    falling_back: set[Path] = set()
    with log.ignoring("reading the declared folders"):
        falling_back = set(declared.read(boot.release / TREE))
    for name in new:
        if failed.keys().isdisjoint(way := (Path(name), *Path(name).parents)):
            record.offered.add(name)
            if not falling_back.isdisjoint(way):
                record.brought_by[name] = boot.number
    record.save(file)
    if failed:
        raise next(iter(failed.values()))
