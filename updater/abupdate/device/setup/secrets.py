"""Secret files on the state partition: where one may lie, and replacing some on trial.

An application owns its folder, and may have put links there. So no link is followed.
"""

import json
import os
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from abupdate import durable
from abupdate.device.setup import identity, ownership, report_login
from abupdate.disk import initrd, layout
from abupdate.disk.reserve import Reserve
from abupdate.errors import Code, Error

_PLACE = re.compile(r"((?:\w[\w.@+-]*/)*\w[\w.@+-]*)(?::([\w.-]+))?", re.A)
_EARLIER = "earlier-secrets"  # kept, so that they are still taken out of logs
_LIST = ".list"
# The names at the top that abupdate uses itself.
OWN = {
    *(layout.HOST_KEY, layout.CARD, layout.DEVICE_ID, layout.LAST_REPORT, layout.SECRETS_ON_TRIAL, _EARLIER),
    *(layout.BACKUP_PASSWORD, layout.BACKUP_MARK, layout.BACKUP_RESTORE),
    *(initrd.MACHINE_ID, initrd.HOSTNAME, initrd.RESET_REQUEST, initrd.FAILURE_NOTE, initrd.UNFINISHED_BOOTS),
    *(
        initrd.RESERVE,
        initrd.HAS_COPY,
        identity.SSH_KEYS,
        identity.WIFI,
        ownership.FACTORY_COPY,
        report_login.FILE,
    ),
    *("state.json", "scrub.json", "watched-boots", "watch-reboots", "clock-moved"),
}


class Secret(NamedTuple):
    path: Path  # on the state partition
    owner: str
    data: bytes

    @classmethod
    def at(cls, place: str, data: bytes) -> "Secret":
        """`place` is PATH or PATH:OWNER."""
        if not (match := _PLACE.fullmatch(place.strip().removeprefix("/run/abupdate/state/"))):
            raise Error(
                f"{place[:60]!r} is no place for a secret",
                hint="Give a path on the state partition, and perhaps an owner, as in app/token:app.",
                code=Code.INVALID_ARGUMENT,
            )
        return cls(Path(match[1]), match[2] or "root", data)

    def ids(self, passwd: Path) -> tuple[int, int]:
        """Its owner's."""
        for line in passwd.read_text(errors="replace").splitlines():
            if (fields := line.split(":"))[0] == self.owner:
                return int(fields[2]), int(fields[3])
        hint = "Declare the user in the project's sysusers.d, so that it has a fixed ID."
        raise Error(f"the release has no user {self.owner!r}", hint=hint, code=Code.INVALID_ARGUMENT)


@contextmanager
def _folder_of(state: Path, path: Path, owner: Sequence[int]) -> Iterator[int]:
    fd = os.open(state, os.O_RDONLY)
    try:
        for name in path.parts[:-1]:
            with suppress(FileExistsError):
                os.mkdir(name, 0o700, dir_fd=fd)
                os.chown(name, owner[0], owner[1], dir_fd=fd, follow_symlinks=False)
            inner = os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=fd)
            os.close(fd)
            fd = inner
        yield fd
    finally:
        os.close(fd)


def replace(state: Path, secrets: Sequence[Secret], passwd: Path) -> None:
    """Until `keep`, `undo` brings the old ones back, also after a power cut."""
    work, owners = state / layout.SECRETS_ON_TRIAL, [secret.ids(passwd) for secret in secrets]

    def prepare() -> None:
        shutil.rmtree(work, ignore_errors=True)
        work.mkdir(0o700)
        listed = []
        for number, (secret, owner) in enumerate(zip(secrets, owners, strict=True)):
            durable.write(work / f"{number}.new", secret.data, private=True)
            os.chown(work / f"{number}.new", *owner)
            with _folder_of(state, secret.path, owner) as folder, suppress(FileNotFoundError):
                os.link(secret.path.name, work / f"{number}.old", src_dir_fd=folder, follow_symlinks=False)
            listed.append([str(secret.path), owner, os.path.lexists(work / f"{number}.old")])
        durable.write(work / _LIST, json.dumps(listed).encode(), private=True)
        durable.sync_filesystem(state)

    Reserve(state).lend(prepare)
    for number, (secret, owner) in enumerate(zip(secrets, owners, strict=True)):
        with _folder_of(state, secret.path, owner) as folder:
            os.rename(work / f"{number}.new", secret.path.name, dst_dir_fd=folder)
    durable.sync_filesystem(state)


def _listed(state: Path) -> list[tuple[Path, list[int], bool]]:
    with suppress(FileNotFoundError):
        listed = json.loads((state / layout.SECRETS_ON_TRIAL / _LIST).read_bytes())
        return [(Path(path), owner, existed) for path, owner, existed in listed]
    return []


def _end(state: Path) -> None:
    shutil.rmtree(state / _EARLIER, ignore_errors=True)
    (state / layout.SECRETS_ON_TRIAL).rename(state / _EARLIER)
    (state / _EARLIER / _LIST).unlink(missing_ok=True)
    durable.sync_filesystem(state)


def keep(state: Path) -> None:
    paths = [path for path, _, _ in _listed(state)]
    _end(state)
    # Or a factory reset would bring the old one back.
    for path in filter(ownership.is_set_up, paths) if (state / ownership.FACTORY_COPY).is_dir() else ():
        ownership.copy_file(path, state, state / ownership.FACTORY_COPY)


def undo(state: Path) -> bool:
    """Returns whether there was anything to undo. It can be repeated."""
    if not (work := state / layout.SECRETS_ON_TRIAL).exists():
        return False
    for number, (path, owner, existed) in enumerate(_listed(state)):
        with _folder_of(state, path, owner) as folder:
            if existed and not os.path.lexists(work / f"{number}.old"):
                continue
            with suppress(FileNotFoundError, FileExistsError):
                os.link(path.name, work / f"{number}.new", src_dir_fd=folder, follow_symlinks=False)
            with suppress(FileNotFoundError):
                if existed:
                    os.rename(work / f"{number}.old", path.name, dst_dir_fd=folder)
                else:
                    os.unlink(path.name, dir_fd=folder)
    _end(state)
    return True
