"""An HTTP answer that is metered, and that can neither trickle nor go on for ever."""

import http.client
import io
import socket
import time
from typing import TYPE_CHECKING, Any

from abupdate.net.settings import HttpSettings

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

# A server has to send this much within each timeout.
_LEAST = 4096
# For headers, and for the framing of chunks.
_OVERHEAD = 256 * 1024


class _Wire(io.RawIOBase):
    def __init__(self, connection: socket.socket, link: HttpSettings) -> None:
        self._raw, self._link = connection.makefile("rb", buffering=0), link
        self._waited, self._got = 0.0, 0
        self.allowance = _OVERHEAD

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: "WriteableBuffer") -> int:
        if self._waited > self._link.timeout:
            raise TimeoutError("the server is too slow")
        if self.allowance <= 0:
            raise http.client.HTTPException
        view = memoryview(buffer)
        start = time.monotonic()
        size = self._raw.readinto(view[: self._link.step(len(view))]) or 0
        self._waited += time.monotonic() - start
        self._got += size
        self.allowance -= size
        if self._got >= _LEAST:
            self._waited, self._got = 0, 0
        self._link.count(size)
        return size

    def close(self) -> None:
        self._raw.close()
        super().close()


class Answer(http.client.HTTPResponse):
    def __init__(
        self, link: HttpSettings, connection: socket.socket, *arguments: Any, **options: Any
    ) -> None:
        super().__init__(connection, *arguments, **options)
        self._wire = _Wire(connection, link)
        self.fp.close()
        self.fp = io.BufferedReader(self._wire)

    def read(self, amt: int | None = None) -> bytes:
        assert amt is not None
        self._wire.allowance = 2 * amt + _OVERHEAD
        return super().read(amt)
