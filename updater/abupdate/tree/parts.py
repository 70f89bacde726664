"""Reading bytes that come in parts, as if they were a file."""

import io
from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer


class _Joined(io.RawIOBase):
    def __init__(self, parts: Iterator[bytes]) -> None:
        self._parts, self._part = parts, io.BytesIO()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: "WriteableBuffer") -> int:
        while not (size := self._part.readinto(buffer)) and (part := next(self._parts, None)) is not None:
            self._part = io.BytesIO(part)
        return size


def reader_of(parts: Iterator[bytes]) -> io.BufferedReader:
    return io.BufferedReader(_Joined(parts))
