"""The release in a bundle, whether that holds it whole or as a delta."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import BinaryIO

from abupdate.errors import Code, Error
from abupdate.release import manifest
from abupdate.release.bundle import Bundle
from abupdate.release.header import Piece
from abupdate.release.manifest import Manifest
from abupdate.tree import listing, parts
from abupdate.tree.listing import Entry, digest


class Unfit(Error):
    """This machine cannot use the bundle, though the release's full bundle might serve."""

    code = Code.NEEDS_FULL_BUNDLE


@dataclass(frozen=True)
class Base:
    """A release that is on this machine."""

    name: str  # for messages
    tree: Path
    entries: Sequence[Entry]
    manifest: Path
    subvolumes: tuple[bytes, ...] = ()

    def open_listing(self) -> BinaryIO:
        file = self.manifest.open("rb")
        file.readline()
        return file


class BundleReader(ABC):
    def __init__(self, bundle: Bundle, base: Base | None) -> None:
        self.bundle, self.id, self._base = bundle, bundle.header.id, base

    @abstractmethod
    def _text(self) -> Generator[bytes, None, None]:
        """The manifest, in parts. Until it is closed, it may keep a file of the base open."""

    @abstractmethod
    def _decode(self, sha256: bytes) -> bytes: ...

    @abstractmethod
    def pieces(self, chunks: Iterable[bytes]) -> Iterable[Piece]:
        """What has to be fetched for these chunks."""

    @abstractmethod
    def all_pieces(self) -> list[Piece]: ...

    def decoding_ahead(self) -> AbstractContextManager[None]:
        """Within the block, further cores may decode the chunks whose `pieces` were last asked for."""
        return nullcontext()

    @cached_property
    def _stored_manifest(self) -> bytes:
        return self.bundle.read(self.bundle.header.manifest)

    @cached_property
    def manifest(self) -> Manifest:
        with closing(self._text()) as text:
            result = manifest.read(parts.reader_of(text), self.id, self._base.entries if self._base else ())
        if (result.version, result.compatible) != (self.bundle.header.version, self.bundle.header.compatible):
            raise Error(
                "the bundle's header and manifest name different releases",
                hint=listing.REMAKE,
                code=Code.BAD_BUNDLE,
            )
        return result

    def text(self) -> bytes:
        """The manifest as it was signed."""
        _ = self.manifest  # checks its size and its hash
        return b"".join(self._text())

    def save_manifest(self, path: Path) -> None:
        """Writes the very bytes that were signed, with any fields that this updater does not know."""
        with path.open("wb") as file, closing(self._text()) as text:
            file.writelines(text)

    def chunk(self, sha256: bytes) -> bytes:
        if digest(data := self._decode(sha256)) != sha256:
            raise Error(
                "the bundle's contents do not match its manifest", hint=listing.REMAKE, code=Code.BAD_BUNDLE
            )
        return data

    def _malformed(self, cause: object) -> Error:
        return Error(
            f"{self.bundle.source.name} is malformed: {cause}", hint=listing.REMAKE, code=Code.BAD_BUNDLE
        )
