"""Imitations of R2, B2 and Google's storage, made from their docs and from public reports.

Each stands before the real S3 server, which checks the signatures, and refuses what its host refuses.
"""

import http.client
import re
import ssl
import threading
import time
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit


def _r2(request):
    if "versionId" in request.query:
        return 501, "versionId"
    if not re.search("/(auto|us-east-1)/s3/", request.headers["Authorization"]):
        return 400, "region"
    return None


def _b2(request):
    # The bucket is public, and an object cannot differ from it.
    if request.headers.get("x-amz-acl", "public-read") != "public-read":
        return 400, "x-amz-acl"
    if "x-amz-content-sha256" not in request.signed:
        return 400, "x-amz-content-sha256"
    return None


def _google(request):
    # Its front end adds to this header before the signature is checked.
    if "accept-encoding" in request.signed:
        return 403, "accept-encoding"
    if any(name.startswith("x-amz-checksum-") for name in request.signed):
        return 403, "x-amz-checksum"
    return None


HOSTS = {"r2": _r2, "b2": _b2, "google": _google}


class _Request(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *arguments):
        pass

    def _answer(self, status, body, headers=()):
        self.send_response_only(status)
        for name, text in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, text)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def _is_too_soon(self):
        """R2 and Google take one write of a name in a second."""
        if self.server.host == "b2" or self.command != "PUT":
            return False
        if time.monotonic() - self.server.written.get(self.path, -1) < 1:
            return True
        self.server.written[self.path] = time.monotonic()
        return False

    def _forward(self, method, body):
        with closing(http.client.HTTPConnection(self.server.behind)) as behind:
            behind.request(method, self.path, body, dict(self.headers))
            answer = behind.getresponse()
            headers = {name: text for name, text in answer.getheaders() if name != "Transfer-Encoding"}
            return answer.status, answer.read(), headers

    def _handle(self):
        mock, body = self.server, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        mock.last = f"{self.command} {self.path}"
        if self.path in mock.documents:
            return self._answer(200, mock.documents[self.path])
        if mock.next_answers:
            return self._answer(*mock.next_answers.pop(0))
        if "Authorization" not in self.headers:
            return self._answer(400 if mock.host == "r2" else 403, b"<Error><Code>NoLogin</Code></Error>")
        self.query = parse_qs(urlsplit(self.path).query, keep_blank_values=True)
        self.signed = re.search("SignedHeaders=([^,]*)", self.headers["Authorization"])[1].split(";")
        if refusal := HOSTS[mock.host](self):
            mock.refused.append(refusal[1])
            return self._answer(refusal[0], f"<Error><Code>{refusal[1]}</Code></Error>".encode())
        if self._is_too_soon():
            return self._answer(429, b"")
        status, body, headers = self._forward(self.command, body)
        if self.command == "PUT":
            mock.known.add(self.path)
            headers["x-amz-version-id"] = "1"
        if mock.host == "google" and self.command == "DELETE" and self.path not in mock.known:
            return self._answer(404, b"<Error><Code>NoSuchKey</Code></Error>")
        if mock.host == "google" and "prefix" in self.query:
            body = body.replace(b"s3.amazonaws.com/doc/2006-03-01/", b"doc.s3.amazonaws.com/2006-03-01")
            headers["Content-Length"] = len(body)
        return self._answer(status, body, headers)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = _handle


@contextmanager
def imitating(host, environment, *, certificate=None):
    """Takes what hosts.s3 gives for a client, and has an `environment` that leads through the imitation.

    `refused` names what it has refused, and `last` is the last request.
    It serves `documents` by their path, and gives `next_answers` before any of the server's.
    """
    with ThreadingHTTPServer(("127.0.0.1", 0), _Request) as mock:
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificate, certificate.with_suffix(".key"))
            mock.socket = context.wrap_socket(mock.socket, server_side=True)
        url = f"{'https' if certificate else 'http'}://127.0.0.1:{mock.server_port}"
        mock.host, mock.behind = host, urlsplit(environment["AWS_ENDPOINT_URL"]).netloc
        mock.environment = environment | {"AWS_ENDPOINT_URL": url}
        mock.refused, mock.next_answers, mock.documents, mock.written, mock.known = [], [], {}, {}, set()
        threading.Thread(target=mock.serve_forever, args=(0.05,)).start()
        try:
            yield mock
        finally:
            mock.shutdown()
