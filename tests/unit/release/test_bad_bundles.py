"""No damaged bundle is accepted, and a signed one cannot reach outside its tree."""

import json
import os
import time

import pytest
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st

from abupdate.errors import Error
from abupdate.release.bundle import open_bundle
from abupdate.release.envelope import Envelope, add_signature
from abupdate.release.extract import extract
from abupdate.release.full import INDEX_RECORD
from abupdate.signing import keys
from abupdate.tree import listing
from abupdate.tree.listing import Entry, digest
from trees import bundle_of, noise, put


@pytest.fixture(scope="module")
def good(tmp_path_factory, key):
    work = tmp_path_factory.mktemp("good")
    put(work / "tree", "usr/a", "hello")
    put(work / "tree", "b", noise(1, 200))
    bundle_of(work / "tree", work / "a.abu", key)
    add_signature(work / "a.abu", keys.generate(work / "other"))
    return (work / "a.abu").read_bytes()


def attempt(work, data, key):
    (work / "in.abu").write_bytes(data)
    with open_bundle(str(work / "in.abu"), {keys.public_of(key)}) as bundle:
        extract(bundle, work / "out")


def refusal(work, data, key):
    with pytest.raises(Error) as caught:
        attempt(work, data, key)
    assert os.listdir(work) == ["in.abu"]
    return str(caught.value)


def test_the_undamaged_bundle_is_accepted(tmp_path, good, key):
    attempt(tmp_path, good, key)
    assert (tmp_path / "out/usr/a").read_text() == "hello"


def test_a_change_to_any_byte_is_refused(tmp_path, good, key):
    for offset in range(len(good)):
        refusal(tmp_path, good[:offset] + bytes([good[offset] ^ 1 << offset % 8]) + good[offset + 1 :], key)


def test_every_truncation_is_refused(tmp_path, good, key):
    for length in range(len(good)):
        refusal(tmp_path, good[:length], key)


@settings(max_examples=300)
@given(st.data())
def test_any_splice_is_refused(tmp_path, good, key, data):
    start = data.draw(st.integers(0, len(good)))
    changed = good[:start] + data.draw(st.binary(max_size=40)) + good[start + data.draw(st.integers(0, 40)) :]
    if changed != good:
        refusal(tmp_path, changed, key)


def test_nothing_is_decoded_before_it_is_authenticated(tmp_path, good, key, monkeypatch):
    decoded = []
    real = zstandard.ZstdDecompressor

    class Watching:
        def __init__(self, **options):
            self.real = real(**options)

        def stream_reader(self, data):
            decoded.append(data)
            return self.real.stream_reader(data)

    monkeypatch.setattr(zstandard, "ZstdDecompressor", Watching)
    for offset in range(0, len(good), 7):
        refusal(tmp_path, good[:offset] + bytes([good[offset] ^ 255]) + good[offset + 1 :], key)
    assert decoded
    assert all(data in good for data in decoded)


ATTRIBUTES = {"mode": 0o755, "uid": os.getuid(), "gid": os.getgid(), "mtime": 0}
ROOT = {"path": ".", "type": "dir", **ATTRIBUTES}


def node(path, kind="file", **more):
    return {"path": path, "type": kind, "size": 0, "sha256": digest(b"").hex(), **ATTRIBUTES, **more}


def signed(key, entries, *, head=None, header=None, blocks=()):
    """A bundle with whatever contents, properly signed."""
    lines = [{"format": 1, "version": "1", "compatible": "box", **(head or {})}, *entries]
    text = "".join(json.dumps(line) + "\n" for line in lines).encode()
    manifest = zstandard.compress(text)
    index = b"".join(INDEX_RECORD.pack(len(block), 1, digest(block)) for block in blocks)
    body = manifest + index + b"".join(blocks)
    fields = {
        "version": "1",
        "compatible": "box",
        "id": digest(text).hex(),
        "needs": ["zstd"],
        "manifest": {"offset": 0, "size": len(manifest), "sha256": digest(manifest).hex()},
        "index": {"offset": len(manifest), "size": len(index), "sha256": digest(index).hex()},
        "blocks": len(manifest) + len(index),
        "size": len(body),
        **(header or {}),
    }
    data = json.dumps(fields).encode()
    return Envelope(data, keys.sign(data, [key])).encode() + body


@pytest.mark.parametrize(
    ("entries", "cause"),
    [
        ([node("../escaped")], "plain relative path"),
        ([node("..", "dir"), node("../escaped")], "plain relative path"),
        ([node("a", "dir"), node("a/../../escaped")], "plain relative path"),
        ([node("/escaped")], "plain relative path"),
        ([node("a", "dir"), node("a//b")], "plain relative path"),
        ([node("a\0b")], "not a valid name"),
        ([node("a", "symlink", target=".."), node("a/escaped")], "does not lie in a folder"),
        ([node("a", "symlink", target=".."), node("a", "dir"), node("a/escaped")], "listed twice"),
        ([node("a", "dir"), node("a", "symlink", target="..")], "listed twice"),
        ([node(".", "symlink", target="/")], "listed twice"),
        ([node("a", "hardlink", target="../in.abu")], "hard link"),
        ([node("a", "symlink", target=".."), node("b", "hardlink", target="a/in.abu")], "hard link"),
        ([node("a", "dir"), node("b", "hardlink", target="a")], "hard link"),
        ([node("b"), node("a")], "out of order"),
        ([node("a", "door")], "type 'door' is unknown"),
        ([node("a", mode=0o177777)], "not a number"),
        ([node("a", size=-1)], "not a number"),
        ([node("a", uid="root")], "not a number"),
        ([{"path": "a"}], "'type' is missing"),
        ([[1, 2]], "malformed"),
        ([node("x" * 256)], "plain relative path"),
        ([node("/".join("a" * n), "dir") for n in range(1, 200)], "128 levels"),
        ([node("/".join(["a" * 200] * n), "dir") for n in range(1, 15)], "longer than 2048"),
        ([node("a", size=5)], "index does not fit"),
    ],
)
def test_a_signed_but_unsafe_listing_is_refused(tmp_path, key, entries, cause):
    assert cause in refusal(tmp_path, signed(key, [ROOT, *entries]), key)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"head": {"format": 2}}, "has format 2"),
        ({"head": {"subvolumes": ["../out"]}}, "not a folder of the release"),
        ({"head": {"subvolumes": ["."]}}, "not a folder of the release"),
        ({"head": {"version": "2"}}, "name different releases"),
        ({"header": {"version": "1\nlinux /evil"}}, "not valid"),
        ({"header": {"needs": ["zstd", "warp"]}}, "needs warp"),
        ({"header": {"id": "00" * 32}}, "does not match its hash"),
        ({"head": {"padding": "x" * (9 << 20)}}, "8 MiB a line"),
    ],
)
def test_a_signed_but_unusable_header_is_refused(tmp_path, key, options, cause):
    assert cause in refusal(tmp_path, signed(key, [ROOT], **options), key)


@pytest.mark.parametrize("block", [zstandard.compress(b"wrong"), zstandard.compress(b"hel"), b"no zstd"])
def test_content_must_match_the_manifest(tmp_path, key, block):
    entries = [ROOT, node("a", size=5, sha256=digest(b"hello").hex())]
    message = refusal(tmp_path, signed(key, entries, blocks=[block]), key)
    assert "do not match" in message or "malformed" in message


def test_unknown_optional_fields_are_ignored(tmp_path, key):
    attempt(tmp_path, signed(key, [ROOT, node("a", colour="red")], head={"new": 1}, header={"new": [2]}), key)
    assert os.listdir(tmp_path / "out") == ["a"]


def test_an_unknown_format_is_named(tmp_path, good, key):
    assert "has format 7" in refusal(tmp_path, good[:8] + b"\7" + good[9:], key)


@pytest.mark.parametrize(
    ("size", "cause"),
    [(0, "at most 1,000,000 paths"), (16 << 30, "64 GiB"), ((16 << 30) + 1, "larger than 16 GiB")],
)
def test_an_endless_listing_is_refused_soon(size, cause):
    def endless():
        yield Entry(b".", "dir")
        yield from (Entry(b"%09d" % n, "file", size=size) for n in range(10**9))

    start = time.monotonic()
    with pytest.raises(Error, match=cause):
        for _ in listing.validated(endless()):
            pass
    assert time.monotonic() - start < 30
