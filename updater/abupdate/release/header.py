"""A bundle's header: the one part that is signed, and that vouches for all the others."""

import json
from dataclasses import dataclass
from typing import NamedTuple

from abupdate.release import manifest
from abupdate.release.version import check_name
from abupdate.tree import listing

MAX_SECTION = 64 * 1024**2


class Piece(NamedTuple):
    """Stored bytes, with their offset from the end of the envelope."""

    offset: int
    size: int
    sha256: bytes


class Origin(NamedTuple):
    """What a delta starts from."""

    version: str
    listing: str  # the hash of that release's listing
    full: str  # the file name of the full bundle that the delta stands for


@dataclass(frozen=True)
class Header:
    version: str
    compatible: str
    id: str  # the manifest's hash
    needs: list[str]
    manifest: Piece
    index: Piece
    blocks: int  # where they start
    size: int  # of all that follows the envelope
    base: Origin | None = None
    parts: Piece | None = None  # a table, by which a device fetches only those of the manifest that it lacks
    imaged: bool = False  # its build made an image too, so cards may have been flashed with it

    def encode(self) -> bytes:
        fields = dict(vars(self))
        for optional in ("parts", "imaged"):
            if not fields[optional]:
                del fields[optional]
        for name in fields.keys() & {"manifest", "index", "parts"}:
            fields[name] = {**fields[name]._asdict(), "sha256": fields[name].sha256.hex()}
        if base := fields.pop("base"):
            fields["base"] = base._asdict()
        return json.dumps(fields, separators=(",", ":")).encode()


def file_name(name: str) -> str:
    if name in ("", ".", "..") or {"/", "\0"} & set(name.encode(errors="surrogateescape").decode("latin-1")):
        raise ValueError("a bundle's name is no file name")
    return name


def decode(data: bytes) -> Header:
    def piece(name: str) -> Piece:
        part = fields[name]
        offset, size = listing.number(part["offset"], 2**48), listing.number(part["size"], MAX_SECTION)
        return Piece(offset, size, listing.hashes(part["sha256"]))

    def origin(base: dict[str, str]) -> Origin:
        full = file_name(base["full"])
        return Origin(check_name("version", base["version"]), listing.hashes(base["listing"]).hex(), full)

    with manifest.decoding("the bundle's header"):
        fields = json.loads(data)
        return Header(
            check_name("version", fields["version"]),
            check_name("compatible name", fields["compatible"]),
            listing.hashes(fields["id"]).hex(),
            [str(codec) for codec in fields["needs"]],
            piece("manifest"),
            piece("index"),
            listing.number(fields["blocks"], 2**48),
            listing.number(fields["size"], 2**48),
            origin(fields["base"]) if "base" in fields else None,
            piece("parts") if "parts" in fields else None,
            fields.get("imaged") is True,
        )
