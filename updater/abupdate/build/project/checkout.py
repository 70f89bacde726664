"""Copies of a project's files, without what the umask of its checkout did to their modes."""

import shutil
import stat
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from abupdate import progress
from abupdate.errors import printable
from abupdate.process import run

_DECLARE = "To keep a file from other users, give it a 'z' line in tmpfiles.d"


def umask_of(modes: Iterable[int]) -> int:
    """Where nothing at all can be read by the group, or by others, the umask is the cause."""
    readers = 0
    for mode in modes:
        readers |= mode
    return (0 if readers & stat.S_IRGRP else 0o070) | (0 if readers & stat.S_IROTH else 0o007)


def _modes(top: Path) -> Iterator[tuple[Path, int]]:
    for path in (top, *sorted(top.rglob("*"))):
        if not stat.S_ISLNK(mode := path.lstat().st_mode):
            yield path, mode


def plain_mode(mode: int, umask: int) -> int:
    """git knows only whether a file is executable."""
    usual = 0o755 if stat.S_ISDIR(mode) or mode & stat.S_IXUSR else 0o644
    if stat.S_ISDIR(mode):
        mode &= ~stat.S_ISGID  # inherited, in a folder that a group shares
    if mode & 0o755 == usual & ~umask:
        mode |= usual
    return stat.S_IMODE(mode) & ~0o022


def _copy(source: Path, copy: Path, without: Collection[Path]) -> None:
    """What is left out may be large, so it is not copied first."""
    command = ("cp", "-RP", "--preserve=mode,links")
    above = {folder for path in without for folder in path.parents if folder.is_relative_to(source)}
    if not above:
        run(*command, "-T", "--", source, copy)
    for folder in sorted(above):
        if not any(path in without for path in (folder, *folder.parents)):
            (inner := copy / folder.relative_to(source)).mkdir()
            if kept := [path for path in folder.iterdir() if path not in without and path not in above]:
                run(*command, "-t", inner, "--", *kept)
            shutil.copymode(folder, inner)


def copy_tree(
    source: Path, copy: Path, *, ordinary: int, is_root: bool, without: Collection[Path] = ()
) -> list[Path]:
    """Returns what stays hidden from other users.

    `ordinary` is the mode of a file in the same checkout that nobody would hide.
    With `is_root` the tree stands for /, so nobody would hide its top folder either.
    """
    _copy(source, copy, without)
    found = list(_modes(copy))
    files = [ordinary, *(mode for _, mode in found if not stat.S_ISDIR(mode))]
    folders = [0 if is_root else ordinary, *(mode for _, mode in found if stat.S_ISDIR(mode))]
    umasks = {False: umask_of(files), True: umask_of(folders)}
    hidden = []
    for path, mode in found:
        if (plain := plain_mode(mode, umasks[stat.S_ISDIR(mode)])) != stat.S_IMODE(mode):
            path.chmod(plain)
        if not plain & stat.S_IROTH:
            hidden.append(source / path.relative_to(copy))
    return hidden


def warn_of_hidden(hidden: list[Path]) -> None:
    if hidden:
        more = f" and {len(hidden) - 1} more" if hidden[1:] else ""
        progress.warn(
            printable(f"only root can read {hidden[0]}{more} in the release, but git does not keep that. ")
            + _DECLARE
        )


def warn_of_umask(ordinary: int) -> None:
    if umask_of([ordinary]):
        progress.warn(
            f"the project was checked out with a strict umask, which the release does not follow. {_DECLARE}"
        )


def copy_sources(source: Path, copy: Path, umask: int, *, without: Collection[str]) -> None:
    """For scripts, which would otherwise pass the modes on to whatever they copy into the release."""
    copy.mkdir(parents=True)
    if kept := [path for path in source.iterdir() if path.name not in without]:
        run("cp", "-RP", "--reflink=auto", "--preserve=mode,links,timestamps", "-t", copy, "--", *kept)
    for path, mode in _modes(copy):
        path.chmod(plain_mode(mode, umask))
