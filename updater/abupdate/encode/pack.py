"""Making a bundle from a tree."""

import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import zstandard

from abupdate import durable, parsing, progress
from abupdate.errors import Code, Error
from abupdate.release import full, live, manifest, record
from abupdate.release.envelope import Envelope
from abupdate.release.full import INDEX_RECORD, stored_chunks
from abupdate.release.header import MAX_SECTION, Header, Piece
from abupdate.release.manifest import Manifest
from abupdate.release.version import check_name
from abupdate.signing import keys
from abupdate.tree import scan
from abupdate.tree.listing import Chunk, Entry, digest

# 2% larger than zstd's level 19, in 40% of its time.
_SEARCH = {"strategy": zstandard.STRATEGY_BTOPT, "search_log": 3, "min_match": 3, "target_length": 32}
_RECIPE = "-".join(map(str, (*_SEARCH.values(), zstandard.__version__)))
# Larger blocks compress better; with smaller ones a device fetches less that it already has.
MEAN_BLOCK = 256 * 1024
LARGEST_BLOCK = 1024**2
_SHORT_MANIFEST = 1000  # lines

Block = list[tuple[Entry, Chunk]]


def describe(tree: Path, *, version: str, compatible: str) -> Manifest:
    check_name("version", version)
    check_name("compatible name", compatible)
    declared = live.parse(parsing.lines(scan.read_inside(tree, live.FILE) or b"", f"/{live.FILE}"))
    live.check(declared, entries := scan.scan(tree))
    contents = scan.packages(tree), entries, scan.subvolumes(tree)
    return Manifest(version, compatible, *contents, development=record.is_development(tree), live=declared)


def _blocks(entries: Sequence[Entry]) -> Iterator[Block]:
    """Content decides where a block ends, so a change to one file leaves the other blocks as they were."""
    block: Block = []
    total = 0
    for entry, (sha256, offset, size) in stored_chunks(entries):
        block.append((entry, (sha256, offset, size)))
        total += size
        if int.from_bytes(sha256[:4]) % MEAN_BLOCK < size or total >= LARGEST_BLOCK:
            yield block
            block, total = [], 0
    if block:
        yield block


def _read(tree: Path, entry: Entry, chunk: Chunk) -> bytes:
    sha256, offset, size = chunk
    path = os.path.join(bytes(tree), entry.path)
    with open(path, "rb") as file:
        data = os.pread(file.fileno(), size, offset)
    if digest(data) != sha256:
        raise scan.changed(path)
    return data


def _compress(data: bytes) -> bytes:
    options = zstandard.ZstdCompressionParameters.from_level(17, source_size=len(data), **_SEARCH)
    return zstandard.ZstdCompressor(compression_params=options).compress(data)


def _encode(tree: Path, block: Block, cache: Path | None) -> bytes:
    # Named by the hashes of its chunks, so that the tree is not read for a block that is cached.
    name = digest(b"".join(chunk[0] for _, chunk in block)).hex()
    path = cache and cache / f"{name}-{_RECIPE}"
    if path and path.exists():
        stored = path.read_bytes()
        if digest(stored[32:]) == stored[:32]:
            path.touch()  # marks it as still in use
            return stored[32:]
    result = _compress(b"".join(_read(tree, *part) for part in block))
    if path:
        path.write_bytes(digest(result) + result)
    return result


def sections(
    stored_manifest: bytes, index: bytes, body: int, start: int = 0
) -> tuple[Piece, Piece, int, int]:
    """The fields of a header that say where these lie."""
    if max(len(stored_manifest), len(index)) > MAX_SECTION:
        raise Error("the tree's manifest is too large for a bundle", code=Code.BAD_RELEASE)
    first = Piece(start, len(stored_manifest), digest(stored_manifest))
    second = Piece(start + first.size, len(index), digest(index))
    return first, second, second.offset + second.size, second.offset + second.size + body


def _store_manifest(lines: list[bytes]) -> tuple[bytes, bytes]:
    """After the table of its parts, which a short one does without."""
    if len(lines) < _SHORT_MANIFEST:
        return b"", _compress(b"".join(lines))
    parts = [(digest(part)[:8], _compress(part)) for part in (lines[0], *full.parts_of(lines[1:]))]
    table = (full.PART_RECORD.pack(len(stored), digest(stored), name) for name, stored in parts)
    return b"".join(table), b"".join(stored for _, stored in parts)


def envelope_of(header: Header, signers: Sequence[keys.Signer]) -> bytes:
    return Envelope(header.encode(), keys.sign(header.encode(), signers)).encode()


def write_bundle(
    tree: Path,
    release: Manifest,
    path: Path,
    signers: Sequence[keys.Signer],
    *,
    cache: Path | None = None,
    imaged: bool = False,
) -> str:
    """Returns the release's ID. `cache` is a folder in which compressed blocks are kept."""
    lines = list(release.lines())
    text = b"".join(lines)
    table, stored_manifest = _store_manifest(lines)
    if len(text) > manifest.MAX_SIZE or max(map(len, lines)) > manifest.MAX_LINE:
        raise Error("the tree's manifest is too large for a release", code=Code.BAD_RELEASE)

    blocks = list(_blocks(release.entries))
    sizes = [sum(chunk[2] for _, chunk in block) for block in blocks]
    index = bytearray()
    with durable.replacing(path) as file, tempfile.TemporaryFile(dir=path.parent) as body:
        pool = ThreadPoolExecutor(len(os.sched_getaffinity(0)))
        try:
            with progress.step("Compressing", sum(sizes)) as advance:
                encoded = pool.map(lambda block: _encode(tree, block, cache), blocks)
                for block, size, stored in zip(blocks, sizes, encoded, strict=True):
                    index += INDEX_RECORD.pack(len(stored), len(block), digest(stored))
                    body.write(stored)
                    advance(size)
        finally:
            pool.shutdown(cancel_futures=True)
        header = Header(
            release.version,
            release.compatible,
            digest(text).hex(),
            [full.CODEC],
            *sections(stored_manifest, index, body.tell(), len(table)),
            parts=Piece(0, len(table), digest(table)) if table else None,
            imaged=imaged,
        )
        file.write(envelope_of(header, signers) + table + stored_manifest + index)
        body.seek(0)
        shutil.copyfileobj(body, file)
    return header.id
