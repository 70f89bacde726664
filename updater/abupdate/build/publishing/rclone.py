"""Reaching a server's folder through rclone. Its settings travel in the environment, which no log shows."""

import json
import os
import re
from datetime import datetime
from pathlib import Path
from typing import NamedTuple
from urllib.parse import SplitResult, unquote, urlsplit

from abupdate import log
from abupdate.errors import Code, Error
from abupdate.process import Argument, output, run

_FORMS = "Name a folder, s3://BUCKET/PATH, ssh://USER@HOST/PATH or rclone://REMOTE/PATH."
_SECRET = re.compile("(AWS|RCLONE)_.*(SECRET|TOKEN|PASS|ACCESS_KEY|KEY_PEM|_KEY$)")
_NO_FOLDER = 3  # rclone's exit status


class Stored(NamedTuple):
    size: int
    time: float  # by the server's clock


def _s3(url: SplitResult) -> tuple[str, dict[str, str]]:
    endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
    settings = {
        "ENV_AUTH": "true",
        "NO_CHECK_BUCKET": "true",
        "PROVIDER": "Other" if endpoint else "AWS",
        "ENDPOINT": endpoint,
        "REGION": os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION"),
    }
    return f":s3:{url.netloc}{url.path}", {f"RCLONE_S3_{key}": text for key, text in settings.items() if text}


def _ssh(url: SplitResult) -> tuple[str, dict[str, str]]:
    """rclone has a client of its own, so ssh is asked what its configuration says of the host."""
    known: dict[str, list[str]] = {}
    for line in output("ssh", "-G", "--", f"ssh://{url.netloc}").splitlines():
        known.setdefault(line.partition(" ")[0], []).append(line.partition(" ")[2])

    def first(paths: list[str]) -> str | None:
        return next((str(path) for name in paths if (path := Path(name).expanduser()).is_file()), None)

    hosts = known["userknownhostsfile"][0].split() + known["globalknownhostsfile"][0].split()
    settings = {
        "HOST": known["hostname"][0],
        "PORT": known["port"][0],
        "USER": known["user"][0],
        "KNOWN_HOSTS_FILE": first(hosts) or os.devnull,  # without one, rclone would accept any host
        "KEY_FILE": None if os.environ.get("SSH_AUTH_SOCK") else first(known.get("identityfile", [])),
        "SHELL_TYPE": "none",
    }
    path = unquote(url.path).removeprefix("/~/")
    return f":sftp:{path}", {f"RCLONE_SFTP_{key}": text for key, text in settings.items() if text}


def _quoted(text: str) -> str:
    """For OpenSSH."""
    if not text.isprintable():
        raise Error("a path on the server cannot have a control character", code=Code.INVALID_ARGUMENT)
    return '"' + re.sub(r'(["\\])', r"\\\1", text) + '"'


def _configured(url: SplitResult) -> tuple[str, dict[str, str]]:
    return f"{url.netloc}:{url.path.removeprefix('/')}", {}


_SCHEMES = {"s3": _s3, "ssh": _ssh, "sftp": _ssh, "rclone": _configured}


def is_remote(location: str) -> bool:
    """Refuses what is meant for a server, and would become a local folder with an odd name."""
    if re.match(r"[\w+.-]+://", location):
        return True
    if re.match(r"[^/]*:", location) and not Path(location).is_dir():
        hint = f"{_FORMS} For a new folder with a colon in its name, start with ./"
        raise Error("--to names neither a folder nor a URL", hint=hint, code=Code.INVALID_ARGUMENT)
    return False


class Rclone:
    def __init__(self, location: str) -> None:
        self.name = log.without_secrets(location).rstrip("/")
        url = urlsplit(location.rstrip("/"))
        if url.scheme not in _SCHEMES or not url.netloc:
            raise Error(f"cannot publish to {self.name}", hint=_FORMS, code=Code.INVALID_ARGUMENT)
        login = location.partition("://")[2].rpartition("@")[0]
        if url.query or ":" in login or ("@" in url.netloc and _SCHEMES[url.scheme] is not _ssh):
            hint = "Use an SSH key, or the variables AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
            raise Error("a login does not belong into the URL", hint=hint, code=Code.INVALID_ARGUMENT)
        self._root, settings = _SCHEMES[url.scheme](url)
        self._environment = {**settings, **os.environ}
        log.hide(text for name, text in os.environ.items() if _SECRET.match(name))

    def _path(self, name: str) -> str:
        return f"{self._root}{'' if self._root.endswith(':') else '/'}{name}"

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
        result = run("rclone", *options, *arguments, environment=self._environment, check=False)
        if result.returncode == _NO_FOLDER and arguments[0] == "lsjson":
            return None
        if result.returncode:
            said = log.without_secrets(result.stderr.decode(errors="replace")).strip().splitlines()
            cause = next((line for line in reversed(said) if "Failed to" in line), "; ".join(said[-2:]))
            hint = "Check the address, the login and its rights; for SSH, also known_hosts."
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

    def upload(self, path: Path, name: str, *, caching: str) -> None:
        header = f"--header-upload=Cache-Control: {caching}"
        self._run("copyto", "--ignore-times", header, "--", path.absolute(), self._path(name))

    def replace(self, path: Path, name: str, *, caching: str) -> None:
        """So that nobody reads half of it."""
        if not self._root.startswith(":sftp:"):
            self.upload(path, name, caching=caching)
            return
        # The rclone of Debian 13 writes in place, and cannot rename a file over another. OpenSSH can.
        self.upload(path, draft := f".{name}.part", caching=caching)
        settings = {"HostName": "HOST", "Port": "PORT", "User": "USER", "IdentityFile": "KEY_FILE"}
        settings["UserKnownHostsFile"] = "KNOWN_HOSTS_FILE"
        values = {option: self._environment.get(f"RCLONE_SFTP_{key}") for option, key in settings.items()}
        options = [f"-o{option}={_quoted(value)}" for option, value in values.items() if value]
        paths = (_quoted(self._path(file).removeprefix(":sftp:")) for file in (draft, name))
        command = f"rename {' '.join(paths)}\n".encode()
        run("sftp", "-b", "-", *options, "--", "host", stdin=command, environment=self._environment)

    def delete(self, name: str) -> None:
        self._run("deletefile", "--", self._path(name))
