"""One request: reading it within bounds, and answering in the command line's JSON."""

import json
import signal
import socket
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from types import FrameType
from typing import Any

from abupdate import JSON_FORMAT, log
from abupdate.api import routes
from abupdate.api.upload import Upload
from abupdate.errors import Code, Error, explain, interrupted
from abupdate.service import operations
from abupdate.service.access import Access

PATIENCE = 20  # seconds for a request to arrive, and for a client to take each part of the answer
_MOST_JSON = 4096
_MOST_HEADERS = 16384
_STREAM_HEAD = b"HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Type: application/x-ndjson\r\n\r\n"

_STATUS = {
    HTTPStatus.BAD_REQUEST: {Code.INVALID_ARGUMENT},
    HTTPStatus.FORBIDDEN: {Code.PERMISSION_DENIED},
    HTTPStatus.NOT_FOUND: {Code.NOT_FOUND},
    HTTPStatus.REQUEST_TIMEOUT: {Code.TIMEOUT},
    HTTPStatus.CONFLICT: {
        *(Code.BUSY, Code.DOWNGRADE, Code.INTERRUPTED, Code.NO_SERVER, Code.REBOOT_FIRST),
        *(Code.REJECTED, Code.TRIAL_RUNNING, Code.UNHEALTHY, Code.VETOED),
    },
    HTTPStatus.UNPROCESSABLE_ENTITY: {
        *(Code.BAD_BUNDLE, Code.BAD_RELEASE, Code.INCOMPATIBLE, Code.NEEDS_FULL_BUNDLE),
        *(Code.UNSUPPORTED_FORMAT, Code.UNTRUSTED),
    },
    HTTPStatus.BAD_GATEWAY: {
        *(Code.BAD_ANSWER, Code.BAD_INDEX, Code.REFUSED, Code.STALE_INDEX, Code.TLS_FAILED, Code.UNREACHABLE)
    },
}


class Stopped(BaseException):
    """A signal, turned into an exception so that everything is cleaned up."""


def _stop(number: int, frame: FrameType | None) -> None:
    raise Stopped(number)


@contextmanager
def _within(seconds: int) -> Iterator[None]:
    """A socket's timeout would start anew with each byte."""
    signal.alarm(seconds)
    try:
        yield
    finally:
        signal.alarm(0)


def encode(data: Mapping[str, object]) -> bytes:
    return json.dumps({"format": JSON_FORMAT, **data}).encode() + b"\n"


def _response(status: HTTPStatus, body: bytes) -> bytes:
    head = (
        f"HTTP/1.1 {status.value} {status.phrase}\r\nConnection: close\r\nContent-Type: application/json\r\n"
    )
    return f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body


def turn_away(connection: socket.socket) -> None:
    error = Error("too many connections are open", hint="Close some of them.", code=Code.BUSY)
    with suppress(OSError):
        connection.send(_response(HTTPStatus.TOO_MANY_REQUESTS, encode(error.as_json())), socket.MSG_DONTWAIT)


def _explain(failure: Error | OSError | Stopped) -> Error:
    if isinstance(failure, TimeoutError) or failure.args == (signal.SIGALRM,):
        return Error(f"the request did not arrive within {PATIENCE} s", code=Code.TIMEOUT)
    return interrupted() if isinstance(failure, Stopped) else explain(failure)


def _bad(text: str) -> Error:
    return Error(text, hint="See GET /openapi.json.", code=Code.INVALID_ARGUMENT)


def _flags(query: str, allowed: Mapping[str, type]) -> dict[str, Any]:
    flags = {}
    for name, _, value in (part.partition("=") for part in query.split("&") if part):
        if name not in allowed or value not in ("true", "false"):
            raise _bad(f"the query can only have {', '.join(allowed)}, as true or false")
        flags[name] = value == "true"
    return flags


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    timeout = PATIENCE
    wants_events = False

    def __init__(self, connection: socket.socket, access: Access, *, may_act: bool) -> None:
        self._access, self._may_act = access, may_act
        for number in (signal.SIGALRM, signal.SIGTERM):
            signal.signal(number, _stop)
        super().__init__(connection, "", None)  # type: ignore[arg-type]

    def handle(self) -> None:
        with _within(PATIENCE):
            self.handle_one_request()  # it ends with one of the methods below, which lifts the limit

    def parse_request(self) -> bool:
        """The library would hold a hundred headers of 64 kB each."""
        read_line, left = self.rfile.readline, _MOST_HEADERS

        def bounded(size: int | None = -1) -> bytes:
            nonlocal left
            if (left := left - len(line := read_line(left + 1))) < 0:
                self.send_error(HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE)
                raise Stopped
            return line

        self.rfile.readline = bounded  # type: ignore[method-assign]
        return super().parse_request()

    def send_error(self, code: int, message: str | None = None, explain: str | None = None) -> None:
        self.wfile.write(_response(HTTPStatus(code), encode(_bad(HTTPStatus(code).phrase).as_json())))

    def log_message(self, format: str, *args: object) -> None:
        pass

    def _length(self) -> int:
        text = self.headers.get("Content-Length", "0")
        if "Transfer-Encoding" in self.headers or not (text.isascii() and text.isdecimal()) or len(text) > 12:
            raise _bad("the request needs a Content-Length")
        return int(text)

    def _options(self, allowed: Mapping[str, type]) -> dict[str, Any]:
        if (length := self._length()) > _MOST_JSON:
            raise _bad(f"the request may have at most {_MOST_JSON} bytes")
        try:
            options = json.loads(self.rfile.read(length) or b"{}")
        except (ValueError, RecursionError):
            options = None
        if not isinstance(options, dict):
            raise _bad("the request is not a JSON object")
        for name, value in options.items():
            if type(value) is not allowed.get(name):
                raise _bad(
                    f"the request cannot have {name[:40]!r}" + (" of that type" if name in allowed else "")
                )
        return options

    def _answer(self) -> None:
        status, (path, has_query, query) = HTTPStatus.OK, self.path.partition("?")
        try:
            route = routes.ROUTES.get((self.command, path))
            if not route or (has_query and not route.takes_bundle):
                raise Error("there is no such route", hint="See GET /openapi.json.", code=Code.NOT_FOUND)
            if self.command != "GET" and not self._may_act:
                hint = "Use act.sock, as a member of the group abupdate-act."
                raise Error("this socket is only for reading", hint=hint, code=Code.PERMISSION_DENIED)
            options = _flags(query, route.options) if route.takes_bundle else self._options(route.options)
            signal.alarm(0)
            if route.streams:
                first = encode({"event": "status", **route.run(self._access)})
                self.wfile.write(_STREAM_HEAD + first)
                self.wants_events = True
                return
            if route.takes_bundle:
                options["upload"] = Upload(self.connection, self.rfile, self._length())
            answer = route.run(self._access, **options)
        except (Error, OSError, Stopped) as failure:
            log.causes(failure)
            answer = (error := _explain(failure)).as_json()
            status = next((key for key, codes in _STATUS.items() if error.code in codes), HTTPStatus(500))
        with suppress(OSError), _within(PATIENCE):
            self.connection.settimeout(PATIENCE)
            self.wfile.write(_response(status, answer if isinstance(answer, bytes) else encode(answer)))
            self.connection.shutdown(socket.SHUT_WR)
        if isinstance(answer, routes.BeforeReboot):
            operations.reboot(self._access)
        self._drain()

    do_GET = do_POST = do_PUT = do_DELETE = _answer

    def _drain(self) -> None:
        """A client that is still sending would otherwise get an error in place of the answer."""
        with _within(PATIENCE):
            while self.connection.recv(1 << 16):
                pass
