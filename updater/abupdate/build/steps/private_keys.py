"""Keeping private keys out of a release. Anyone with the bundle could read them.

This catches slips. It does not look into archives or compressed files.
"""

import base64
import mmap
import os
import re
import stat
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization

from abupdate.build.project import findings, public_files
from abupdate.build.project.discarded import PACKAGE_KEYS, SNAKEOIL_CERTIFICATE
from abupdate.build.project.findings import Finding
from abupdate.build.steps.packaged import Packaged
from abupdate.disk.initrd import FACTORY
from abupdate.errors import printable
from abupdate.signing import keys

_PEM_MARK = b"PRIVATE KEY"
# The body tells a key from a program that only knows the format. It may be quoted, indented or escaped.
_PEM = re.compile(rb"PRIVATE KEY(?: BLOCK)?-----([^\0]{60,16000}?)-----END [A-Z0-9 ]*PRIVATE KEY")
_BODY = re.compile(rb"[A-Za-z0-9+/]{60}")
_NOT_BASE64 = re.compile(rb"\\+[rn]|[^A-Za-z0-9+/]")
# Other forms in text, each by a word that is quick to look for.
_TEXTS = {
    b"MC4CAQAwBQYDK2VwBCIEI": re.compile(rb"MC4CAQAwBQYDK2VwBCIEI[A-Za-z0-9+/]{43}"),  # Ed25519, bare
    b"AGE-SECRET-KEY-1": re.compile(rb"AGE-SECRET-KEY-1[A-Z0-9]{58}"),
    b"rivate": re.compile(  # WireGuard, PuTTY
        rb"(?:PrivateKey|private-key) *= *[A-Za-z0-9+/]{43}=|Private-Lines: \d+\s+[A-Za-z0-9+/]{40}"
    ),
    b"pri_exp=0x": re.compile(rb"pri_exp=0x\w\w,"),  # xrdp
}
_SMALL = 64 * 1024  # a larger file is searched only for PEM
_DER = re.compile(rb"\x30(?:[\0-\x7f]|\x81.|\x82..)\x02\x01[\0\x01]", re.S)
_PKCS12 = re.compile(
    rb"\x30(?:\x80|\x82..)\x02\x01\x03\x30.{1,3}\x06\x09\x2a\x86\x48\x86\xf7\x0d\x01\x07", re.S
)
_DROPBEAR = re.compile(rb"\0\0\0.(?:ssh-(?:rsa|dss|ed25519)|ecdsa-sha2-nistp\d+)\0\0", re.S)
PACKAGE_KEY_LIST = "usr/lib/abupdate/package-keys"  # for abupdate-package-keys.service


def _is_der(data: bytes) -> bool:
    with suppress(ValueError, TypeError, UnsupportedAlgorithm):
        return bool(_DER.match(data) and serialization.load_der_private_key(data, None))
    return False


def _decoded(text: bytes) -> bytes:
    text = _NOT_BASE64.sub(b"", text)
    return base64.b64decode(text[: len(text) // 4 * 4])


def _in_pem(data: bytes | mmap.mmap) -> Iterator[bytes]:
    at = -1
    while (at := data.find(_PEM_MARK, at + 1)) >= 0:
        if (match := _PEM.match(data, at)) and _BODY.search(match[1]):
            yield _decoded(match[1])


def keys_in(path: str | Path) -> list[bytes]:
    """The private keys in a regular file, with any base64 undone."""
    with open(path, "rb", buffering=0) as file:
        if (status := os.fstat(file.fileno())).st_size > _SMALL:
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped:
                return list(_in_pem(mapped))
        data = file.readall()
    found = list(_in_pem(data))
    found += [_decoded(key) for word, form in _TEXTS.items() if word in data for key in form.findall(data)]
    # Random bytes, such as MUNGE's key, show what they are only by their name and their mode.
    is_hidden = os.fspath(path).endswith(".key") and not status.st_mode & stat.S_IROTH
    is_binary_key = _is_der(data) or _PKCS12.match(data) or _DROPBEAR.match(data)
    if is_binary_key or (is_hidden and data and b"PUBLIC KEY" not in data):
        found.append(data)
    return found


def _public_halves(key: bytes) -> Iterator[bytes]:
    """Of an Ed25519 key, whose 32 bytes follow one of these in PKCS #8 and in OpenSSH's format."""
    for seed in re.findall(rb"(?:\x04\x22\x04\x20|\0\0\0\x40)(.{32})", key, re.S):
        yield keys.public_of(keys.PrivateKey.from_private_bytes(seed))


def _files(folder: str) -> Iterator[str]:
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.is_dir(follow_symlinks=False):
                yield from _files(entry.path)
            elif entry.is_file(follow_symlinks=False):
                yield entry.path


def _is_published(path: Path, tree: Path, packaged: Packaged) -> bool:
    """Test data and examples, which the whole world has already."""
    if path.parent.name == "__pycache__":
        source = path.parent.with_name(f"{path.name.partition('.')[0]}.py")
        return source.is_file() and packaged.has(source)
    return "node_modules" in path.relative_to(tree).parts or packaged.has(path)


def unnamed(place: str) -> Finding:
    return Finding(
        printable(f"{place} holds a private key, which anyone with the bundle could read"),
        "Take it out, as with RemoveFiles=, and make or provision one on each device. "
        f"If it is no secret, name it in /{public_files.FILE}.",
    )


def check(tree: Path, signers: Collection[bytes] = (), *, own_packages: Collection[str] = ()) -> None:
    """Fails on a private key that the tree does not name, and always on one that could sign an update.

    `signers` are the public keys that sign the bundle. `own_packages` are the project's own .deb files.
    """
    powerful = {*signers, *keys.trusted_by(tree)}
    named, packaged = public_files.read(tree / public_files.FILE), Packaged(tree, own_packages)
    found: list[Finding] = []
    for path, held in sorted((Path(name), held) for name in _files(str(tree)) if (held := keys_in(name))):
        place = f"/{path.relative_to(tree)}"
        place = place.removeprefix(f"/{FACTORY}") if place.startswith(f"/{FACTORY}/") else place
        if signing := powerful.intersection(public for key in held for public in _public_halves(key)):
            message = f"{place} holds the private key {keys.fingerprint(min(signing))}, which signs updates"
            hint = "Take it out. If a bundle with it has ever left your hands, replace the key."
            found.insert(0, Finding(printable(message), hint))
        elif not named.match(place) and not _is_published(path, tree, packaged):
            found.append(unnamed(place))
    findings.report(found)


def remove_package_keys(tree: Path) -> None:
    """Those that packages have made as they installed, for each device to make its own."""
    named = public_files.read(tree / public_files.FILE)
    found = [path for pattern in PACKAGE_KEYS for path in sorted(tree.glob(pattern)) if not path.is_symlink()]
    found = [path for path in found if not named.match(path.relative_to(tree))]
    for path in found:
        path.unlink()
        path.with_name(f"{path.name}.pub").unlink(missing_ok=True)
        if path.stem == (certificate := tree / SNAKEOIL_CERTIFICATE).stem:
            certificate.unlink(missing_ok=True)
            for link in certificate.parent.glob("*.[0-9]"):  # OpenSSL's, by the hash of its subject
                if link.is_symlink() and link.readlink().name == certificate.name:
                    link.unlink()
    if found:
        (tree / PACKAGE_KEY_LIST).write_text("".join(f"/{path.relative_to(tree)}\n" for path in found))
