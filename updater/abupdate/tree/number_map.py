"""A dict for the paths or chunks of a release, of which a device with 512 MB may get a million."""

import hashlib

_PLAIN = 5 * 1024**2  # bytes, roughly, in an ordinary dict, which is quickest
_BUCKETS = 8192


class NumberMap:
    """From bytes to numbers below 2**64. In a large one, a key takes 24 bytes with its number."""

    def __init__(self) -> None:
        self._plain: dict[bytes, int] = {}
        self._buckets: list[bytes] = []  # in place of the dict, once that has no room
        self._room = _PLAIN

    def _find(self, key: bytes) -> tuple[int, bytes, int | None]:
        """The key's bucket, its mark in there, and its number."""
        hashed = hashlib.blake2b(key, digest_size=18).digest()
        bucket, mark = int.from_bytes(hashed[:2]) % _BUCKETS, hashed[2:]
        _, found, rest = self._buckets[bucket].partition(mark)
        return bucket, mark, int.from_bytes(rest[:8]) if found else None

    def get(self, key: bytes) -> int | None:
        return self._find(key)[2] if self._buckets else self._plain.get(key)

    def __contains__(self, key: bytes) -> bool:
        return self.get(key) is not None

    def __getitem__(self, key: bytes) -> int:
        if (number := self.get(key)) is None:
            raise KeyError(key)
        return number

    def add(self, key: bytes, number: int = 0) -> bool:
        """Returns whether the key is new. If it is not, it keeps its number."""
        if self._buckets:
            bucket, mark, known = self._find(key)
            if known is None:
                self._buckets[bucket] += mark + number.to_bytes(8)
            return known is None
        if key in self._plain:
            return False
        self._plain[key], self._room = number, self._room - 100 - len(key)
        if self._room < 0:
            self._pack()
        return True

    def _pack(self) -> None:
        plain, self._plain, self._buckets = self._plain, {}, [b""] * _BUCKETS
        for key, number in plain.items():
            self.add(key, number)
