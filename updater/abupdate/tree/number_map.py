"""A dict for the paths or chunks of a release, of which a device with 512 MB may get a million."""

import hashlib

_PLAIN = 5 * 1024**2  # bytes, roughly, in an ordinary dict, which is quickest


class NumberMap:
    """From bytes to numbers below 2**64. Beyond the first, a key takes 24 bytes with its number."""

    def __init__(self) -> None:
        self._plain: dict[bytes, int] = {}
        self._buckets: dict[bytes, bytes] = {}
        self._room = _PLAIN

    def _find(self, key: bytes) -> tuple[bytes, bytes, int | None]:
        """The key's bucket, its mark in there, and its number."""
        hashed = hashlib.blake2b(key, digest_size=18).digest()
        _, found, rest = self._buckets.get(hashed[:2], b"").partition(hashed[2:])
        return hashed[:2], hashed[2:], int.from_bytes(rest[:8]) if found else None

    def get(self, key: bytes) -> int | None:
        number = self._plain.get(key)
        return self._find(key)[2] if number is None and self._buckets else number

    def __contains__(self, key: bytes) -> bool:
        return self.get(key) is not None

    def __getitem__(self, key: bytes) -> int:
        if (number := self.get(key)) is None:
            raise KeyError(key)
        return number

    def add(self, key: bytes, number: int = 0) -> bool:
        """Returns whether the key is new. If it is not, it keeps its number."""
        if key in self._plain:
            return False
        if self._room > 0:
            self._plain[key], self._room = number, self._room - 100 - len(key)
            return True
        bucket, mark, known = self._find(key)
        if known is None:
            self._buckets[bucket] = self._buckets.get(bucket, b"") + mark + number.to_bytes(8)
        return known is None
