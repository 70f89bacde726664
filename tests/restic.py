"""Debian's restic and its server. Run this module to fetch them."""

import base64
import hashlib
import os
import subprocess
from contextlib import contextmanager
from pathlib import Path

from abupdate.host import tools
from sites import free_port, listening
from trees import put

PACKAGES = ["restic", "restic-rest-server"]


def program(name="restic"):
    return tools.tree_of(PACKAGES).tree / "usr/bin" / name


@contextmanager
def installed():
    """Where the updater finds it, for a process with mounts of its own."""
    subprocess.run(["mount", "-t", "tmpfs", "tmpfs", folder := "/usr/local/sbin"], check=True)
    try:
        Path(folder, "restic").symlink_to(program())
        yield
    finally:
        subprocess.run(["umount", folder], check=True)


@contextmanager
def server(folder, logins):
    """As the docs set it up. Gives its port."""
    hashed = (
        (user, base64.b64encode(hashlib.sha1(word.encode()).digest()).decode())
        for user, word in logins.items()
    )
    put(folder, ".htpasswd", "".join(f"{user}:{{SHA}}{digest}\n" for user, digest in hashed))
    options = [
        "--path",
        folder,
        "--listen",
        f"127.0.0.1:{(port := free_port())}",
        "--append-only",
        "--private-repos",
    ]
    with listening([program("restic-rest-server"), *options], port, stdout=subprocess.DEVNULL):
        yield port


def alone(repository, key, *arguments, check=True, **variables):
    """As the maker runs it."""
    command = [program(), "--no-cache", "-r", repository, "--password-file", key, *arguments]
    return subprocess.run(
        command, capture_output=True, text=True, check=check, env={"PATH": os.defpath, **variables}
    )


if __name__ == "__main__":
    program()
