"""Runs in the guest, which has no curl: METHOD ROUTE [JSON | FILE]. It fails unless the API answers 200."""

import socket
import sys

method, route, body = [*sys.argv[1:], ""][:3]
if body.startswith("/"):
    with open(body, "rb") as file:
        data = file.read()
else:
    data = body.encode()
with socket.socket(socket.AF_UNIX) as api, api.makefile("rb") as answer:
    api.connect("/run/abupdate-api/act.sock")
    api.sendall(
        f"{method} {route} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(data)}\r\n\r\n".encode() + data
    )
    if b" 200 " not in (status := answer.readline()):
        sys.exit((status + answer.read()).decode())
    while answer.readline().strip():
        pass
    answer.readline()  # the events go on after their first line
