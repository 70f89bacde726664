"""Earlier releases of abupdate, taken from git history, for the tests of compatibility."""

import io
import json
import os
import subprocess
import sys
import tarfile
from pathlib import Path

# Each release's commit. A new line is all that the next release needs.
RELEASES = {
    "0.1.0": "60992b0872374ebeb06a4f918e53c58e8c469706",
}

CHECKOUT = Path(__file__).parent.parent


class Version:
    """The code in one checkout. It runs in processes of its own, so that two versions never mix."""

    def __init__(self, checkout):
        self.checkout = checkout

    def python(self, *arguments, status=0, **options):
        path = os.pathsep.join(str(self.checkout / name) for name in ("updater", "tests"))
        result = subprocess.run(
            [sys.executable, "-P", *map(str, arguments)],
            env={**os.environ, "PYTHONPATH": path},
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
    version = Version(folder)
    assert version.python("-c", "import abupdate; print(abupdate.__file__)").stdout.startswith(str(folder))
    return version


def lost(old, new, where=""):
    """What `new` lacks of `old`, or has otherwise. Only further keys are allowed."""
    if isinstance(old, dict) and isinstance(new, dict):
        missing = [f"{where}/{key} is missing" for key in old if key not in new]
        return missing + [
            loss for key in old if key in new for loss in lost(old[key], new[key], f"{where}/{key}")
        ]
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return lost(dict(enumerate(old)), dict(enumerate(new)), where)
    return [] if (type(old), old) == (type(new), new) else [f"{where} was {old!r}, and is {new!r}"]
