"""Where things that are slow to make are kept."""

import fcntl
import hashlib
import itertools
import os
import threading
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from abupdate import progress
from abupdate.errors import Code, Error
from abupdate.process import run


def folder(*parts: str) -> Path:
    if os.geteuid():
        raise Error("this command needs root", hint="Run it with sudo.", code=Code.PERMISSION_DENIED)
    root = Path(os.environ.get("ABUPDATE_CACHE") or "/var/cache/abupdate").resolve()
    if root.is_relative_to("/usr") or root.is_relative_to("/etc"):
        raise Error(
            f"the cache cannot lie in {root}",
            hint="Set ABUPDATE_CACHE to a folder outside /usr and /etc.",
            code=Code.INVALID_ARGUMENT,
        )
    # Private, since it holds trees with set-UID programs that get no security updates.
    root.mkdir(0o700, parents=True, exist_ok=True)
    path = root.joinpath(*parts)
    path.mkdir(parents=True, exist_ok=True)
    return path


def discard(path: Path) -> None:
    """Frees a name in the cache at once. Deleting a tree takes seconds, and goes on in the background."""
    trash = folder("trash")
    path.rename(trash / uuid.uuid4().hex)
    items = list(trash.iterdir())  # also what a killed run left
    threading.Thread(target=lambda: run("rm", "-rf", "--", *items, check=False)).start()


def key(*inputs: str | Path) -> str:
    """A name for these texts, and for the names, execute bits and contents of these files and folders."""
    hasher = hashlib.sha256()
    for item in inputs:
        if isinstance(item, str):
            hasher.update(f"{item!r}\n".encode())
            continue
        for path in sorted(item.rglob("*")) if item.is_dir() else [item]:
            if path.is_file() and "__pycache__" not in path.parts:
                hasher.update(f"{str(path.relative_to(item))!r} {path.stat().st_mode & 0o100}\n".encode())
                hasher.update(hashlib.sha256(path.read_bytes()).digest())
    return hasher.hexdigest()[:16]


@contextmanager
def locked(name: str) -> Iterator[None]:
    with (folder() / f"{name}.lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            progress.say(f"Waiting for another abupdate, which holds the {name} lock")
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield


@contextmanager
def slot(kind: str) -> Iterator[str]:
    """Holds the first of the names KIND, KIND-2 and so on that no other abupdate holds."""
    for number in itertools.count(1):
        name = f"{kind}-{number}" if number > 1 else kind
        with (folder() / f"{name}.lock").open("w") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                continue
            yield name
            return
