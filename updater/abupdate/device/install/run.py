"""`abupdate run`: making a release by running a command in a copy of the running one.

The copy is an overlay whose changes lie on the data partition. So nothing is staged, and no
fallback is given up, until the command has succeeded.
"""

import hashlib
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import islice, starmap
from operator import eq
from pathlib import Path

from abupdate import log
from abupdate.boot.deployment import Deployment
from abupdate.device.install import plan as planning
from abupdate.device.install import staging
from abupdate.device.record.device import Device
from abupdate.errors import Code, Error
from abupdate.process import BASE_ENVIRONMENT, run
from abupdate.release.manifest import Manifest
from abupdate.release.reader import Base
from abupdate.tree import listing, parts, revision, scan
from abupdate.tree.chunk_index import ChunkIndex
from abupdate.tree.entries import Entries
from abupdate.tree.writer import set_attributes

_SANDBOX = Path(__file__).with_name("sandbox.sh")


@dataclass
class _Changed:
    """The copy, once the command has ended."""

    manifest: Manifest
    chunk_index: ChunkIndex
    listed: Path  # the manifest without its head

    def _text(self) -> Iterator[bytes]:
        yield next(self.manifest.lines())
        yield from _blocks(self.listed)

    @cached_property
    def id(self) -> str:
        return hashlib.file_digest(parts.reader_of(self._text()), "sha256").hexdigest()

    def chunk(self, sha256: bytes) -> bytes:
        if (data := self.chunk_index.chunk(sha256)) is None:
            raise Error(
                "the running release is damaged",
                hint="Apply a signed release first.",
                code=Code.DAMAGED_RELEASE,
            )
        return data

    def save_manifest(self, path: Path) -> None:
        with path.open("wb") as file:
            file.writelines(self._text())


def _blocks(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        yield from iter(partial(file.read, listing.CHUNK_SIZE), b"")


def _list(scratch: Path, base: Base) -> Entries:
    """Writes the copy's listing. What is untouched keeps its lines, which are not even decoded."""
    assert isinstance(base.entries, Entries)
    overlay, passed = scan.Overlay(base.tree, scratch / "upper", base.entries), 0
    with base.open_listing() as old, (scratch / "listing").open("wb") as new:
        for found in scan.scan_overlay(scratch / "tree", overlay):
            if isinstance(found, range):
                new.writelines(islice(old, found.start - passed, found.stop - passed))
                passed = found.stop
            else:
                new.write(listing.encode(found))
    revision.validate(base.entries, entries := Entries.of_text(_blocks(scratch / "listing"), base.entries))
    return entries


def stage_result(device: Device, command: Sequence[str], stdout: int | None) -> Deployment | None:
    base, old = planning.running_release(device), device.running
    with _copy(device, base.entries[0]) as scratch:
        _execute(scratch, command, stdout)
        tree, entries = scratch / "tree", _list(scratch, base)
        if len(entries) == len(base.entries) and all(starmap(eq, revision.beside(base.entries, entries))):
            return None
        new = Manifest(
            old.version, old.compatible, scan.packages(tree), entries, scan.subvolumes(tree), local=True
        )
        changed = _Changed(new, ChunkIndex(), scratch / "listing")
        changed.chunk_index.add(tree, entries)
        plan = planning.make(device, changed, base)
        staging.make_room(device, plan)
        return staging.stage(device, changed, plan)


@contextmanager
def _copy(device: Device, top: listing.Entry) -> Iterator[Path]:
    """Gives a folder in which `tree` is the copy, and `upper` holds its changes."""
    with device.data.scratch() as scratch:
        base = device.tree(device.running)
        for name in ("upper", "work", "tree"):
            (scratch / name).mkdir()
        # The top of an overlay has the attributes of its upper folder.
        set_attributes(bytes(scratch / "upper"), top)
        options = f"lowerdir={base},upperdir={scratch}/upper,workdir={scratch}/work"
        options += ",redirect_dir=on,metacopy=off,index=off,xino=off"
        run("mount", "--no-mtab", "-t", "overlay", "-o", options, "copy", scratch / "tree")
        try:
            yield scratch
        finally:
            run("umount", "--no-mtab", scratch / "tree")


def _execute(scratch: Path, command: Sequence[str], stdout: int | None) -> None:
    # With its own process IDs, nothing that the command starts can outlive it.
    sandbox = ["setpriv", "--pdeathsig", "KILL", "unshare", "--mount", "--pid", "--fork", "--kill-child"]
    log.program(command)
    code = subprocess.run(
        [*sandbox, "sh", _SANDBOX, scratch, *command],
        stdout=stdout,
        env={**BASE_ENVIRONMENT, "HOME": "/root"},
        umask=0o022,
    ).returncode
    if code:
        raise Error(
            f"{command[0]} failed with exit status {code}",
            hint="Nothing was staged.",
            code=Code.PROGRAM_FAILED,
        )
