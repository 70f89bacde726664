"""How `abupdate status` works for a user other than root."""

import json
import os
import socket
from http.client import HTTPConnection, HTTPException
from typing import Any

from abupdate.api import SOCKETS
from abupdate.errors import Code, Error


def get(route: str) -> dict[str, Any]:
    if not (path := next((path for path in SOCKETS.values() if os.access(path, os.W_OK)), None)):
        hint = "Run it with sudo, or join that group."
        raise Error(
            "this command needs root, or the group abupdate-read", hint=hint, code=Code.PERMISSION_DENIED
        )
    connection = HTTPConnection("localhost")
    with socket.socket(socket.AF_UNIX) as connection.sock:
        connection.sock.settimeout(120)
        connection.sock.connect(str(path))
        try:
            connection.request("GET", route)
            answer: dict[str, Any] = json.load(connection.getresponse())
        except (HTTPException, ValueError):
            raise Error(
                "the API has not answered", hint="See journalctl -u abupdate-api.", code=Code.BAD_ANSWER
            ) from None
    if answer.get("result") == "error":
        raise Error(answer["error"], hint=answer["hint"], code=Code(answer["code"]))
    return answer
