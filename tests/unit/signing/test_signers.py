"""Signing with a key that is not in a file."""

import base64
import os
import shlex

import pytest

from trees import put

# OpenSSL stands for the HSM's own tool.
SIGNER = """#!/bin/sh
case $2 in
public) openssl pkey -in "$1" -pubout ;;
sign) cat >"$1.input" && openssl pkeyutl -sign -rawin -inkey "$1" -in "$1.input" | ${FILTER:-cat} ;;
esac
"""


@pytest.fixture
def bundle(cli, tmp_path, key_file):
    """Returns the bundle's bytes, or the error."""
    put(tmp_path, "tree/app", "text")
    put(tmp_path, "my key", key_file.read_bytes())
    put(tmp_path, "signer", SIGNER, 0o755)

    def make(key, status=0, **variables):
        command = [*shlex.split("bundle tree -o a.abu --version 1 --compatible box --key"), key]
        result = cli(*command, cwd=tmp_path, env={**os.environ, **variables}, status=status)
        assert (tmp_path / "a.abu").exists() != bool(status)
        return result.stderr if status else (tmp_path / "a.abu").read_bytes()

    return make


@pytest.mark.parametrize(
    "stored",
    [
        lambda pem: pem,
        lambda pem: pem.replace("\n", "\r\n"),
        lambda pem: pem.replace("\n", " "),
        lambda pem: pem.replace("\n", "\\n"),
        lambda pem: base64.encodebytes(pem.encode()).decode(),
    ],
    ids=["as it is", "CRLF", "joined", "escaped", "Base64"],
)
def test_a_secret_signs_as_its_file_does(bundle, key_file, stored):
    assert bundle("env:SECRET", SECRET=stored(key_file.read_text())) == bundle("my key")


@pytest.mark.parametrize("encoder", ["cat", "base64"])
def test_a_command_signs_as_the_file_does(bundle, encoder):
    assert bundle("exec:./signer 'my key'", FILTER=encoder) == bundle("my key")


@pytest.mark.parametrize(
    ("key", "cause"),
    [
        ("env:UNSET", "empty or not set"),
        ("env:JUNK", "not an Ed25519 private key"),
        ("exec:", "not followed by a command"),
        ("exec:./signer 'my key", "close any quotes"),
        ("exec:./missing", "No such file"),
        ("exec:false", "failed at 'public'"),
        ("exec:echo", "not an Ed25519 public key"),
        ("exec:./signer 'my key'", "a signature that its public key refuses"),
    ],
)
def test_a_key_that_cannot_sign_leaves_no_bundle(bundle, key, cause):
    assert cause in bundle(key, status=1, JUNK="a word", FILTER="head -c 63")


@pytest.mark.parametrize("prefix", ["", "env:", "exec:"])
@pytest.mark.parametrize("encode", [bytes, base64.b64encode])
def test_a_key_given_in_place_of_its_name_is_not_shown(cli, tmp_path, key_file, prefix, encode):
    pem = key_file.read_bytes()
    given = encode(pem).decode()
    error = cli("sign", "a.abu", f"--key={prefix}{given}", cwd=tmp_path, status=1).stderr
    assert "the key itself is on the command line" in error
    assert given[40:60] not in error
