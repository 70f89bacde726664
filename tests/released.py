"""Earlier releases of abupdate, taken from git history, for the tests of compatibility."""

import io
import json
import os
import subprocess
import sys
import tarfile
from pathlib import Path
from typing import NamedTuple

# Each release's commit, oldest first. A new line is all that the next release needs.
RELEASES = {
    "0.1.0": "60992b0872374ebeb06a4f918e53c58e8c469706",
    "0.2.0": "e2abc233e30a12c071239077935fa9e34c65b5f8",
}
FIRST, *_, LAST = RELEASES

CHECKOUT = Path(__file__).parent.parent


class Version:
    """The code in one checkout. It runs in processes of its own, so that two versions never mix."""

    def __init__(self, checkout, **variables):
        self.checkout, self._variables = checkout, variables

    def python(self, *arguments, status=0, **options):
        path = os.pathsep.join(str(self.checkout / name) for name in ("updater", "tests"))
        result = subprocess.run(
            [sys.executable, "-P", *map(str, arguments)],
            env={**os.environ, **self._variables, "PYTHONPATH": path},
            capture_output=True,
            text=True,
            start_new_session=True,
            **options,
        )
        assert status in (result.returncode, None), result.stderr
        return result

    def run(self, *arguments, **options):
        """Its command line."""
        return self.python("-m", "abupdate", *arguments, **options)

    def answer(self, *arguments, **options):
        """The exit status and the JSON of one of its verbs."""
        result = self.run(*arguments, "--json", status=None, **options)
        return {"exit status": result.returncode, **json.loads(result.stdout)}


TODAY = Version(CHECKOUT)


def check_out(name, folder):
    command = ["git", "-c", "safe.directory=*", "-C", CHECKOUT, "archive", RELEASES[name]]
    archive = subprocess.run(command, capture_output=True, umask=0o022)
    assert not archive.returncode, f"release {name} is not in this clone: run 'git fetch --unshallow'"
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as tar:
        tar.extractall(folder, filter="data")
    # A cache serves one version of abupdate, so each release builds in its own.
    cache = Path(os.environ.get("ABUPDATE_CACHE") or "/var/cache/abupdate", "released", name)
    version = Version(folder, ABUPDATE_CACHE=str(cache))
    assert version.python("-c", "import abupdate; print(abupdate.__file__)").stdout.startswith(str(folder))
    return version


class Loss(NamedTuple):
    path: tuple  # the keys that lead to it
    what: str

    def __repr__(self):
        return f"{''.join(f'/{key}' for key in self.path)} {self.what}"


def lost(old, new, path=()):
    """What `new` lacks of `old`, or has otherwise. Only further keys are allowed."""
    if isinstance(old, dict) and isinstance(new, dict):
        missing = [Loss((*path, key), "is missing") for key in old if key not in new]
        return missing + [
            loss for key in old if key in new for loss in lost(old[key], new[key], (*path, key))
        ]
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return lost(dict(enumerate(old)), dict(enumerate(new)), path)
    return [] if (type(old), old) == (type(new), new) else [Loss(path, f"was {old!r}, and is {new!r}")]
