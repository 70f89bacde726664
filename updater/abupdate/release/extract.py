"""Writing a bundle's tree into a new folder."""

import fcntl
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from abupdate.errors import Code, Error, Outage
from abupdate.progress import format_size
from abupdate.release import opening
from abupdate.release.bundle import Bundle
from abupdate.release.reader import Base
from abupdate.tree import filling, listing, scan
from abupdate.tree.chunk_index import ChunkIndex
from abupdate.tree.writer import set_attributes, write_tree

_SPOOL = "downloads"


def _discard(folder: Path) -> None:
    # Without root, a read-only folder cannot be emptied.
    for parent, children, _ in os.walk(folder):
        for child in children:
            if not os.path.islink(path := os.path.join(parent, child)):
                os.chmod(path, 0o700)
    if folder.exists():
        shutil.rmtree(folder)


@contextmanager
def _workshop(target: Path) -> Iterator[Path]:
    """A private folder, so that nobody can swap a part of the tree for a symlink.

    It has a fixed name, and outlives an outage or a signal with its downloads, for the next run.
    """
    work = target.with_name(f".abupdate-{listing.digest(os.fsencode(target.name)).hex()[:16]}")
    work.mkdir(0o700, exist_ok=True)
    fd = os.open(work, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        if (status := os.fstat(fd)).st_uid != os.geteuid() or status.st_mode & 0o077:
            raise Error(f"{work} is in the way", hint="Remove it.", code=Code.ALREADY_EXISTS)
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Error(
                f"another abupdate is writing {target}", hint="Wait for it to finish.", code=Code.BUSY
            ) from None
        resumable = False
        try:
            yield work
        except BaseException as error:
            resumable = isinstance(error, Outage) or not isinstance(error, Exception)
            raise
        finally:
            _discard(work / "tree" if resumable and (work / _SPOOL).exists() else work)
    finally:
        os.close(fd)


def _as_base(tree: Path, entries: Sequence[listing.Entry], manifest: Path) -> Base:
    with manifest.open("wb") as file:
        file.write(b"\n")  # only the listing is known
        file.writelines(map(listing.encode, entries))
    return Base(str(tree), tree, entries, manifest)


def extract(bundle: Bundle, target: Path, *, base: Path | None = None) -> None:
    """`target` appears only when it is whole. What `base` holds is not read from the bundle."""
    if os.path.lexists(target):
        raise Error(f"{target} exists already", hint="Name a new folder.", code=Code.ALREADY_EXISTS)
    if not target.parent.is_dir():
        raise Error(f"the folder {target.parent} does not exist", hint="Make it first.", code=Code.NOT_FOUND)
    if base and target.resolve().is_relative_to(base.resolve()):
        raise Error(
            f"{target} lies inside the base", hint="Name a folder outside it.", code=Code.INVALID_ARGUMENT
        )
    entries = scan.scan(base) if base else []
    with _workshop(target) as work:
        old = _as_base(base, entries, work / "base") if base else None
        root = opening.or_full(bundle, lambda bundle: _write(bundle, old, work))
        # Moving a folder needs write permission on it.
        (work / "tree").chmod(0o700)
        (work / "tree").rename(target)
        set_attributes(os.path.join(bytes(target), listing.ROOT), root)


def _write(bundle: Bundle, base: Base | None, work: Path) -> listing.Entry:
    _discard(work / "tree")
    bundle.spool_in(work / _SPOOL)
    reader, chunk_index = opening.reader_of(bundle, base), ChunkIndex()
    entries = reader.manifest.entries
    if base:
        chunk_index.add(base.tree, base.entries)
    pieces = bundle.unspooled(reader.pieces(filling.lacking([], entries, chunk_index)))
    # A lower bound, since holes, clones and compression may save the rest.
    if (needed := sum(piece.size for piece in pieces)) > (free := shutil.disk_usage(work).free):
        raise Error(
            f"too little space in {work.parent}: {format_size(needed)} needed, {format_size(free)} free",
            hint="Free some, or extract elsewhere.",
            code=Code.NO_SPACE,
        )
    if bundle.source.remote:
        bundle.fetch(pieces)
    (work / "tree").mkdir()
    with reader.decoding_ahead():
        write_tree(work / "tree", entries, old=[], chunk_index=chunk_index, fetch=reader.chunk)
    return entries[0]
