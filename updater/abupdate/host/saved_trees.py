"""Tool trees as archives, for a build without a network."""

import hashlib
import platform
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

import zstandard

from abupdate import progress
from abupdate.errors import Code, Error
from abupdate.host import cache
from abupdate.host.tools import SUITE, Tools
from abupdate.process import BASE_ENVIRONMENT, run

_SUFFIX = ".tar.zst"


def _kind(packages: Sequence[str]) -> str:
    return cache.key(*packages, SUITE, platform.machine())


def _name(path: Path, packages: Sequence[str]) -> str:
    with path.open("rb") as file:
        return f"{_kind(packages)}-{hashlib.file_digest(file, 'sha256').hexdigest()[:32]}{_SUFFIX}"


def save(folder: Path, packages: Sequence[str], tree: Tools, *, using: Tools) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    draft = folder.absolute() / ".draft"
    pack = ["tar", "--create", "--numeric-owner", "--sort=name", "--use-compress-program=zstd -T0 --long"]
    run(*using.command(*pack, "--exclude=./usr/share/doc", "--file", draft, "--directory", tree.tree, "."))
    kept = draft.rename(folder / _name(draft, packages))
    for older in set(folder.glob(f"{_kind(packages)}-*{_SUFFIX}")) - {kept}:
        older.unlink()


def restore(folder: Path, packages: Sequence[str]) -> Tools:
    again = "Fill the folder anew with 'abupdate vendor', or use the abupdate that filled it."
    if not (path := next(folder.glob(f"{_kind(packages)}-*{_SUFFIX}"), None)):
        raise Error(
            f"{folder} lacks the tools for this abupdate and machine", hint=again, code=Code.NOT_FOUND
        )
    tree = cache.folder("tools") / path.name.removesuffix(_SUFFIX)
    with cache.locked("tools"):
        if not tree.exists():
            if _name(path, packages) != path.name:
                raise Error(f"{path} is damaged", hint=again, code=Code.LOCK_MISMATCH)
            progress.say(f"Unpacking the tool tree in {tree}")
            shutil.rmtree(draft := tree.with_suffix(".part"), ignore_errors=True)
            draft.mkdir()
            _unpack(path, draft)
            draft.rename(tree)
    return Tools(tree)


def _unpack(path: Path, folder: Path) -> None:
    """The host may have no zstd."""
    command = ["tar", "--extract", "--numeric-owner", "--directory", str(folder)]
    with (
        subprocess.Popen(command, stdin=subprocess.PIPE, env=BASE_ENVIRONMENT) as tar,
        path.open("rb") as file,
    ):
        assert tar.stdin
        zstandard.ZstdDecompressor().copy_stream(file, tar.stdin)
    if tar.returncode:
        raise Error(
            f"tar cannot unpack {path}", hint="Check the cache's free space.", code=Code.PROGRAM_FAILED
        )
