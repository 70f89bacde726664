"""A folder of channels on a server. Only what a change needs of it comes to this machine."""

import random
import tempfile
import threading
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from pathlib import Path

from abupdate import log, progress
from abupdate.errors import Code, Error
from abupdate.publish import location
from abupdate.publish.folder import Folder
from abupdate.publish.rclone import Rclone
from abupdate.publish.server import Server, Stored
from abupdate.release import channel

_FOR_EVER, _BRIEFLY = "public, max-age=31536000, immutable", "public, max-age=60"
_LOCK = ".lock-"
# In seconds: how often a lock is renewed, when others take it for abandoned, and how long they wait for it.
_RENEWAL, _ABANDONED, _PATIENCE = 60, 600, 3600


class Lease:
    """A lock that needs no atomic operation of the server, only that a listing shows every finished upload.

    Each job uploads a file of its own, and then lists the folder. It holds the lock if it sees no other's.
    """

    def __init__(self, server: Server, work: Path) -> None:
        self._server, self._name, self._file = server, f"{_LOCK}{uuid.uuid4().hex}", work / "lock"
        self._file.write_text("abupdate publish is running\n")
        self._renewed, self._lapsed = time.monotonic(), False
        self.clock_offset = 0.0  # by how much the server's clock is ahead

    @property
    def is_valid(self) -> bool:
        return not self._lapsed and time.monotonic() - self._renewed < _ABANDONED / 2

    def _put(self) -> None:
        start = time.monotonic()
        self._server.upload(self._file, self._name, caching="no-store")
        self._renewed = start

    def _try(self) -> bool:
        self._put()
        if self._name not in (files := self._server.list()):
            hint = "Publish into a local folder, and upload that."
            raise Error(
                f"{self._server.name} does not list a new file, so it cannot be locked",
                hint=hint,
                code=Code.BAD_ANSWER,
            )
        self.clock_offset = files[self._name].time - time.time()
        others = [name for name in files if name.startswith(_LOCK) and not name.startswith(self._name)]
        abandoned = [name for name in others if files[self._name].time - files[name].time > _ABANDONED]
        for name in abandoned:
            with log.ignoring("deleting an abandoned lock"):
                self._server.delete(name)
        if others != abandoned:
            self._server.delete(self._name)
        return others == abandoned

    def _acquire(self) -> None:
        deadline, pause = time.monotonic() + _PATIENCE, 1
        while not self._try():
            if pause == 1:
                progress.say(f"Waiting for another job, which is publishing to {self._server.name}")
            if time.monotonic() > deadline:
                raise Error("another job is still publishing", hint="Run this again later.", code=Code.BUSY)
            time.sleep(random.uniform(0, pause := min(30, pause * 2)))

    def _renew_until(self, done: threading.Event) -> None:
        while not done.wait(_RENEWAL):
            with log.ignoring("renewing the lock"):
                self._lapsed = not self.is_valid
                self._put()

    @contextmanager
    def held(self) -> Iterator[None]:
        renewing = threading.Thread(target=self._renew_until, args=(done := threading.Event(),), daemon=True)
        try:
            self._acquire()
            renewing.start()
            yield
        finally:
            done.set()
            if renewing.is_alive():
                renewing.join()
            with log.ignoring("deleting the lock"):
                self._server.delete(self._name)


def server_at(url: str) -> Server:
    """The libraries are slow to load, so only one is."""
    if (place := location.parse(url)).scheme == "ssh":
        from abupdate.publish.sftp import Sftp

        return Sftp(place)
    if place.scheme == "s3":
        from abupdate.publish.s3 import S3

        return S3(place)
    return Rclone(place)


class RemoteFolder(Folder):
    is_remote = True

    def __init__(self, url: str) -> None:
        self._server = server_at(url)
        self.name = self._server.name
        self._files: dict[str, Stored] = {}
        self._indexes: dict[str, bytes] = {}

    @contextmanager
    def opened(self, *, write: bool) -> Iterator[None]:
        # Bundles are too large for a /tmp in memory.
        with tempfile.TemporaryDirectory(prefix="abupdate-", dir="/var/tmp") as work, closing(self._server):
            self._work, self.path = Path(work), Path(work, "folder")
            self.path.mkdir()
            self._lease = Lease(self._server, self._work)
            with self._lease.held() if write else nullcontext():
                self._files, self._indexes = self._read_folder()
                for name, data in self._indexes.items():
                    (self.path / name).write_bytes(data)
                yield

    def _read_folder(self) -> tuple[dict[str, Stored], dict[str, bytes]]:
        """All files, and the content of the indexes."""
        files, indexes = self._server.list(), {}
        for name in (name for name in files if name.endswith(channel.SUFFIX)):
            self._server.download(name, self._work / "index")
            indexes[name] = (self._work / "index").read_bytes()
        return files, indexes

    def names(self) -> list[str]:
        return sorted(self._files)

    def fetch(self, name: str) -> bool:
        if name in self._files and not (self.path / name).exists():
            progress.say(f"Fetching {name}")
            self._server.download(name, self.path / name)
        return super().fetch(name)

    def holds(self, name: str, size: int) -> bool:
        """By its size, to spare the download."""
        if (self.path / name).exists():
            return super().fetch(name)
        return name in self._files and self._files[name].size == size

    def now(self) -> float:
        return time.time() + self._lease.clock_offset

    def get(self, name: str) -> bytes | None:
        if name in self._files:
            self._server.download(name, self.path / name)
        return super().get(name)

    def put(self, name: str, data: bytes) -> None:
        super().put(name, data)
        self._server.replace(self.path / name, name, caching="no-store")

    def _check_undisturbed(self) -> None:
        """A tool that knows no lock may have been at work, or this job may have been stopped for long."""
        if self._read_folder()[1] != self._indexes or not self._lease.is_valid:
            raise Error(
                f"someone else may have changed {self.name} meanwhile, so this job has stopped",
                hint="Run the command again.",
                code=Code.BUSY,
            )

    def finish(self, added: Sequence[str], index: str | None) -> None:
        for name in added:
            progress.say(f"Uploading {name}")
            self._server.upload(self.path / name, name, caching=_FOR_EVER)
        if index:
            self._check_undisturbed()
            self._server.replace(self.path / index, index, caching=_BRIEFLY)
            self._indexes[index] = (self.path / index).read_bytes()
            if self._read_folder()[1].get(index) != self._indexes[index]:
                raise Error(
                    f"cannot tell whether the change is published: {self.name} gives back another {index}",
                    hint="Look with 'abupdate publish --list', and run the command again if it is not there.",
                    code=Code.BUSY,
                )

    def delete(self, names: Sequence[str]) -> None:
        if names:
            self._check_undisturbed()
        for name in names:
            self._server.delete(name)


def folder_at(place: Path | str) -> Folder:
    return RemoteFolder(str(place)) if location.is_remote(str(place)) else Folder(Path(place))
