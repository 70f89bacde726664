"""The boot entries on a card, with the kernels and initrds that they name."""

import os
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from abupdate import log, progress
from abupdate.boot import entries
from abupdate.boot.deployment import Deployment, DeploymentState
from abupdate.boot.entries import BootEntry
from abupdate.disk.fat import Fat
from abupdate.disk.table import SECTOR
from abupdate.errors import Error

if TYPE_CHECKING:
    from abupdate.release.manifest import Manifest
    from abupdate.tree.listing import Entry

_BootFiles = Mapping[str, "Entry"]  # by name on the boot partition

# For the entry, the rounding to clusters, and U-Boot's rewriting of its variable file.
_SLACK = 256 * 1024


class _Stored(NamedTuple):
    """The file of an entry."""

    data: bytes
    entry: BootEntry | None = None
    later_format: bool = False


class EntryStore:
    def __init__(self, esp: Fat, board: Callable[[], bytes | None]) -> None:
        self._fat, self._board = esp, board
        self._cache: dict[str, _Stored] | None = None
        self._repaired = False

    def repair(self) -> bool:
        """Must come before any write, and before any decision to write. Returns whether it found damage."""
        damaged = self._fat.check()
        if damaged or not all(stored.data for stored in (self._cache or {}).values()):
            self._cache = None
        self._repaired = True
        return damaged

    def forget(self) -> None:
        self._cache = None

    def held_open(self) -> AbstractContextManager[None]:
        return self._fat.held_open()

    def deployments(self) -> list[Deployment]:
        """The default first, and the others in the order in which they would follow it."""
        return [entry.deployment for entry in self._entries()]

    def put_first(self, deployment: Deployment) -> None:
        self._write(self._entry(deployment).committed(self._next_rank()))

    def uncommit(self, deployment: Deployment) -> Deployment:
        """Makes a deployment that is not the default fit for a trial."""
        uncommitted = deployment._replace(state=DeploymentState.UNCOMMITTED)
        self._write(self._entry(deployment)._replace(deployment=uncommitted))
        return uncommitted

    def recommit(self, deployment: Deployment) -> None:
        """Undoes that. It keeps its rank, so the default stays."""
        entry = self._entry(deployment)
        self._write(entry.committed(entry.rank))

    def edited(self) -> list[Deployment]:
        """Those whose entries are understood, but are not as abupdate writes them."""
        return [
            entry.deployment for entry in self._entries() if entry.encode() != self._all()[entry.name].data
        ]

    def not_understood(self, *, later_formats: bool = True) -> set[int]:
        """The numbers of the entries that give no deployment."""
        return {
            entries.number_of(name) or 0
            for name, stored in self._all().items()
            if not stored.entry and (later_formats or not stored.later_format)
        }

    def normalize(self, corrected: Collection[Deployment]) -> None:
        """Gives every entry abupdate's own form, which older updaters need, and keeps the default."""
        by_number = {deployment.number: deployment for deployment in corrected}
        found = [
            e._replace(deployment=by_number.get(e.deployment.number, e.deployment)) for e in self._entries()
        ]
        committed = [entry for entry in found if entry.deployment.committed]
        if any(other.rank >= committed[0].rank for other in committed[1:]):
            found[found.index(committed[0])] = committed[0].committed(self._next_rank())
        for entry in found:
            self._write(entry)

    def rebuild(self, deployment: Deployment, release: "Manifest", tree: Path, *, default: bool) -> None:
        """Writes the entry of an installed release anew."""
        from abupdate.tree.listing import CHUNK_SIZE  # not for `status`

        def start_of(file: "Entry") -> bytes:
            with (tree / os.fsdecode(file.path)).open("rb") as stream:
                return stream.read(CHUNK_SIZE)

        entry = self.make(deployment, release, start_of)
        self._copy(self._lacking(entry, release), tree)
        self._write(entry.committed(self._next_rank()) if default else entry)

    def discard(self, number: int) -> None:
        """Removes an entry that is not understood."""
        [name] = (name for name in self._all() if entries.number_of(name) == number)
        self._cache = None
        self._fat.delete(f"{entries.FOLDER}/{name}")

    def space(self, release: "Manifest") -> tuple[int, int]:
        """The bytes that a further deployment of this release needs, and those that are free."""
        present, files = self._stored_files(), entries.boot_files(release)
        return _SLACK + sum(
            file.size for name, file in files.items() if name not in present
        ), self._fat.free()

    def make(
        self, deployment: Deployment, release: "Manifest", read: Callable[["Entry"], bytes]
    ) -> BootEntry:
        """For `adding`. It writes nothing, and raises if the release could not be started."""
        return entries.make(deployment, release, read, board=self._board())

    @contextmanager
    def adding(
        self, entry: BootEntry, release: "Manifest", tree: Callable[[], Path], unread: Collection[str] = ()
    ) -> Iterator[None]:
        """The block writes the deployment's tree. If it succeeds, the boot files and the entry follow."""
        yield
        self._copy(self._lacking(entry, release, unread), tree())
        self._cache = None
        self._fat.create(f"{entries.FOLDER}/{entry.name}", entry.encode())

    def files_of(self, deployment: Deployment) -> frozenset[str]:
        return frozenset(self._entry(deployment).files)

    def damaged_files(self, deployment: Deployment, release: "Manifest") -> list[str]:
        return list(self._lacking(self._entry(deployment), release))

    def restore_files(
        self, deployment: Deployment, release: "Manifest", tree: Path, unread: Collection[str] = ()
    ) -> bool:
        """Copies the boot files that are missing or damaged. Returns whether there were any."""
        self._copy(lacking := self._lacking(self._entry(deployment), release, unread), tree)
        return bool(lacking)

    def retain(self, numbers: Collection[int]) -> None:
        """Removes the entries of all other deployments, and after that the files that no entry names."""
        for entry in self._entries():
            if entry.deployment.number not in numbers:
                self._cache = None
                self._fat.delete(f"{entries.FOLDER}/{entry.name}")
        if self.not_understood():
            return  # it may name any of the files
        used = {name for entry in self._entries() for name in entry.files}
        for name in self._stored_files() - used:
            if name.rpartition(".")[2] in entries.KINDS:
                self._fat.delete(name)

    def _all(self) -> dict[str, _Stored]:
        """In the order of systemd-boot."""
        if self._cache is None:
            found = {
                name: self._read(name) for name in filter(entries.number_of, self._fat.names(entries.FOLDER))
            }
            self._cache = dict(
                sorted(found.items(), key=lambda item: entries.boot_order(item[0], item[1].data))
            )
        return self._cache

    def _read(self, name: str) -> _Stored:
        try:
            data = self._fat.read(f"{entries.FOLDER}/{name}")
        except Error as error:
            # Before the repair, that is what a power cut leaves. After it, it is an I/O error.
            if self._repaired:
                raise
            log.ignored(f"reading the boot entry {name}", error)
            return _Stored(b"")
        try:
            return _Stored(data, entries.decode(name, data))
        except Error as error:
            log.ignored(f"reading the boot entry {name}", error)
            return _Stored(data, later_format=True)

    def _write(self, entry: BootEntry) -> None:
        """One sector decides: the entry's first, or else the one that says where its file lies."""
        path, new, stored = f"{entries.FOLDER}/{entry.name}", entry.encode(), self._all().get(entry.name)
        if stored and stored.data == new:
            return
        self._cache = None
        if not stored:
            self._fat.create(path, new)
            return
        in_place = len(stored.data) == len(new) and stored.data[SECTOR:] == new[SECTOR:]
        if not (in_place and self._fat.overwrite(path, new)):
            self._fat.replace(path, new)

    def _next_rank(self) -> int:
        return max((entries.rank_of(stored.data) for stored in self._all().values()), default=0) + 1

    def _entries(self) -> list[BootEntry]:
        return [stored.entry for stored in self._all().values() if stored.entry]

    def _entry(self, deployment: Deployment) -> BootEntry:
        return next(entry for entry in self._entries() if entry.deployment.number == deployment.number)

    def _stored_files(self) -> set[str]:
        return {f"{entries.BOOT_FILES}/{name}" for name in self._fat.names(entries.BOOT_FILES)}

    def _lacking(self, entry: BootEntry, release: "Manifest", unread: Collection[str] = ()) -> _BootFiles:
        """Those that are `unread` only have to be there."""
        names = set(entry.files) - (self._stored_files().intersection(unread) if unread else set())
        wanted = ((name, file) for name, file in entries.boot_files(release).items() if name in names)
        if names:
            self._fat.flush()  # another command may hold the partition open, and so its files in memory
        return {name: file for name, file in wanted if self._fat.sha256(name) != file.sha256}

    def _copy(self, files: _BootFiles, tree: Path) -> None:
        for name, file in files.items():
            with progress.step(f"Copying {name.rpartition('.')[2]}", file.size):
                self._fat.copy(name, tree / os.fsdecode(file.path), file.sha256)
