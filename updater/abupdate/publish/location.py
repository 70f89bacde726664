"""What `--to` or `--reports` names. Its path is literal: # and % have no meaning, as they have in a URL."""

import re
from pathlib import Path
from typing import NamedTuple

from abupdate import log
from abupdate.errors import Code, Error

_FORMS = "Name a folder, s3://BUCKET/PATH, ssh://USER@HOST/PATH or rclone://REMOTE/PATH."
_HOSTS = {
    "s3": r"\w[\w.-]*",
    "ssh": r"([^:]+@)?(\w[\w.+-]*|\[[\w:.%]+\])(:\d+)?",
    "rclone": r"[\w.+@][\w.+@ -]*",
}


class Location(NamedTuple):
    name: str  # safe to show
    scheme: str
    host: str  # a bucket, USER@HOST:PORT, or a remote
    path: str  # what follows the slash after the host


def is_remote(text: str, option: str = "--to") -> bool:
    """Refuses what is meant for a server, and would become a local folder with an odd name."""
    if re.match(r"[\w+.-]+://", text):
        return True
    if re.match(r"[^/]*:", text) and not Path(text).is_dir():
        hint = f"{_FORMS} For a new folder with a colon in its name, start with ./"
        raise Error(f"{option} names neither a folder nor a URL", hint=hint, code=Code.INVALID_ARGUMENT)
    return False


def parse(text: str, purpose: str = "publish to") -> Location:
    scheme, _, rest = text.partition("://")
    scheme = "ssh" if scheme.lower() == "sftp" else scheme.lower()
    host, _, path = rest.rstrip("/").partition("/")
    # A password may have a slash, and a signed URL has its login in the query.
    if re.match(r"[^/@:\[]*:.*@", rest) or re.search(r"\?.*=|^[^/]*=", rest):
        hint = "Use an SSH key, or the variables AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
        raise Error("a login does not belong into the URL", hint=hint, code=Code.INVALID_ARGUMENT)
    if scheme not in _HOSTS or not re.fullmatch(_HOSTS[scheme], host) or not rest.isprintable():
        raise Error(f"cannot {purpose} {log.without_secrets(text)}", hint=_FORMS, code=Code.INVALID_ARGUMENT)
    if scheme == "s3" and path and {"", ".", ".."} & set(path.split("/")):
        raise Error(
            f"the path in {text} has a part that is empty, or only dots",
            hint="Clients differ on what that means in a bucket. Write the path without it.",
            code=Code.INVALID_ARGUMENT,
        )
    return Location(text.rstrip("/"), scheme, host, path)
