"""A bundle's stored bytes. Each piece is checked against a signed hash before anyone sees it."""

import os
from collections.abc import Collection, Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from abupdate import log, progress
from abupdate.errors import Error, explain
from abupdate.net.settings import HttpSettings
from abupdate.release import envelope, header
from abupdate.release.header import Piece
from abupdate.release.source import Source, open_source
from abupdate.tree.listing import digest

# Bytes that are fetched and dropped to save a request, whose TLS handshake and round trips cost too.
_BRIDGE = 32 * 1024


class Bundle:
    def __init__(self, source: Source, trusted: Collection[bytes] | None, link: HttpSettings) -> None:
        self.source, self.trusted, self.link = source, trusted, link
        front = envelope.read(source, trusted)
        self.signers = list(front.signatures)
        self.header = header.decode(front.header)
        self._start = len(front.encode())
        self.size = self._start + self.header.size
        if source.size not in (None, self.size):
            raise envelope.damaged(source, f"it has {source.size} bytes, and should have {self.size}")
        self._spool: Path | None = None
        self._adding, self._process = False, os.getpid()
        # Why the spool takes no more. Each further piece is then fetched when it is needed.
        self.overflow: Error | None = None
        self._taken = self._start

    def spool_in(self, folder: Path, *, add: bool = True) -> None:
        """Names the folder that keeps verified downloads, for this run and the next."""
        self._spool, self._adding = folder, add and self.source.remote

    def _spooled(self, piece: Piece) -> bytes | None:
        path = self._spool and self._spool / piece.sha256.hex()
        with log.ignoring("reading an earlier download"):
            if path and path.exists() and digest(data := path.read_bytes()) == piece.sha256:
                return data
        return None

    def _keep(self, piece: Piece, data: bytes) -> None:
        if self._spool and self._adding and not self.overflow:
            try:
                # No fsync: a file is hashed again before it is used.
                self._spool.mkdir(parents=True, exist_ok=True)
                (self._spool / piece.sha256.hex()).write_bytes(data)
            except OSError as error:
                self.overflow = explain(error)

    def read(self, piece: Piece, until: int = 0) -> bytes:
        if (data := self._spooled(piece)) is not None:
            return data
        if self.source.remote and os.getpid() != self._process:
            raise OSError("a forked process must not use its parent's connection")
        offset = self._start + piece.offset
        data = self.source.read(offset, piece.size, until=self._start + until)
        self._taken += len(data)
        if len(data) < piece.size:
            raise envelope.damaged(self.source, "it is cut short")
        if digest(data) != piece.sha256:
            raise envelope.damaged(self.source, f"the bytes at offset {offset} do not match their hash")
        self._keep(piece, data)
        return data

    def read_all(self, pieces: list[Piece]) -> Iterator[bytes]:
        """They are in order, and neighbours share a request."""
        return (self.read(piece, _end(run)) for run in self._runs(pieces) for piece in run)

    def unspooled(self, pieces: Iterable[Piece]) -> list[Piece]:
        return sorted(piece for piece in set(pieces) if self._spooled(piece) is None)

    def _runs(self, pieces: list[Piece]) -> Iterator[list[Piece]]:
        """The pieces, which are in order, as they share requests."""
        run: list[Piece] = []
        for piece in pieces:
            if run and piece.offset - _end(run) > _BRIDGE * self.source.remote:
                yield run
                run = []
            run.append(piece)
        if run:
            yield run

    def cost(self, pieces: list[Piece]) -> int:
        """The bytes that the source has sent, and will send for these pieces."""
        if pieces and not self.source.seeks:
            return self._start + _end(pieces)
        return self._taken + sum(_end(run) - run[0].offset for run in self._runs(pieces))

    def check_quota(self, pieces: list[Piece]) -> None:
        """Raises if the download limit would stop these pieces, so that none is fetched in vain."""
        if self.source.remote:
            self.link.check_quota(self.cost(pieces) - self._taken)

    def fetch(self, pieces: list[Piece]) -> None:
        """Verifies the pieces, which are in order, and spools a server's."""
        label = "Downloading" if self.source.remote else "Verifying"
        self.check_quota(pieces)
        done, total = 0, sum(piece.size for piece in pieces)
        with progress.step(label, total) as advance:
            for run in self._runs(pieces):
                for piece in run:
                    if self.overflow:
                        return
                    self.read(piece, _end(run))
                    advance(piece.size)
                    done += piece.size
                    if self.link.watcher:
                        self.link.watcher(done, total)


def _end(pieces: list[Piece]) -> int:
    return pieces[-1].offset + pieces[-1].size


@contextmanager
def open_bundle(
    location: str | Source,
    trusted: Collection[bytes] | None,
    link: HttpSettings | None = None,
    *,
    size: int = 0,
) -> Iterator[Bundle]:
    """With `trusted` None, nothing vouches for the bundle: that is for a workstation's own files only.

    A small bundle whose `size` is known takes one request.
    """
    link = link or HttpSettings()
    with closing(open_source(location, link) if isinstance(location, str) else location) as source:
        if 0 < size <= _BRIDGE:
            source.read(0, size)
        yield Bundle(source, trusted, link)
