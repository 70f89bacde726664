"""Reading a bundle from a web server, by Range where the server honours it."""

import re
import urllib.parse

from abupdate.errors import Code, Error
from abupdate.net.client import Client
from abupdate.net.settings import HttpSettings
from abupdate.net.transfer import CUT_SHORT, Fault, Transfer

_STEP = 32 * 1024


def beside(url: str, name: str) -> str:
    """With the same query, which may hold a token for the whole folder."""
    parts, quoted = urllib.parse.urlsplit(url), urllib.parse.quote(name, errors="surrogateescape")
    return parts._replace(path=f"{parts.path.rpartition('/')[0]}/{quoted}").geturl()


class WebSource:
    remote = True

    def __init__(self, url: str, link: HttpSettings) -> None:
        self._url, self._client = url, Client(url, link)
        self.name = self._client.name
        self.size: int | None = None
        self.seeks = True
        self._response: Transfer | None = None
        self._first = b""
        self._position = 0
        self._end: int | None = None  # None while the response is the whole file
        self._furthest_end = -1  # of the answers that had no length

    def read(self, offset: int, size: int, *, until: int = 0) -> bytes:
        # The first read runs past the envelope. Going back would cost a server without Range a second GET.
        known = self._first[offset : offset + size]
        data = known + self._read_patiently(offset + len(known), size - len(known), until)
        if not offset and len(data) > len(self._first):
            self._first = data
        return data

    def beside(self, name: str) -> str:
        return beside(self._url, name)

    def _read_patiently(self, offset: int, size: int, until: int) -> bytes:
        """What has arrived is kept, and an attempt that got far enough does not count."""
        data, end = bytearray(), offset + size
        while True:
            try:
                while part := self._read(offset + len(data), min(_STEP, size - len(data)), max(until, end)):
                    data += part
                    self._client.got_further()
                return bytes(data)
            except Fault as fault:
                self.close()
                self._client.wait_out(fault)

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
        if len(data) < size:
            if self.size is None and self._response.open_ended:
                # It is the file's end, and no dropped link, once a second answer has ended there too.
                if self._position == self._furthest_end:
                    self.size = self._position
                    return data
                self._furthest_end = max(self._furthest_end, self._position)
                raise Fault("the answer has no length, and may be cut short")
            if self.size is not None and self._position < self.size:
                raise Fault(CUT_SHORT)
        return data

    def _request(self, start: int, end: int) -> None:
        self.close()
        response = self._response = self._client.open({"Range": f"bytes={start}-{end - 1}"})
        # Some servers, such as rclone's for S3, send a range under status 200.
        self.seeks = response.status == 206 or "content-range" in response.headers
        if not self.seeks:
            self._position, self._end, self.size = 0, None, response.length
            return
        digits = r"\d{1,18}"
        pattern = rf"bytes ({digits})-({digits})/({digits}|\*)"
        match = re.fullmatch(pattern, response.headers.get("content-range", ""))
        if not match or int(match[1]) > start:
            raise Error(
                f"{self.name}: the server sent another Content-Range than asked",
                hint="Check the server.",
                code=Code.BAD_ANSWER,
            )
        self._position, self._end = int(match[1]), int(match[2]) + 1
        self.size = None if match[3] == "*" else int(match[3])

    def close(self) -> None:
        if self._response:
            self._response.close()
        self._response = None
