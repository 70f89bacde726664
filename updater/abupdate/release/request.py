"""A request to one device, the file beside the channel in which requests wait, and the answer to one.

Each is signed, and its content is in a sealed box of libsodium's, to the reader's Ed25519 key.
"""

import base64
import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from enum import StrEnum
from typing import Any, NamedTuple

from abupdate.errors import Code, Error
from abupdate.release import report
from abupdate.signing import keys, ssh
from abupdate.signing.sealing import seal, unseal

FORMAT = 1
SUFFIX = ".req"
MAX_SIZE = 256 * 1024  # of the file
MAX_REQUESTS = 4  # in it
MAX_ANSWER = 1024**2  # of its content
LONGEST_SHELL = 86400  # seconds
ANSWER_NAME = re.compile(r"[0-9a-f]{32}\.[0-9a-f]{16}\.answer")

_FIRST_LINE = f"abupdate-requests {FORMAT}\n".encode()
_ANSWER_LINE = f"abupdate-answer {FORMAT} ".encode()
_CONTEXT, _ANSWER_NAMESPACE = b"abupdate request\0", b"abupdate-answer"
# Each of these becomes an argument of ssh's.
_TUNNEL = {
    "user": r"[A-Za-z_][\w.-]{0,63}",
    "host": r"[A-Za-z0-9][\w.-]{0,252}|[0-9a-fA-F:]{2,39}",
    "host_key": r"(ssh|ecdsa)-[\w-]{1,40} [A-Za-z0-9+/=]{40,2000}",
}


class Kind(StrEnum):
    LOGS = "logs"
    SECRET = "secret"
    SHELL = "shell"


class Tunnel(NamedTuple):
    user: str
    host: str
    port: int
    host_key: str
    listen: int  # on that host's loopback
    seconds: int

    def is_valid(self) -> bool:
        numbers = (self.port, 65535), (self.listen, 65535), (self.seconds, LONGEST_SHELL)
        texts = (re.fullmatch(form, str(getattr(self, name)), re.A) for name, form in _TUNNEL.items())
        return all(texts) and all(type(value) is int and 0 < value <= most for value, most in numbers)


class Request(NamedTuple):
    """Its signature has been verified, but not whether its signer may ask."""

    signer: bytes
    device: bytes  # its host key
    counter: int  # rises with each request of this signer's to this device
    kind: str
    sealed: bytes
    line: bytes

    @property
    def id(self) -> str:
        return id_of(self.signer, self.counter)

    def content(self, key: keys.PrivateKey) -> dict[str, Any]:
        """Raises ValueError. It names its signer and its counter, so nobody else can send the same box."""
        values = json.loads(unseal(self.sealed, key))
        if not isinstance(values, dict) or values.pop("id", None) != self.id:
            raise ValueError("its content belongs to another request")
        return values


def id_of(signer: bytes, counter: int) -> str:
    return f"{keys.fingerprint(signer)}-{counter}"


def make(key: keys.Signer, device: bytes, counter: int, kind: Kind, content: Mapping[str, Any]) -> Request:
    signer = keys.public_of(key)
    sealed = seal(json.dumps({**content, "id": id_of(signer, counter)}).encode(), device)
    values = {
        "device": device.hex(),
        "counter": counter,
        "kind": kind,
        "sealed": base64.b64encode(sealed).decode(),
    }
    body = json.dumps(values, separators=(",", ":")).encode()
    line = f"{signer.hex()} {keys.sign(body, [key], _CONTEXT)[signer].hex()} ".encode() + body
    return Request(signer, device, counter, kind, sealed, line)


def _request(line: bytes) -> Request | None:
    with suppress(ValueError, KeyError, TypeError, RecursionError):
        first, second, body = line.split(b" ", 2)
        if keys.all_valid(
            body, {(signer := bytes.fromhex(first.decode())): bytes.fromhex(second.decode())}, _CONTEXT
        ):
            values = json.loads(body)
            counter, kind = values["counter"], values["kind"]
            if type(counter) is int and 0 < counter < 2**53 and re.fullmatch("[a-z-]{1,20}", kind):
                sealed = base64.b64decode(values["sealed"])
                return Request(signer, bytes.fromhex(values["device"]), counter, kind, sealed, line)
    return None


def name_for(device: bytes) -> str:
    """Short, since a device asks for it at each check."""
    return keys.fingerprint(device) + SUFFIX


def encode(requests: Iterable[Request]) -> bytes:
    return _FIRST_LINE + b"".join(request.line + b"\n" for request in requests)


def decode(data: bytes, device: bytes) -> list[Request]:
    """Those for this device, in the order of their counters. One that is damaged spoils no other."""
    if not data.startswith(_FIRST_LINE) or len(data) > MAX_SIZE:
        raise Error("the file of requests is damaged, or needs a newer abupdate", code=Code.BAD_ANSWER)
    found = map(_request, data.splitlines()[1 : MAX_REQUESTS + 1])
    return sorted((one for one in found if one and one.device == device), key=lambda one: one.counter)


def answer_name(device: bytes, asker: bytes) -> str:
    return f"{report.name_for(device).removesuffix(report.SUFFIX)}.{keys.fingerprint(asker)}.answer"


def encode_answer(request: Request, data: bytes, key: keys.Signer) -> bytes:
    body = _ANSWER_LINE + f"{request.id}\n".encode() + seal(data, request.signer)
    return body + ssh.sign(body, key, _ANSWER_NAMESPACE)


def decode_answer(data: bytes, device: bytes, key: keys.PrivateKey) -> tuple[str, bytes]:
    """The request's ID, and the content. Raises ValueError. Any login can write in any device's place."""
    body, mark, signature = data.rpartition(ssh.BEGIN)
    if (
        not body.startswith(_ANSWER_LINE)
        or ssh.signer_of(body, mark + signature, _ANSWER_NAMESPACE) != device
    ):
        raise ValueError("that device has not signed it")
    name, _, sealed = body.removeprefix(_ANSWER_LINE).partition(b"\n")
    return name.decode(), unseal(sealed, key)
