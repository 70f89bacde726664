"""A web server on loopback that hands out chosen files, and honours Range."""

import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import quote, unquote


class FileServer(ThreadingHTTPServer):
    def __init__(self, handler: type[BaseHTTPRequestHandler] | None = None) -> None:
        super().__init__(("127.0.0.1", 0), handler or RangeHandler)
        self.files: dict[str, Path] = {}
        self.folders: dict[str, Path] = {}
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
        self.send_part(file, start, end)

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
