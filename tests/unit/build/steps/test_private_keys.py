"""No private key gets into a release by accident. Each key here is made as the test runs."""

import base64
import hashlib
import json
import os
import textwrap

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa
from cryptography.hazmat.primitives.serialization import Encoding, PrivateFormat, pkcs12

from abupdate.build.project import public_files
from abupdate.build.steps import private_keys
from abupdate.errors import Error
from abupdate.signing import keys
from trees import put

PLAIN = serialization.NoEncryption()
LOCKED = serialization.BestAvailableEncryption(b"password")
ED, EC = ed25519.Ed25519PrivateKey.generate(), ec.generate_private_key(ec.SECP256R1())
PEM = ED.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, PLAIN).decode()
RSA = rsa.generate_private_key(65537, 2048)

SIGNING = {
    "pem": PEM,
    "der": ED.private_bytes(Encoding.DER, PrivateFormat.PKCS8, PLAIN),
    "openssh": ED.private_bytes(Encoding.PEM, PrivateFormat.OpenSSH, PLAIN),
    "json": json.dumps({"private_key": PEM}),
    "yaml with CRLF": "key: |\n" + textwrap.indent(PEM, "  ").replace("\n", "\r\n"),
    "bare in .env": f"KEY={PEM.split()[3]}\n",
    "in a program": bytes(100_000) + PEM.encode(),
}
OTHERS = {
    "rsa": RSA.private_bytes(Encoding.PEM, PrivateFormat.TraditionalOpenSSL, PLAIN),
    "rsa in der": RSA.private_bytes(Encoding.DER, PrivateFormat.TraditionalOpenSSL, PLAIN),
    "encrypted": EC.private_bytes(Encoding.PEM, PrivateFormat.TraditionalOpenSSL, LOCKED),
    "pkcs12": pkcs12.serialize_key_and_certificates(b"", EC, None, None, LOCKED),
    "dropbear": b"\0\0\0\x0bssh-ed25519\0\0\0\x40" + os.urandom(64),
    "wireguard": b"[Interface]\nPrivateKey = " + base64.b64encode(os.urandom(32)),
    "age": "AGE-SECRET-KEY-1" + "Q" * 58,
}


@pytest.mark.parametrize("form", SIGNING)
@pytest.mark.parametrize("role", ["trusted", "signer"])
def test_a_key_that_signs_updates_fails_even_if_it_is_named(tmp_path, form, role):
    put(tmp_path, "opt/node_modules/x", SIGNING[form])
    put(tmp_path, public_files.FILE, "/opt/node_modules/x")
    private_keys.check(tmp_path)
    if role == "trusted":
        put(tmp_path, f"{keys.TRUSTED_FOLDER}/a.pub", keys.public_pem(ED))
    with pytest.raises(Error, match=f"/opt/node_modules/x holds .* {keys.fingerprint(keys.public_of(ED))}"):
        private_keys.check(tmp_path, [keys.public_of(ED)] if role == "signer" else [])


@pytest.mark.parametrize("form", [*SIGNING, *OTHERS])
def test_any_other_key_fails_until_the_file_itself_is_named(tmp_path, form):
    put(tmp_path, "usr/share/factory/var/lib/app/tls", (SIGNING | OTHERS)[form])
    put(tmp_path, public_files.FILE, "/var/lib/app\n/var/*")
    with pytest.raises(Error, match=r"^/var/lib/app/tls holds a private key") as raised:
        private_keys.check(tmp_path)
    assert public_files.FILE in raised.value.hint
    put(tmp_path, public_files.FILE, "\ufeff# for the demo\r\n/var/**/tls\r\n")
    private_keys.check(tmp_path)


def test_random_bytes_count_by_their_name_and_mode(tmp_path):
    put(tmp_path, "etc/open.key", os.urandom(128))
    put(tmp_path, "etc/public.key", keys.public_pem(ED), 0o600)
    private_keys.check(tmp_path)
    put(tmp_path, "etc/munge/munge.key", os.urandom(128), 0o600)
    with pytest.raises(Error, match=r"munge\.key"):
        private_keys.check(tmp_path)


def test_what_only_speaks_of_keys_passes(tmp_path):
    begin, _, end = PEM.splitlines()
    put(tmp_path, "ssh.py", f'START = b"{begin}"\n{"# a comment" * 9}\nEND = b"{end}"\n')
    put(tmp_path, "README", f"{begin}\n{'... your key here ' * 5}\n{end}\nPrivateKey = <yours>")
    put(tmp_path, "empty", "")
    (tmp_path / "link").symlink_to("/nowhere")
    os.mkfifo(tmp_path / "fifo")
    private_keys.check(tmp_path)


@pytest.mark.parametrize("root", [".", "usr/lib/containers/storage/overlay/1/diff"])
def test_debians_test_data_passes_but_not_once_it_is_changed_or_the_projects_own(tmp_path, root):
    put(tmp_path / root, "usr/share/lib/test.pem", PEM)
    line = f"{hashlib.md5(PEM.encode()).hexdigest()}  usr/share/lib/test.pem\n"
    put(tmp_path / root, "var/lib/dpkg/info/lib:arm64.md5sums", line)
    private_keys.check(tmp_path)
    with pytest.raises(Error, match=r"test\.pem"):
        private_keys.check(tmp_path, own_packages=["lib"])
    put(tmp_path / root, "usr/share/lib/test.pem", OTHERS["rsa"])
    with pytest.raises(Error, match=r"test\.pem"):
        private_keys.check(tmp_path)


def test_a_python_packages_test_data_passes_if_it_came_from_an_index(tmp_path):
    site = tmp_path / "opt/venv/lib/python3.13/site-packages"
    put(site, "lib/test.py", PEM)
    put(site, "lib/__pycache__/test.cpython-313.pyc", b"\0" + PEM.encode())
    digest = base64.urlsafe_b64encode(hashlib.sha256(PEM.encode()).digest()).decode().rstrip("=")
    put(site, "lib-1.dist-info/RECORD", f"lib/test.py,sha256={digest},119\r\nlib-1.dist-info/RECORD,,\r\n")
    private_keys.check(tmp_path)
    put(site, "lib-1.dist-info/direct_url.json", "{}")
    with pytest.raises(Error, match="holds a private key"):
        private_keys.check(tmp_path)
