"""Ed25519 signatures in SSH's format, which `ssh-keygen -Y` checks. A device signs with its host key."""

import base64
import hashlib

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from abupdate.signing import keys

BEGIN, _END = b"-----BEGIN SSH SIGNATURE-----\n", b"-----END SSH SIGNATURE-----\n"
_MAGIC, _KIND, _HASH = b"SSHSIG", b"ssh-ed25519", b"sha512"
_KEY_AT = len(_MAGIC) + 4 * 4 + len(_KIND)  # after the version and three lengths


def _strings(*parts: bytes) -> bytes:
    return b"".join(len(part).to_bytes(4) + part for part in parts)


def _signed(data: bytes, namespace: bytes) -> bytes:
    return _MAGIC + _strings(namespace, b"", _HASH, hashlib.sha512(data).digest())


def _armoured(public: bytes, namespace: bytes, signature: bytes) -> bytes:
    fields = _strings(_strings(_KIND, public), namespace, b"", _HASH, _strings(_KIND, signature))
    return BEGIN + base64.encodebytes(_MAGIC + (1).to_bytes(4) + fields) + _END


def sign(data: bytes, key: keys.Signer, namespace: bytes) -> bytes:
    return _armoured(keys.public_of(key), namespace, key.sign(_signed(data, namespace)))


def signer_of(data: bytes, armoured: bytes, namespace: bytes) -> bytes:
    """Returns the raw public key. Raises ValueError unless the signature is valid, and laid out as ours."""
    blob = base64.b64decode(armoured.removeprefix(BEGIN).removesuffix(_END))
    public, signature = blob[_KEY_AT : _KEY_AT + 32], blob[-64:]
    if armoured != _armoured(public, namespace, signature):
        raise ValueError("it has no signature of the right kind")
    try:
        Ed25519PublicKey.from_public_bytes(public).verify(signature, _signed(data, namespace))
    except InvalidSignature:
        raise ValueError("its signature does not match") from None
    return public


def public_line(public: bytes) -> str:
    """As in a .pub file, and in the ledger."""
    return f"{_KIND.decode()} {base64.b64encode(_strings(_KIND, public)).decode()}"


def fingerprint(public: bytes) -> str:
    return f"SHA256:{base64.b64encode(hashlib.sha256(_strings(_KIND, public)).digest()).decode().rstrip('=')}"
