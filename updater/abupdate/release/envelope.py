"""The front of a bundle: its header, and the signatures of that header."""

import shutil
import struct
from collections.abc import Collection
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

from abupdate import durable
from abupdate.errors import Code, Error
from abupdate.release.manifest import check_format
from abupdate.release.source import FileSource, Source
from abupdate.signing import keys

FORMAT = 1
MAGIC = b"ABUPDATE"
MAX_HEADER = 64 * 1024
MAX_SIGNATURES = 16

_PREAMBLE = struct.Struct("<8sIII")  # magic, format, header size, number of signatures
_SIGNATURE = struct.Struct("32s64s")
# Enough for a usual envelope, so that it costs one request.
_FIRST_READ = 2048


@dataclass(frozen=True)
class Envelope:
    header: bytes
    signatures: keys.Signatures

    def encode(self) -> bytes:
        if len(self.signatures) > MAX_SIGNATURES:
            raise Error(f"a bundle may carry at most {MAX_SIGNATURES} signatures", code=Code.INVALID_ARGUMENT)
        preamble = _PREAMBLE.pack(MAGIC, FORMAT, len(self.header), len(self.signatures))
        return preamble + self.header + b"".join(_SIGNATURE.pack(*pair) for pair in self.signatures.items())


def damaged(source: Source, what: str) -> Error:
    return Error(
        f"{source.name} is damaged: {what}", hint="Copy or upload the bundle again.", code=Code.BAD_BUNDLE
    )


def _resembles(start: bytes) -> str:
    if not start:
        return "it is empty"
    if start.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"<"):
        return "it looks like a web page"
    if start[510:512] == b"\x55\xaa":
        return "it looks like a disk image"
    if start.startswith((b"\xfd7zXZ", b"\x28\xb5\x2f\xfd", b"\x1f\x8b", b"PK\3\4")):
        return "it looks like a compressed image or an archive"
    return f"it does not start with {MAGIC.decode()}"


def read(source: Source, trusted: Collection[bytes] | None) -> Envelope:
    """Checks every signature, and that one is by a trusted key, unless `trusted` is None."""
    data = source.read(0, _FIRST_READ)
    if not data.startswith(MAGIC):
        raise Error(
            f"{source.name} is not a bundle: {_resembles(data)}",
            hint="Give a release's .abu file.",
            code=Code.BAD_BUNDLE,
        )
    if len(data) < _PREAMBLE.size:
        raise damaged(source, "it is cut short")
    _, found, header_size, count = _PREAMBLE.unpack_from(data)
    check_format(source.name, found, FORMAT)
    if header_size > MAX_HEADER or count > MAX_SIGNATURES:
        raise damaged(source, "its header is too large")
    header_end = _PREAMBLE.size + header_size
    end = header_end + count * _SIGNATURE.size
    if end > len(data):
        data += source.read(len(data), end - len(data))
    if end > len(data):
        raise damaged(source, "it is cut short")
    envelope = Envelope(data[_PREAMBLE.size : header_end], dict(_SIGNATURE.iter_unpack(data[header_end:end])))
    if len(envelope.signatures) != count or not keys.all_valid(envelope.header, envelope.signatures):
        raise damaged(source, "a signature does not match its header")
    if trusted is not None:
        keys.check_trusted(source.name, envelope.signatures, trusted)
    return envelope


def _of_file(path: Path) -> Envelope:
    with closing(FileSource(path)) as source:
        return read(source, None)


def add_signature(path: Path, key: keys.Signer) -> None:
    seen = _of_file(path)
    signature = keys.sign(seen.header, [key])
    if signature.items() <= seen.signatures.items():
        return
    with durable.replacing(path) as file, path.open("rb") as body:
        old = _of_file(path)  # until now, another command could replace it
        if old.header != seen.header:
            raise Error(f"{path} was replaced while it was signed", hint="Sign it again.", code=Code.BUSY)
        file.write(replace(old, signatures={**old.signatures, **signature}).encode())
        body.seek(len(old.encode()))
        shutil.copyfileobj(body, file)
        shutil.copymode(path, file.name)
