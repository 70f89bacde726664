"""A bundle that a client is sending. It is read once, from front to back, and only what is needed is kept."""

import socket
import time
from io import BufferedIOBase

from abupdate.errors import Code, Error

_FRONT = 2048  # as much as a reader asks for at first, and may then ask for again
_PAUSE = 20  # seconds that a client may be behind the slowest pace
_SLOWEST = 16 * 1024  # bytes a second


class Upload:
    name, remote, seeks = "the upload", True, False

    def __init__(self, connection: socket.socket, stream: BufferedIOBase, size: int) -> None:
        self._connection, self._stream = connection, stream
        self.size: int | None = size
        self._left, self._position, self._credit = size, 0, float(_PAUSE)
        self._front = self._take(_FRONT)  # before the device is locked

    def _take(self, size: int) -> bytes:
        data = bytearray()
        while wanted := min(size - len(data), self._left):
            start = time.monotonic()
            try:
                self._connection.settimeout(max(self._credit, 0.001))
                part = self._stream.read1(wanted)
            except TimeoutError:
                raise Error("the upload is too slow", hint="Send it again.", code=Code.TIMEOUT) from None
            if not part:
                break
            self._credit = min(_PAUSE, self._credit - (time.monotonic() - start) + len(part) / _SLOWEST)
            self._left, self._position = self._left - len(part), self._position + len(part)
            data += part
        return bytes(data)

    def read(self, offset: int, size: int, *, until: int = 0) -> bytes:
        known = self._front[offset : offset + size]
        offset, size = offset + len(known), size - len(known)
        if size and offset < self._position:
            hint = "Free some space under /var, and send it again."
            raise Error("the data partition has no room for the upload", hint=hint, code=Code.NO_SPACE)
        while size and self._position < offset:
            if not self._take(min(offset - self._position, 1 << 18)):
                return known
        return known + self._take(size)

    def beside(self, name: str) -> str:
        raise Error("an upload is a single file", code=Code.NOT_FOUND)

    def close(self) -> None:
        pass
