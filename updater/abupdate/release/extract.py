"""Writing a bundle's tree into a new folder."""

import os
import shutil
import tempfile
from pathlib import Path

from abupdate.errors import Error
from abupdate.progress import amount
from abupdate.release import listing, scan
from abupdate.release.bundle import Bundle
from abupdate.release.stock import Stock
from abupdate.release.writer import set_attributes, write_tree


def check_space(folder: Path, needed: int, *, where: str, hint: str) -> None:
    if needed > (free := shutil.disk_usage(folder).free):
        raise Error(f"too little space {where}: {amount(needed)} needed, {amount(free)} free", hint=hint)


def _discard(folder: Path) -> None:
    # Without root, a read-only folder cannot be emptied.
    for parent, children, _ in os.walk(folder):
        for child in children:
            if not os.path.islink(path := os.path.join(parent, child)):
                os.chmod(path, 0o700)
    shutil.rmtree(folder)


def extract(bundle: Bundle, target: Path, *, base: Path | None = None) -> None:
    """`target` appears only when it is whole. What `base` holds is not read from the bundle."""
    if os.path.lexists(target):
        raise Error(f"{target} exists already", hint="Name a new folder.")
    if not target.parent.is_dir():
        raise Error(f"the folder {target.parent} does not exist", hint="Make it first.")
    entries = bundle.manifest.entries
    stock = Stock()
    if base:
        stock.add(base, scan.scan(base))
    lacking = set(stock.lacking(entries))
    blocks = bundle.lacking(lacking)
    # A lower bound, since holes, clones and compression may save the rest.
    stored = sum(block.size for block in blocks)
    check_space(target.parent, stored, where=f"in {target.parent}", hint="Free some, or extract elsewhere.")

    # Inside a private folder, so that nobody can swap a part of the tree for a symlink.
    work = Path(tempfile.mkdtemp(prefix=".abupdate-", dir=target.parent))
    try:
        if bundle.source.remote:
            bundle.spool = work / "spool"
            bundle.fetch(blocks)
        tree = work / "tree"
        tree.mkdir()
        write_tree(tree, entries, old=[], stock=stock, fetch=bundle.chunk)
        # Moving a folder needs write permission on it.
        tree.chmod(0o700)
        tree.rename(target)
        set_attributes(os.path.join(bytes(target), listing.ROOT), entries[0])
    finally:
        _discard(work)
