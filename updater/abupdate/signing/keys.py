"""Ed25519 keys, and signatures of a bundle's header or a channel's index."""

import hashlib
import os
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Protocol

from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from abupdate.errors import Code, Error

# Where a release keeps the keys that the next one may be signed with.
TRUSTED_FOLDER = "usr/lib/abupdate/keys"

PrivateKey = Ed25519PrivateKey
Signatures = Mapping[bytes, bytes]  # by raw public key

# Keeps a signature from being valid for any other kind of document.
_CONTEXT = b"abupdate bundle header\0"
_PEM = serialization.Encoding.PEM


class Signer(Protocol):
    """A private key, wherever it is kept."""

    def public_key(self) -> Ed25519PublicKey: ...

    def sign(self, data: bytes) -> bytes: ...


class Untrusted(Error):
    code = Code.UNTRUSTED

    signers: Collection[bytes] = ()


def fingerprint(public: bytes) -> str:
    return hashlib.sha256(public).hexdigest()[:16]


def raw(key: Ed25519PublicKey) -> bytes:
    return key.public_bytes(serialization.Encoding.Raw, serialization.PublicFormat.Raw)


def public_of(key: Signer) -> bytes:
    return raw(key.public_key())


def encode_public(public: bytes) -> bytes:
    key = Ed25519PublicKey.from_public_bytes(public)
    return key.public_bytes(_PEM, serialization.PublicFormat.SubjectPublicKeyInfo)


def public_pem(key: Signer) -> bytes:
    return encode_public(public_of(key))


def generate(path: Path) -> PrivateKey:
    """Writes a new private key to `path`, and its public half beside it."""
    key = Ed25519PrivateKey.generate()
    private = key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    files = ((path, private, 0o600), (Path(f"{path}.pub"), public_pem(key), 0o644))
    for name, _, _ in files:
        if os.path.lexists(name):
            raise Error(
                f"{name} exists already",
                hint="Keys are never overwritten; choose another name.",
                code=Code.ALREADY_EXISTS,
            )
    for name, data, mode in files:
        with open(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
    return key


def _read_pem(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(65536)
    except FileNotFoundError:
        raise Error(
            f"there is no key {path}", hint="Check the path, or run 'abupdate keygen'.", code=Code.NOT_FOUND
        ) from None


def load_private(path: Path) -> PrivateKey:
    return decode_private(str(path), _read_pem(path))


def load_public(path: Path) -> bytes:
    return raw(decode_public(str(path), _read_pem(path)))


def decode_private(name: str, pem: bytes) -> PrivateKey:
    if b"PUBLIC KEY" in pem:
        raise Error(
            f"{name} is a public key",
            hint="Signing needs the private one, the file without .pub.",
            code=Code.BAD_KEY,
        )
    try:
        key = serialization.load_pem_private_key(pem, password=None)
    except TypeError:
        raise Error(
            f"{name} is encrypted", hint="Decrypt it with 'openssl pkey'.", code=Code.BAD_KEY
        ) from None
    except (ValueError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, Ed25519PrivateKey):
        raise Error(
            f"{name} is not an Ed25519 private key in PEM",
            hint="Make one with 'abupdate keygen'.",
            code=Code.BAD_KEY,
        )
    return key


def decode_public(name: str, pem: bytes) -> Ed25519PublicKey:
    if b"PRIVATE KEY" in pem:
        raise Error(
            f"{name} is a private key",
            hint="Give the public one, the file that ends in .pub.",
            code=Code.BAD_KEY,
        )
    try:
        key = serialization.load_pem_public_key(pem)
    except (ValueError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, Ed25519PublicKey):
        raise Error(
            f"{name} is not an Ed25519 public key in PEM",
            hint="Make one with 'abupdate keygen'.",
            code=Code.BAD_KEY,
        )
    return key


def trusted_by(tree: Path) -> set[bytes]:
    return {load_public(path) for path in (tree / TRUSTED_FOLDER).glob("*.pub")}


def sign(data: bytes, keys: Iterable[Signer], context: bytes = _CONTEXT) -> dict[bytes, bytes]:
    return {public_of(key): key.sign(context + data) for key in keys}


def all_valid(data: bytes, signatures: Signatures, context: bytes = _CONTEXT) -> bool:
    try:
        for public, signature in signatures.items():
            Ed25519PublicKey.from_public_bytes(public).verify(signature, context + data)
    except (InvalidSignature, ValueError):
        return False
    return True


def check_trusted(name: str, signatures: Signatures, trusted: Collection[bytes], *, hint: str = "") -> None:
    if not any(public in trusted for public in signatures):
        signed = f"signed by {', '.join(map(fingerprint, signatures))}" if signatures else "not signed"
        known = ", ".join(sorted(map(fingerprint, trusted))) or "none"
        refusal = Untrusted(
            f"{name} has no trusted signature: it is {signed}; trusted keys: {known}",
            hint=hint or "Add a signature by a trusted key with 'abupdate sign'.",
        )
        refusal.signers = list(signatures)
        raise refusal
