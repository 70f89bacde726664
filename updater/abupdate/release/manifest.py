"""The manifest: what a release is called, and its listing."""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, cmp_to_key
from pathlib import Path
from typing import BinaryIO

from abupdate.errors import Code, Error
from abupdate.release.version import check_name, compare
from abupdate.tree import listing, revision
from abupdate.tree.entries import Entries
from abupdate.tree.listing import Entry

FORMAT = 1
MAX_SIZE = 256 * 1024**2
MAX_LINE = 8 * 1024**2
MAX_SUBVOLUMES = 64


@dataclass(frozen=True)
class Manifest:
    version: str
    compatible: str
    packages: dict[str, str]
    entries: Sequence[Entry]
    subvolumes: tuple[bytes, ...] = ()  # folders that are to be subvolumes of their own
    local: bool = False  # made on a device, and not signed
    development: bool = False  # as its record says
    live: Mapping[str, Sequence[str]] = field(default_factory=dict)  # paths, each with the units that use it

    def __post_init__(self) -> None:
        _check_subvolumes(self.subvolumes, self.entries)

    def lines(self) -> Iterator[bytes]:
        head = {
            "format": FORMAT,
            "version": self.version,
            "compatible": self.compatible,
            "packages": dict(sorted(self.packages.items())),
            "subvolumes": [listing.text(path) for path in self.subvolumes],
            "local": self.local,
            **({"development": True} if self.development else {}),
            **({"live": self.live} if self.live else {}),
        }
        yield json.dumps(head, separators=(",", ":")).encode() + b"\n"
        yield from map(listing.encode, self.entries)

    def file(self, path: bytes) -> Entry | None:
        """The regular file at `path`, under whichever of its names it is listed."""
        entry = listing.at(self.entries, path)
        if entry and entry.type == "hardlink":
            return self.file(entry.target)
        return entry if entry and entry.type == "file" else None

    @cached_property
    def _newest_kernel(self) -> str:
        versions, after = [], _MODULES + b"/"
        # From one folder straight to the next, since each has thousands of modules.
        while (number := listing.find(self.entries, after)) < len(self.entries):
            if not (folder := self.entries[number].path).startswith(_MODULES + b"/"):
                break
            if listing.at(self.entries, folder + b"/vmlinuz"):
                versions.append(listing.text(folder.rpartition(b"/")[2]))
            after = folder + b"\0"
        return max(versions, key=cmp_to_key(compare), default="VERSION")

    @property
    def has_kernel(self) -> bool:
        return bool(self.file(self._beside_the_kernel("vmlinuz")))

    def _beside_the_kernel(self, name: str) -> bytes:
        return _MODULES + f"/{self._newest_kernel}/{name}".encode(errors="surrogateescape")

    def boot_files(self) -> tuple[Entry, Entry]:
        """The newest kernel and its initrd."""
        found = []
        for what, name in (("kernel", "vmlinuz"), ("initrd", "initrd")):
            entry = self.file(path := self._beside_the_kernel(name))
            if not entry or not entry.size:
                raise Error(
                    f"release {self.version} has no {what} at /{listing.text(path)}, so it cannot boot",
                    hint="Use a bundle that 'abupdate build' made.",
                    code=Code.BAD_RELEASE,
                )
            found.append(entry)
        return found[0], found[1]

    def devicetree(self) -> Entry | None:
        return self.file(self._beside_the_kernel("devicetree"))


_MODULES = b"usr/lib/modules"
_BLOCK = 256 * 1024


def _check_subvolumes(subvolumes: tuple[bytes, ...], entries: Sequence[Entry]) -> None:
    if not subvolumes:
        return
    hint = f"Correct /{listing.SUBVOLUMES_FILE}, or the tree."
    if len(subvolumes) > MAX_SUBVOLUMES:
        raise Error(
            f"a release may declare at most {MAX_SUBVOLUMES} subvolumes", hint=hint, code=Code.BAD_RELEASE
        )
    folders = (entry.path for entry in entries if entry.type == "dir" and entry.path != listing.ROOT)
    if others := set(subvolumes).difference(folders):
        raise Error(
            f"the subvolume /{listing.text(min(others))} is not a folder of the release",
            hint=hint,
            code=Code.BAD_RELEASE,
        )
    for link in (entry for entry in entries if entry.type == "hardlink"):
        for path in subvolumes:
            if link.path.startswith(path + b"/") != link.target.startswith(path + b"/"):
                where = f"/{listing.text(link.path)} crosses the edge of the subvolume /{listing.text(path)}"
                raise Error(f"the hard link {where}", hint=hint, code=Code.BAD_RELEASE)


def check_format(what: str, found: object, known: int) -> None:
    if found != known or type(found) is not int:
        raise Error(
            f"{what} has format {str(found)[:20]}, and this abupdate reads format {known}",
            hint="It needs a newer abupdate.",
            code=Code.UNSUPPORTED_FORMAT,
        )


@contextmanager
def decoding(what: str) -> Iterator[None]:
    """Turns every way in which JSON can have the wrong shape into one error."""
    try:
        yield
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        detail = f"{error} is missing" if isinstance(error, KeyError) else str(error)[:200]
        raise Error(f"{what} is malformed: {detail}", hint=listing.REMAKE, code=Code.BAD_BUNDLE) from None


def read(
    stream: BinaryIO, release_id: str, base: Sequence[Entry] = (), *, installed: bool = False
) -> Manifest:
    """Parses a manifest, whose hash must be `release_id`. What it shares with `base` is known to be valid."""
    hasher = hashlib.sha256()

    def blocks() -> Iterator[bytes]:
        """The head, and then whole lines."""
        size = 0
        while block := (some := stream.read(_BLOCK if size else 0)) + stream.readline(MAX_LINE + 1):
            size += len(block)
            if len(block) - some.rfind(b"\n") - 1 > MAX_LINE or size > MAX_SIZE:
                raise Error(
                    f"a manifest may hold at most {MAX_SIZE >> 20} MiB, {MAX_LINE >> 20} MiB a line",
                    code=Code.BAD_RELEASE,
                )
            hasher.update(block)
            yield block

    def entries() -> Entries:
        found = Entries.of_text(rest, base)
        if not installed:
            revision.validate(base, found)
        return found

    with decoding("the manifest"):
        rest = blocks()
        head = json.loads(next(rest, b""))
        check_format("the manifest", head["format"], FORMAT)
        manifest = Manifest(
            check_name("version", head["version"]),
            check_name("compatible name", head["compatible"]),
            {name: str(version) for name, version in head.get("packages", {}).items()},
            entries(),
            tuple(path.encode(errors="surrogateescape") for path in head.get("subvolumes", [])),
            head.get("local") is True,
            head.get("development") is True,
            {path: list(map(str, units)) for path, units in head.get("live", {}).items()},
        )
    if hasher.hexdigest() != release_id:
        raise Error("the manifest does not match its hash", hint=listing.REMAKE, code=Code.BAD_BUNDLE)
    return manifest


def load(path: Path, release_id: str) -> Manifest:
    """Of an installed release. Its listing was validated then, and its hash shows that it is the same."""
    with path.open("rb") as stream:
        return read(stream, release_id, installed=True)
