"""Deltas see through zip and gzip files, and give back their very bytes, whichever deflater made them."""

import gzip
import io
import json
import random
import subprocess
import zipfile
import zlib
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from abupdate.delta import archives, deflate, huffman
from abupdate.encode import unpacking
from abupdate.release import delta as delta_reader
from abupdate.release import record
from abupdate.release.bundle import open_bundle
from abupdate.release.extract import extract
from released import TODAY
from trees import bundle_of, delta_of, noise, picture, put

WORDS = [noise(number, 1 + number % 5).hex() for number in range(3000)]


def text(seed, words):
    return " ".join(random.Random(seed).choices(WORDS, range(len(WORDS)), k=words)).encode()


def edited(data):
    return data[:1000] + b"an edit" + data[1000:]


def as_gzip(stream, data):
    return gzip.compress(b"")[:4] + bytes(6) + stream + gzip.compress(data)[-8:]


def by_zlib(level=6, memory=8, strategy=zlib.Z_DEFAULT_STRATEGY, flush=None):
    def make(data):
        deflater = zlib.compressobj(level, zlib.DEFLATED, -15, memory, strategy)
        parts = (data[at : at + 100_000] for at in range(0, len(data), 100_000))
        stream = b"".join(
            deflater.compress(part) + (deflater.flush(flush) if flush else b"") for part in parts
        )
        return as_gzip(stream + deflater.flush(), data)

    return make


def by_gnu(*options):
    return lambda data: subprocess.run(["gzip", *options], input=data, capture_output=True, check=True).stdout


DEFLATERS = {
    "zlib": by_zlib(),
    "zlib-9": by_zlib(9, 9),
    "gnu": by_gnu(),
    "gnu-1": by_gnu("-1"),
    "rsyncable": by_gnu("--rsyncable"),
    "flushed": by_zlib(flush=zlib.Z_SYNC_FLUSH),
    "fixed-codes": by_zlib(strategy=zlib.Z_FIXED),
    "other-matches": by_zlib(strategy=zlib.Z_FILTERED),
}


def zipped(members, level):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name, data in members.items():
            kind = zipfile.ZIP_STORED if name.endswith(".jar") else zipfile.ZIP_DEFLATED
            archive.writestr(zipfile.ZipInfo(name), data, kind, level)
    return file.getvalue()


@pytest.fixture
def share(tmp_path, key):
    """Checks the delta between two files. Gives its size as a share of the new one."""

    def make(old, new):
        put(tmp_path, "old/app", old), put(tmp_path, "new/app", new)
        delta = delta_of(tmp_path / "old", tmp_path / "new", tmp_path / "delta.abu", key)
        (tmp_path / "new.abu").rename(tmp_path / "away.abu")
        with open_bundle(str(delta), None) as bundle:
            extract(bundle, tmp_path / "copy", base=tmp_path / "old")
        assert (tmp_path / "copy/app").read_bytes() == new
        return delta.stat().st_size / len(new)

    return make


@pytest.mark.parametrize("name", DEFLATERS)
def test_an_edit_in_a_gzip_file_costs_little(share, name):
    old = text(1, 100_000) + noise(1, 70_000) + bytes(200_000)
    assert share(DEFLATERS[name](old), DEFLATERS[name](edited(old))) < 0.05


def test_a_jar_in_a_jar_behind_a_script(share):
    def jar(change):
        classes = {f"{n}.class": (change if n % 2 else bytes)(text(n, 900)) for n in range(60)}
        return b"#!/bin/sh\n" + zipped(
            {"lib.jar": zipped(classes, 9), "empty": b"", "main": change(text(0, 900))}, 1
        )

    assert share(jar(bytes), jar(edited)) < 0.03


LAUNCHERS = {
    "shebang": b"#!/usr/bin/env python3\n",
    "no-last-newline": b'#!/bin/sh\nexec java -jar "$0" "$@"',
    "batch": b'@echo off\r\njava -jar "%~f0" %*\r\nexit /b\r\n',
    "long-script": b"#!/bin/sh\n" + text(9, 50_000) + b"\n",
    "program": Path("/bin/sh").read_bytes() + noise(9, 300_001),
}


@pytest.mark.parametrize("offsets", ["from-the-zip", "from-the-file"])
@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_a_launcher_before_a_zip_costs_nothing(tmp_path, key, launcher, offsets):
    def app(change, before):
        file = io.BytesIO(before if offsets == "from-the-file" else b"")
        with zipfile.ZipFile(file, "a", zipfile.ZIP_DEFLATED) as archive:
            archive.comment = b"PK\5\6, and more than a record's length of other text"
            for n in range(3):
                archive.writestr(zipfile.ZipInfo(f"{n}.py"), change(text(n, 15_000)), zipfile.ZIP_DEFLATED)
        return file.getvalue() if offsets == "from-the-file" else before + file.getvalue()

    def cost(work, before):
        put(work, "old/app", app(bytes, before)), put(work, "new/app", new := app(edited, before))
        with open_bundle(str(delta_of(work / "old", work / "new", work / "delta.abu", key)), None) as delta:
            (work / "new.abu").unlink()
            extract(delta, work / "copy", base=work / "old")
        assert (work / "copy/app").read_bytes() == new
        assert delta.header.needs == ["patches-2"]
        return delta.size

    # The manifest has the hashes of the launcher's further chunks.
    assert cost(tmp_path / "with", LAUNCHERS[launcher]) < cost(tmp_path / "without", b"") + 300


def test_a_program_that_only_knows_of_zip_files_is_no_archive():
    program = b"\x7fELF" + b"PK\3\4PK\5\6" + bytes(100)
    assert not unpacking.is_archive(program, program)


@pytest.mark.parametrize(
    "damage", [lambda d: d[:-999], lambda d: d[:500] + noise(1, 99) + d[599:], lambda d: d[:4]]
)
def test_a_damaged_archive_is_patched_as_it_is(share, damage):
    assert share(by_zlib()(text(1, 9000)), damage(by_zlib()(edited(text(1, 9000))))) > 0.5


@settings(max_examples=60)
@given(
    st.lists(st.sampled_from([b"a", bytes(70_000), noise(1, 70_000), text(1, 999), text(2, 9)]), max_size=5),
    st.sampled_from([0, 1, 6]),
    st.sampled_from([zlib.Z_DEFAULT_STRATEGY, zlib.Z_RLE, zlib.Z_HUFFMAN_ONLY, zlib.Z_FIXED]),
)
def test_any_stream_is_made_again_from_a_recipe(parts, level, strategy):
    stream = by_zlib(level, 8, strategy, zlib.Z_FULL_FLUSH)(data := b"".join(parts))[10:-8]

    def read(at, size):
        return stream[at : at + size]

    assert sum(int(np.sum(tokens.lengths)) for _, tokens in huffman.blocks(read)) == len(data)
    steps = b"".join(deflate.recipe(read, io.BytesIO(data).read, method := deflate.RECIPE | 6))
    assert b"".join(deflate.deflate(io.BytesIO(data).read, len(data), method, steps)) == stream


def test_the_unpacked_form_stays_as_it_is():
    """A device works out the old side by itself, so published deltas depend on every byte of it."""
    data = DEFLATERS["other-matches"](text(1, 99_000))
    old = archives.Unpacked(lambda at, size: data[at : at + size], len(data), [(10, deflate.RECIPE | 6)])
    assert zlib.crc32(old.read(0, 1 << 30)) == 0xC3D4AF7C


@pytest.mark.parametrize(("limit", "value"), [("MAX_STORED", 9000), ("MAX_PLAIN", 9000), ("MAX_STREAMS", 0)])
def test_an_archive_beyond_a_limit_stays_packed(tmp_path, monkeypatch, limit, value):
    old = put(tmp_path, "old.gz", by_zlib()(text(1, 9000)))
    new = put(tmp_path, "new.gz", by_zlib()(edited(text(1, 9000))))
    with old.open("rb") as before, new.open("rb") as after:
        assert unpacking.unpack(before, after, tmp_path / "1", tmp_path / "2")
        monkeypatch.setattr(unpacking, limit, value)
        assert not unpacking.unpack(before, after, tmp_path / "3", tmp_path / "4")


def test_members_are_found_across_the_parts_in_which_an_archive_is_read(share, monkeypatch):
    monkeypatch.setattr(unpacking, "_PART", 3)
    old, new = ({str(n): change(text(n, 3000)) for n in range(4)} for change in (bytes, edited))
    assert share(zipped(old, 6), zipped(new, 6)) < 0.05


# It prints the peak of the largest process, in KiB.
MEASURED = """
import resource, subprocess, sys
subprocess.run([sys.executable, "-m", "abupdate", *sys.argv[1:]], stdout=sys.stderr, check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def test_memory_does_not_follow_what_an_archive_expands_to(tmp_path, key, key_file):
    for name in ("1", "22"):
        (tmp_path / name).mkdir()
        with gzip.open(tmp_path / name / "zeros.gz", "wb", 6) as file:
            file.writelines([name.encode(), *[bytes(1 << 20)] * 250])
        bundle_of(tmp_path / name, tmp_path / f"{name}.abu", key, version=name)
    command = ["delta", "1.abu", "22.abu", "-o", "d.abu", "--key", key_file]
    assert int(TODAY.python("-c", MEASURED, *command, cwd=tmp_path).stdout) < 400 << 10
    with open_bundle(str(tmp_path / "d.abu"), None) as delta:
        assert delta.header.needs == ["patches-2"]


@pytest.mark.parametrize(
    ("probe", "answer", "why"),
    [("has_the_usual_zlib", False, "needs zlib itself"), ("machine_memory", 799, "too little memory")],
)
def test_on_an_unfit_machine_the_full_bundle_serves(share, tmp_path, monkeypatch, capsys, probe, answer, why):
    share(by_zlib()(text(1, 9000)), by_zlib()(edited(text(1, 9000))))
    (tmp_path / "away.abu").rename(tmp_path / "new.abu")
    monkeypatch.setattr(delta_reader, probe, lambda: answer)
    with open_bundle(str(tmp_path / "delta.abu"), None) as bundle:
        extract(bundle, tmp_path / "again", base=tmp_path / "old")
    assert why in capsys.readouterr().err
    assert picture(tmp_path / "again") == picture(tmp_path / "new")


@pytest.fixture
def releases(tmp_path, key):
    def make(*stated):
        for name, change in (("1", bytes), ("2", edited)):
            put(tmp_path / name, "app.gz", by_zlib()(change(text(1, 30_000))))
            put(tmp_path / name, "data.xz", b"\xfd7zXZ" + noise(name, 20_000))
            put(tmp_path / name, "program", change(noise(3, 200_000)))
            put(tmp_path / name, "usr/bin/abupdate", "")
            if stated:
                put(tmp_path / name, record.FILE, record.Record(codecs=stated).encode())
            bundle_of(tmp_path / name, tmp_path / f"{name}.abu", key, version=name)
        return tmp_path

    return make


@pytest.mark.parametrize(
    ("updater", "codec", "costly"),
    [
        ([], "patches-1", {"/app.gz": "cannot unpack", "/data.xz": "compressed"}),
        (["patches-1"], "patches-1", {"/app.gz": "cannot unpack", "/data.xz": "compressed"}),
        (["patches-1", "patches-2", "patches-9"], "patches-2", {"/data.xz": "compressed"}),
    ],
)
def test_a_delta_suits_the_old_updater_and_names_what_costs_most(
    releases, cli, key_file, updater, codec, costly
):
    command, work = ["delta", "1.abu", "2.abu", "-o", "d.abu", "--key", key_file], releases(*updater)
    made = json.loads(cli(*command, "--json", cwd=work).stdout)
    assert (made["needs"], [cost["path"] for cost in made["costs"]]) == ([codec], list(costly))
    assert all(costly[cost["path"]] in cost["hint"] for cost in made["costs"])
    assert 0.9 < sum(cost["size"] for cost in made["costs"]) / made["size"] < 1
    assert "/data.xz: it is compressed" in cli(*command, cwd=work).stdout


def test_the_first_release_finds_a_delta_that_it_can_read(releases, released, key_file):
    work, channel = releases(), ["--to", "www", "--channel", "stable", "--key", key_file]
    TODAY.run("publish", "1.abu", *channel, cwd=work)
    release = TODAY.answer("publish", "2.abu", *channel, cwd=work)["releases"][1]
    (work / "www" / release["file"]).unlink()
    first, second = release["deltas"]
    assert second["size"] < first["size"] / 2
    for reader, delta in ((released, first), (TODAY, second)):
        out = work / f"out-{delta['size']}"
        reader.run(
            "extract", f"www/{delta['file']}", out, "--trust", f"{key_file}.pub", "--base", "1", cwd=work
        )
        assert picture(out) == picture(work / "2")
