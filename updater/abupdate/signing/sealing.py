"""Encrypting to an Ed25519 key, with libsodium's sealed boxes."""

from cryptography.hazmat.primitives import serialization

from abupdate.signing import keys


def seal(data: bytes, reader: bytes) -> bytes:
    from nacl.public import SealedBox  # a device has it only with the profile requests
    from nacl.signing import VerifyKey

    return SealedBox(VerifyKey(reader).to_curve25519_public_key()).encrypt(data)


def unseal(data: bytes, key: keys.PrivateKey) -> bytes:
    """Raises ValueError."""
    from nacl.exceptions import CryptoError
    from nacl.public import SealedBox
    from nacl.signing import SigningKey

    seed = key.private_bytes(
        serialization.Encoding.Raw, serialization.PrivateFormat.Raw, serialization.NoEncryption()
    )
    try:
        return SealedBox(SigningKey(seed).to_curve25519_private_key()).decrypt(data)
    except CryptoError:
        raise ValueError("it cannot be decrypted") from None
