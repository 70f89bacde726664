"""Telling what an owner has set up from what the factory gave, so that a factory reset can remove it.

The state partition has a folder with a copy of the factory's part, which is empty if that gave nothing.
A card that an earlier release has set up or provisioned lacks the folder.
"""

import os
import re
from functools import partial
from pathlib import Path

from abupdate import durable, log
from abupdate.device.setup import report_login
from abupdate.device.setup.identity import WIFI
from abupdate.disk.initrd import HOSTNAME
from abupdate.disk.layout import DEVICE_ID
from abupdate.disk.reserve import Reserve
from abupdate.errors import printable

FACTORY_COPY = "factory-setup"
# What lets someone in, or joins their network.
_ACCESS = ("*.authorized_keys", WIFI, *(f"credentials/{kind}.*" for kind in ("ssh", "passwd", "network")))
# A server knows the device by these, so they stay unless the factory gave others.
_NAMES = (DEVICE_ID, HOSTNAME, report_login.FILE)
_SSID = re.compile(r"(?m)^ssid=((?:[0-9a-f]{2})+)$")
_KEY_COMMENT = re.compile(r"(?m)^[^#\n]*? AAAA\S+ *(.*)$")


def _found(folder: Path, patterns: tuple[str, ...]) -> set[Path]:
    paths = (path for pattern in patterns for path in folder.glob(pattern))
    return {path.relative_to(folder) for path in paths if path.is_symlink() or path.is_file()}


def of_unknown_origin(state: Path) -> list[Path]:
    return [] if (state / FACTORY_COPY).is_dir() else sorted(_found(state, _ACCESS))


def describe(state: Path, path: Path) -> str:
    """Its name, and what helps to recognise it: the networks' names, or the keys' comments."""
    text, names = "", []
    with log.ignoring(f"reading {path}", OSError):
        text = (state / path).read_text(errors="replace")
    if path.name == WIFI:
        names = [bytes.fromhex(name).decode(errors="replace") for name in _SSID.findall(text)]
    elif "authorized_keys" in path.name:
        names = [comment or "no comment" for comment in _KEY_COMMENT.findall(text)]
    return printable(f"{path} ({', '.join(dict.fromkeys(names))})" if names else str(path))


def begin(state: Path) -> Path | None:
    """Comes before any set-up. Returns the folder for the factory's part, unless it is too late to tell."""
    if of_unknown_origin(state):
        return None
    if not (factory := state / FACTORY_COPY).is_dir():
        factory.mkdir(0o700)
        for path in _found(state, _NAMES):
            copy_file(path, state, factory)
    return factory


def copy_file(path: Path, source: Path, target: Path) -> None:
    """`path` is relative to both folders. It keeps its owner and mode."""
    (target / path).parent.mkdir(0o700, parents=True, exist_ok=True)
    if (target / path).is_symlink():
        (target / path).unlink()
    status = (source / path).stat()
    with durable.replacing(target / path) as file:
        os.fchown(file.fileno(), status.st_uid, status.st_gid)
        os.fchmod(file.fileno(), status.st_mode & 0o777)
        file.write((source / path).read_bytes())


def is_set_up(path: Path) -> bool:
    """Whether a reset concerns itself with this file on the state partition."""
    return any(Path("/", path).match(f"/{pattern}") for pattern in (*_ACCESS, *_NAMES))


def forget_owner(state: Path) -> None:
    """It can be repeated after a power cut."""
    given = _found(state / FACTORY_COPY, (*_ACCESS, *_NAMES))
    for path in _found(state, _ACCESS) - given:
        (state / path).unlink()
    for path in given:
        Reserve(state).lend(partial(copy_file, path, state / FACTORY_COPY, state))
    durable.sync_filesystem(state)
