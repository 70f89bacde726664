"""`abupdate run`: making a release by running a command in a copy of the running one.

The copy is an overlay whose changes lie on the data partition. So nothing is staged, and no
fallback is given up, until the command has succeeded.
"""

import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from abupdate import log
from abupdate.boot.deployment import Deployment
from abupdate.device.install import plan as planning
from abupdate.device.install import staging
from abupdate.device.record.device import Device
from abupdate.errors import Code, Error
from abupdate.process import BASE_ENVIRONMENT, run
from abupdate.release.manifest import Manifest
from abupdate.tree import listing, scan
from abupdate.tree.chunk_index import ChunkIndex
from abupdate.tree.writer import set_attributes

_SANDBOX = Path(__file__).with_name("sandbox.sh")


@dataclass
class _Changed:
    """The copy, once the command has ended."""

    manifest: Manifest
    chunk_index: ChunkIndex

    @cached_property
    def id(self) -> str:
        return listing.digest(b"".join(self.manifest.lines())).hex()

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
            file.writelines(self.manifest.lines())


def stage_result(device: Device, command: Sequence[str], stdout: int | None) -> Deployment | None:
    old = device.manifest(device.running)
    with _copy(device, old.entries[0]) as scratch:
        _execute(scratch, command, stdout)
        tree = scratch / "tree"
        entries = scan.scan(tree, base=device.tree(device.running), known=old.entries)
        if entries == old.entries:
            return None
        new = Manifest(
            old.version, old.compatible, scan.packages(tree), entries, scan.subvolumes(tree), local=True
        )
        changed = _Changed(new, ChunkIndex())
        changed.chunk_index.add(tree, entries)
        plan = planning.make(device, changed, planning.base_of(device))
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
