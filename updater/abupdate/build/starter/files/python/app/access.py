"""Who may do what. Anyone who reaches the device may read, and all else needs this device's password."""

import asyncio
import hmac
import ipaddress
import json
import logging
import os
import re
import secrets
import socket
import tempfile
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

# On the state partition, so it outlasts updates and a factory reset. 'abupdate provision' can put it there.
PASSWORD = Path("/run/abupdate/state/app/password")
# Further names that the device goes by, such as "pole-7.example.com".
HOSTS: set[str] = set()

# Nobody can register a name below these, and then point it at the device.
_LOCAL_DOMAINS = ("", ".local", ".lan", ".home.arpa", ".internal")
_PENALTY = 1  # in seconds, for a wrong password

App = Callable[[dict[str, Any], Any, Any], Awaitable[None]]


def make_password(path: Path) -> None:
    """One that is there already stays."""
    groups = ("".join(secrets.choice("abcdefghjkmnpqrstuvwxyz23456789") for _ in range(4)) for _ in range(4))
    with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft:
        print("-".join(groups), file=draft, flush=True)
        os.fsync(draft.fileno())
        os.link(draft.name, path)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


def is_own(host: str) -> bool:
    """Under any other name, the page of a stranger who has pointed that name here could use the app."""
    if not (match := re.fullmatch(r"(?:\[([\da-f:.]+)\]|([\w.-]+?)\.?)(?::\d+)?", host)):
        return False
    name, own = match[1] or match[2], socket.gethostname().lower()
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return name in {"localhost", *map(str.lower, HOSTS), *(own + domain for domain in _LOCAL_DOMAINS)}
    return True


class Guard:
    """ASGI middleware, so that it also covers each route that you add."""

    def __init__(self, app: App, path: Path = PASSWORD) -> None:
        self._app, self._path, self._guessing = app, path, asyncio.Lock()
        self._password()

    def _password(self) -> bytes:
        """Empty if there is none. The app runs all the same, and nobody can act."""
        try:
            if not self._path.exists():
                make_password(self._path)
            return self._path.read_bytes().strip()
        except OSError as error:
            logging.error("The app has no password: %s", error)
            return b""

    async def _refusal(self, scope: dict[str, Any]) -> tuple[int, str] | None:
        headers = dict(scope["headers"])
        host = headers.get(b"host", b"").decode("latin-1").lower()
        if not is_own(host):
            return 421, "This device does not go by that name. Use its address."
        origin = headers.get(b"origin")
        if origin is not None and origin.decode("latin-1").lower() not in (
            f"http://{host}",
            f"https://{host}",
        ):
            return 403, "Another site's page cannot use this device."
        if scope.get("method") in ("GET", "HEAD"):
            return None
        if not (password := self._password()):
            return 503, f"This device has no password: {self._path} is empty, or cannot be read or made."
        if not (given := headers.get(b"authorization")):
            return 401, "This needs the device's password."
        async with self._guessing:  # in turn, so that many connections guess no faster than one
            if hmac.compare_digest(given, b"Bearer " + password):
                return None
            await asyncio.sleep(_PENALTY)
        return 401, "That password is wrong."

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        if scope["type"] == "lifespan" or not (refusal := await self._refusal(scope)):
            await self._app(scope, receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        else:
            status, error = refusal
            headers = [(b"content-type", b"application/json")]
            headers += [(b"www-authenticate", b"Bearer")] if status == 401 else []
            await send({"type": "http.response.start", "status": status, "headers": headers})
            await send({"type": "http.response.body", "body": json.dumps({"error": error}).encode()})
