"""Reading a bundle from a web server, by Range where the server honours it."""

import base64
import http.client
import re
import ssl
import time
import urllib.error
import urllib.parse
import urllib.request
from typing import NoReturn

from abupdate import __version__, progress
from abupdate.errors import Error
from abupdate.release.source import Outage

TIMEOUT = 60
# Seconds to wait before each further attempt at one read.
BACKOFF = (1, 2, 4, 8, 16)
MAX_RETRY_AFTER = 300

_STEP = 32 * 1024
_TRANSIENT = {408, 425, 429, 500, 502, 503, 504}
_CERTIFICATE_DATES = {9, 10}  # OpenSSL's "not yet valid" and "has expired"


class _WebOnly(urllib.request.FTPHandler):
    def ftp_open(self, request: urllib.request.Request) -> NoReturn:
        raise ValueError("the server redirects to FTP")


class WebSource:
    remote = True

    def __init__(self, url: str) -> None:
        try:
            parts = urllib.parse.urlsplit(url)
            if not parts.hostname or parts.port == 0:
                raise ValueError("it names no server")
        except ValueError as error:
            raise Error(f"the URL is not valid: {error}", hint="Check it.") from None
        self._parts = parts
        self._login, _, server = parts.netloc.rpartition("@")
        # A login or a query may be a secret.
        self.name = f"{parts.scheme}://{server}{parts.path}"
        plain = parts._replace(netloc=server, fragment="").geturl()
        self._url = urllib.parse.quote(plain, safe="%/:?@!$&'()*+,;=[]", errors="surrogateescape")
        self.size: int | None = None
        self.seeks = True
        self._response: http.client.HTTPResponse | None = None
        self._opener = urllib.request.build_opener(_WebOnly)
        self._first = b""
        self._position = 0
        self._end: int | None = None  # None while the response is the whole file

    def read(self, offset: int, size: int, *, until: int = 0) -> bytes:
        # The first read runs past the envelope. Going back would cost a server without Range a second GET.
        known = self._first[offset : offset + size]
        data = known + self._read_patiently(offset + len(known), size - len(known), until)
        if not offset:
            self._first = data
        return data

    def beside(self, name: str) -> str:
        # With the same query, which may hold a token for the whole folder.
        folder, quoted = (
            self._parts.path.rpartition("/")[0],
            urllib.parse.quote(name, errors="surrogateescape"),
        )
        return self._parts._replace(path=f"{folder}/{quoted}").geturl()

    def _read_patiently(self, offset: int, size: int, until: int) -> bytes:
        """What has arrived is kept, and an attempt that got far enough does not count."""
        data, end = bytearray(), offset + size
        delays = iter(BACKOFF)
        while True:
            try:
                while part := self._read(offset + len(data), min(_STEP, size - len(data)), max(until, end)):
                    data += part
                    delays = iter(BACKOFF)
                return bytes(data)
            except (OSError, http.client.HTTPException) as error:
                self.close()
                cause, asked = self._diagnose(error)
            except ValueError as error:
                raise Error(f"cannot fetch {self.name}: {error}", hint="Check the URL.") from None
            delay = next(delays, None)
            if delay is None or asked > MAX_RETRY_AFTER:
                raise Outage(f"cannot fetch {self.name}: {cause}", hint="Run the command again later.")
            progress.warn(f"{self.name}: {cause}; trying again in {max(delay, asked)} s")
            time.sleep(max(delay, asked))

    def _read(self, offset: int, size: int, until: int) -> bytes:
        if self.size is not None:
            size = min(size, self.size - offset)
        if size <= 0:
            return b""
        in_reach = self._end is None or offset + size <= self._end
        if not self._response or offset < self._position or not in_reach:
            self._request(offset, until)
        assert self._response
        while self._position < offset and (
            passed := self._response.read(min(offset - self._position, 1 << 20))
        ):
            self._position += len(passed)
        data = self._response.read(size)
        self._position += len(data)
        if len(data) < size and self.size is not None and self._position < self.size:
            raise ConnectionError("the connection ended early")
        return data

    def _request(self, start: int, end: int) -> None:
        self.close()
        headers = {"Range": f"bytes={start}-{end - 1}", "User-Agent": f"abupdate/{__version__}"}
        request = urllib.request.Request(self._url, headers=headers)
        if self._login:
            token = base64.b64encode(urllib.parse.unquote_to_bytes(self._login)).decode()
            request.add_unredirected_header("Authorization", f"Basic {token}")
        response = self._response = self._opener.open(request, timeout=TIMEOUT)
        self.seeks = response.status == 206
        if not self.seeks:
            self._position, self._end, self.size = 0, None, response.length
            return
        match = re.fullmatch(r"bytes (\d+)-(\d+)/(\d+|\*)", response.headers.get("Content-Range", ""))
        if not match or int(match[1]) > start:
            raise Error(f"{self.name}: the server sent another range than asked", hint="Check the server.")
        self._position, self._end = int(match[1]), int(match[2]) + 1
        self.size = None if match[3] == "*" else int(match[3])

    def _diagnose(self, error: Exception) -> tuple[str, int]:
        """The cause, and the seconds that the server asks us to wait. Raises if waiting cannot help."""
        if isinstance(error, urllib.error.HTTPError):
            error.close()
            cause = f"HTTP {error.code} {error.reason.splitlines()[0] if error.reason else ''}".strip()
            if error.code not in _TRANSIENT:
                raise Error(f"cannot fetch {self.name}: {cause}", hint="Check the URL and the server.")
            asked = error.headers.get("Retry-After", "")
            return cause, int(asked) if asked.isdecimal() else 0
        reason = error.reason if isinstance(error, urllib.error.URLError) else error
        if isinstance(reason, ssl.SSLCertVerificationError):
            hint = "Check the server's certificate."
            if reason.verify_code in _CERTIFICATE_DATES:
                hint = f"This machine's clock says {time.strftime('%Y-%m-%d')}; if that is wrong, set it."
            raise Error(f"cannot fetch {self.name}: {reason.verify_message}", hint=hint)
        return getattr(reason, "strerror", None) or str(reason), 0

    def close(self) -> None:
        if self._response:
            self._response.close()
        self._response = None
