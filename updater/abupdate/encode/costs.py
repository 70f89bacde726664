"""The files that make a delta large, and what their maker can do about them."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from abupdate.encode import unpacking
from abupdate.errors import printable
from abupdate.progress import format_size
from abupdate.tree import listing
from abupdate.tree.listing import Entry

_SHOWN, _NOTABLE = 5, 10_000
# xz, zstd, bzip2, LZ4, 7-Zip, SquashFS and Debian's packages.
_COMPRESSED = (
    b"\xfd7zXZ",
    b"\x28\xb5\x2f\xfd",
    b"BZh",
    b"\x04\x22\x4d\x18",
    b"7z\xbc\xaf",
    b"hsqs",
    b"!<arch>\ndeb",
)
_UNPACKED = "ship it unpacked, since bundles and the card compress it anyway"


class Cost(NamedTuple):
    path: str
    size: int  # its estimated share of the delta
    hint: str


def table(costs: list[Cost]) -> list[str]:
    rows = [
        f"{format_size(size):>10}  {printable(path)}" + (f": {hint}" if hint else "")
        for path, size, hint in costs
    ]
    return ["These files cost most:", *rows] if rows else []


def _hint(start: bytes, *, is_patched: bool, is_unpacked: bool, codec: int) -> str:
    if not is_patched:
        return "the old release has nothing like it; a file that keeps its path is patched"
    if start.startswith(_COMPRESSED):
        return f"it is compressed; {_UNPACKED}"
    if unpacking.is_archive(start) and not is_unpacked:
        cause = "the old release's updater cannot unpack it" if codec == 1 else "it cannot be made again"
        return f"it is an archive, and {cause}; {_UNPACKED}"
    if start.startswith(b"\x7fELF"):
        return "it is a program; strip it, and keep its compiler and its flags the same"
    return ""


def highest(
    shares: Counter[int],
    entries: Sequence[Entry],
    start_of: Callable[[Entry], bytes],
    *,
    patched: Collection[int],
    unpacked: Collection[int],
    codec: int,
) -> list[Cost]:
    """Files go by their numbers in the listing."""
    return [
        Cost(
            listing.shown(entries[file].path),
            size,
            _hint(
                start_of(entries[file]), is_patched=file in patched, is_unpacked=file in unpacked, codec=codec
            ),
        )
        for file, size in shares.most_common(_SHOWN)
        if size >= _NOTABLE
    ]
