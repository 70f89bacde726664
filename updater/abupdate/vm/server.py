"""A web server on loopback that hands out chosen files, honours Range, and may take reports."""

import os
import re
import threading
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import quote, unquote

from abupdate import durable
from abupdate.errors import Error
from abupdate.host import caller
from abupdate.release import report, request

MAX_UPLOAD = 2 * request.MAX_ANSWER
MAX_UPLOADS = 100  # different names
_INBOX = "/reports"
_UPLOAD = re.compile(f"{_INBOX}/({report.NAME.pattern}|{request.ANSWER_NAME.pattern})")


class FileServer(ThreadingHTTPServer):
    def __init__(self, handler: type[BaseHTTPRequestHandler] | None = None) -> None:
        super().__init__(("127.0.0.1", 0), handler or RangeHandler)
        self.files: dict[str, Path] = {}
        self.folders: dict[str, Path] = {}
        self.inbox: Path | None = None
        self._uploads: set[str] = set()
        self.bytes_sent = self.requests = 0
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def offer(self, file: Path) -> str:
        """Returns the path part of its URL. Of a folder, the files that lie directly in it are served."""
        path = "/" + quote(file.name)
        (self.folders if file.is_dir() else self.files)[path] = file
        return path

    def find(self, path: str) -> Path | None:
        folder, _, name = path.rpartition("/")
        if folder in self.folders and "/" not in (name := unquote(name)) and name.isprintable():
            return file if (file := self.folders[folder] / name).is_file() else None
        return self.files.get(path)

    def collect(self, folder: Path) -> str:
        """Returns the path part of a URL for ReportTo=. What is stored there is not served."""
        self.inbox = folder
        return _INBOX

    def store(self, name: str, data: bytes) -> HTTPStatus:
        assert self.inbox
        if (path := self.inbox / name).is_symlink():  # root would write wherever it leads
            return HTTPStatus.CONFLICT
        if len(self._uploads | {name}) > MAX_UPLOADS:
            return HTTPStatus.INSUFFICIENT_STORAGE
        self._uploads.add(name)
        try:
            with durable.replacing(path) as file:
                os.fchmod(file.fileno(), 0o600)
                os.fchown(file.fileno(), *caller.ids() or (-1, -1))
                file.write(data)
        except (Error, OSError):
            return HTTPStatus.INTERNAL_SERVER_ERROR
        return HTTPStatus.CREATED

    def server_close(self) -> None:
        self.shutdown()
        super().server_close()


class RangeHandler(BaseHTTPRequestHandler):
    server: FileServer

    def do_GET(self) -> None:
        self.server.requests += 1
        file = self.server.find(self.path)
        if not file:
            self.send_error(404)
            return
        size = file.stat().st_size
        start, end = 0, size
        if match := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            start, end = int(match[1]), min(size, int(match[2] or size) + 1)
            if start >= end:
                self.send_error(416)
                return
            self.send_response(206)
            self.send_header("Content-Range", f"bytes {start}-{end - 1}/{size}")
        else:
            self.send_response(200)
        self.send_header("Content-Length", str(end - start))
        self.end_headers()
        if self.command != "HEAD":
            self.send_part(file, start, end)

    def do_HEAD(self) -> None:
        self.do_GET()

    def do_PUT(self) -> None:
        self.send_response(self._receive())
        self.send_header("Content-Length", "0")
        self.end_headers()

    def _receive(self) -> HTTPStatus:
        if not re.fullmatch(r"[0-9]{1,18}", length := self.headers.get("Content-Length", "")):
            return HTTPStatus.LENGTH_REQUIRED
        if int(length) > MAX_UPLOAD:
            return HTTPStatus.REQUEST_ENTITY_TOO_LARGE
        if len(data := self.rfile.read(int(length))) < int(length):  # the guest has lost its power
            return HTTPStatus.BAD_REQUEST
        if not (self.server.inbox and (match := _UPLOAD.fullmatch(self.path))):
            return HTTPStatus.FORBIDDEN
        return self.server.store(match[1], data)

    def send_part(self, file: Path, start: int, end: int) -> None:
        with file.open("rb") as source:
            source.seek(start)
            try:
                while data := source.read(min(65536, end - source.tell())):
                    self.server.bytes_sent += len(data)
                    self.wfile.write(data)
            except ConnectionError:
                pass  # the client has what it wants, or has lost its power

    def log_message(self, format: str, *args: object) -> None:
        pass
