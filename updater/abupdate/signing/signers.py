"""Where a signing key comes from: a file, a secret in the environment, or a program in front of an HSM."""

import base64
import binascii
import os
import re
import shlex
import subprocess
from contextlib import suppress
from pathlib import Path

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from abupdate import log
from abupdate.errors import Code, Error
from abupdate.signing import keys

_SIGNATURE_SIZE = 64


def load(key: str | Path) -> keys.Signer:
    """`key` is a path, env:NAME or exec:COMMAND."""
    kind, _, rest = os.fspath(key).partition(":")
    if _as_pem(rest) or _as_pem(os.fspath(key)):
        # Any other error would show it.
        hint = "Put it in a variable, and write env:NAME, without a $."
        raise Error("the key itself is on the command line", hint=hint, code=Code.BAD_KEY)
    if kind == "env":
        if not (secret := os.environ.get(rest)):
            hint = "sudo passes it on only with --preserve-env=NAME."
            raise Error(
                f"the variable {rest}, which should hold the key, is empty or not set",
                hint=hint,
                code=Code.BAD_KEY,
            )
        return keys.decode_private(f"the variable {rest}", _as_pem(secret))
    if kind == "exec":
        return _Program(rest)
    return keys.load_private(Path(key))


def is_signing_key(text: str) -> bool:
    with suppress(Error):
        return bool(keys.decode_private("", _as_pem(text)))
    return False


def _as_pem(secret: str) -> bytes:
    """CI systems join a secret's lines, or write their ends as \\n. Some take only Base64."""
    data = os.fsencode(secret)
    if b"-----" not in data:
        data = _from_base64(data)
    if not (match := re.search(rb"(-----BEGIN[A-Z ]+-----)(.*)(-----END[A-Z ]+-----)", data, re.DOTALL)):
        return b""
    return b"\n".join([match[1], re.sub(rb"\s|\\[rn]", b"", match[2]), match[3]])


def _from_base64(data: bytes) -> bytes:
    try:
        return base64.b64decode(data)
    except binascii.Error:
        return b""


class _Program:
    """'COMMAND public' prints the public key in PEM. 'COMMAND sign' signs its standard input."""

    def __init__(self, command: str) -> None:
        try:
            self._command = shlex.split(command)
        except ValueError:
            self._command = []
        if not self._command:
            raise Error(
                "exec: is not followed by a command",
                hint="Write exec:PROGRAM, and close any quotes.",
                code=Code.INVALID_ARGUMENT,
            )
        self._name = f"the signing command {self._command[0]}"
        self._public = keys.decode_public(f"the answer of {self._name}", self._ask("public", b""))

    def _ask(self, verb: str, data: bytes) -> bytes:
        log.program([self._command[0], "...", verb])  # its own arguments may hold a PIN
        try:
            # It keeps the environment and standard error, for its PIN and its own messages.
            result = subprocess.run([*self._command, verb], input=data, stdout=subprocess.PIPE)
        except OSError as error:
            hint = "Check its path, its execute bit and its #! line."
            raise Error(
                f"cannot run {self._name}: {error.strerror}", hint=hint, code=Code.SIGNER_FAILED
            ) from None
        if result.returncode:
            raise Error(
                f"{self._name} failed at '{verb}', with exit status {result.returncode}",
                code=Code.SIGNER_FAILED,
            )
        return result.stdout

    def public_key(self) -> Ed25519PublicKey:
        return self._public

    def sign(self, data: bytes) -> bytes:
        answer = self._ask("sign", data)
        signature = answer if len(answer) == _SIGNATURE_SIZE else _from_base64(answer)
        try:
            self._public.verify(signature, data)
        except InvalidSignature:
            hint = "It must print a pure Ed25519 signature of its standard input: 64 bytes, raw or in Base64."
            raise Error(
                f"{self._name} gave a signature that its public key refuses",
                hint=hint,
                code=Code.SIGNER_FAILED,
            ) from None
        return signature
