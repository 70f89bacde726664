"""Signatures in SSH's format, against OpenSSH."""

from cryptography.hazmat.primitives.serialization import load_ssh_private_key

from abupdate.signing import keys, ssh
from cards import sh
from trees import put


def test_ssh_keygen_accepts_a_signature_and_agrees_on_the_key(tmp_path):
    sh("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-C", "", "-f", tmp_path / "key")
    key = load_ssh_private_key((tmp_path / "key").read_bytes(), None)
    line = ssh.public_line(keys.public_of(key))
    assert line == (tmp_path / "key.pub").read_text().strip()
    signature = put(tmp_path, "signature", ssh.sign(b"facts", key, b"space"))
    signers = put(tmp_path, "signers", f"device {line}")
    said = sh(
        "ssh-keygen",
        "-Y",
        "verify",
        "-f",
        signers,
        "-I",
        "device",
        "-n",
        "space",
        "-s",
        signature,
        input=b"facts",
    )
    assert ssh.fingerprint(keys.public_of(key)) in said.stdout.decode()
