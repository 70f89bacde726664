"""How fast the candidate hashes are, on chunks."""

import hashlib
import json
import os
import socket
import sys
import time
from collections.abc import Callable
from contextlib import suppress

from abupdate.process import run
from abupdate.tree.listing import CHUNK_SIZE
from benchmark.meter import Figures

# Has OpenSSL ignore the SHA instructions, which the Pi 3, Zero 2 and 4 lack.
_PLAIN_CPU = {"OPENSSL_ia32cap": ":~0x20000000", "OPENSSL_armcap": "1"}


def _speed(digest: Callable[[bytes], object]) -> float:
    data, best = os.urandom(CHUNK_SIZE), 0.0
    for _ in range(5):
        start = time.perf_counter()
        for _ in range(200):
            digest(data)
        best = max(best, 200 * len(data) / (time.perf_counter() - start))
    return best


def _in_kernel(name: str) -> float:
    with socket.socket(socket.AF_ALG, socket.SOCK_SEQPACKET) as algorithm:
        algorithm.bind(("hash", name))
        with algorithm.accept()[0] as hasher:

            def digest(data: bytes) -> bytes:
                hasher.sendall(data)
                return hasher.recv(32)

            return _speed(digest)


def measure() -> Figures:
    """Bytes a second. AF_ALG is left out where the kernel does not offer it."""
    environment = {**_PLAIN_CPU, "PYTHONPATH": os.environ["PYTHONPATH"], "PYTHONDONTWRITEBYTECODE": "1"}
    speeds = {
        "SHA-256": _speed(lambda data: hashlib.sha256(data).digest()),
        "SHA-256 without SHA instructions": json.loads(
            run(sys.executable, "-m", __name__, environment=environment).stdout
        ),
        "BLAKE2b": _speed(lambda data: hashlib.blake2b(data, digest_size=32).digest()),
    }
    for label, name in (("SHA-256", "sha256"), ("BLAKE2b", "blake2b-256")):
        with suppress(OSError):
            speeds[f"{label} through AF_ALG"] = _in_kernel(name)
    return speeds


if __name__ == "__main__":
    print(_speed(lambda data: hashlib.sha256(data).digest()))
