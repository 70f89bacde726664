"""A folder on a remote of the user's own rclone configuration."""

import json
import os
import re
import tempfile
from collections.abc import Iterator, Sequence
from datetime import datetime
from pathlib import Path

from abupdate import log
from abupdate.errors import Code, Error
from abupdate.process import Argument, run
from abupdate.publish.location import Location
from abupdate.publish.server import Server, Stored

_SECRET = re.compile("(AWS|RCLONE)_.*(SECRET|TOKEN|PASS|ACCESS_KEY|KEY_PEM|_KEY$)")
_NO_FOLDER = 3  # rclone's exit status


class Rclone(Server):
    def __init__(self, location: Location) -> None:
        self.name, self._root = location.name, f"{location.host}:{location.path}"
        log.hide(text for name, text in os.environ.items() if _SECRET.match(name))

    def _path(self, name: str) -> str:
        return f"{self._root}{'' if self._root.endswith((':', '/')) else '/'}{name}"

    def _run(self, *arguments: Argument) -> bytes | None:
        """None if the folder does not exist."""
        options = [
            "--quiet",
            "--retries=2",
            "--low-level-retries=3",
            "--use-server-modtime",
            "--ask-password=false",
        ]
        options += ["--sftp-set-modtime=false", "--log-format="]
        options += ["--s3-no-head"]  # it would ask for the new object by its version, which R2 refuses
        result = run("rclone", *options, *arguments, environment=os.environ, check=False)
        if result.returncode == _NO_FOLDER and arguments[0] == "lsjson":
            return None
        if result.returncode:
            said = log.without_secrets(result.stderr.decode(errors="replace")).strip().splitlines()
            cause = next((line for line in reversed(said) if "Failed to" in line), "; ".join(said[-2:]))
            hint = "Check the address, the login and its rights."
            raise Error(f"{self.name}: {cause.strip()}", hint=hint, code=Code.UNREACHABLE)
        return result.stdout

    def list(self) -> dict[str, Stored]:
        items = json.loads(self._run("lsjson", "--files-only", "--no-mimetype", "--", self._root) or "[]")
        return {
            item["Name"]: Stored(item["Size"], datetime.fromisoformat(item["ModTime"]).timestamp())
            for item in items
        }

    def download(self, name: str, path: Path) -> None:
        self._run("copyto", "--ignore-times", "--", self._path(name), path.absolute())

    def read(self, names: Sequence[str], limit: int) -> Iterator[tuple[str, bytes]]:
        if not names:
            return
        with tempfile.TemporaryDirectory(prefix="abupdate-", dir="/var/tmp") as work:
            (wanted := Path(work, "names")).write_text("".join(f"{name}\n" for name in names))
            # rclone takes no limit on sizes beside a list of names. Twice, since it counts a retry too.
            options = [f"--files-from-raw={wanted}", f"--max-transfer={2 * limit * len(names)}B"]
            self._run("copy", *options, "--transfers=16", "--", self._root, folder := Path(work, "files"))
            for name in (name for name in names if (folder / name).is_file()):
                with (folder / name).open("rb") as file:
                    yield name, file.read(limit)

    def upload(self, path: Path, name: str, *, caching: str) -> None:
        header = f"--header-upload=Cache-Control: {caching}"
        self._run("copyto", "--ignore-times", header, "--", path.absolute(), self._path(name))

    def delete(self, name: str) -> None:
        self._run("deletefile", "--", self._path(name))
