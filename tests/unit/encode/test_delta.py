"""Making deltas, and extracting them."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time

import pytest

from abupdate.encode import jobs
from abupdate.errors import Error
from abupdate.net import client
from abupdate.release.bundle import open_bundle
from abupdate.release.envelope import Envelope
from abupdate.release.extract import extract
from abupdate.signing import keys
from abupdate.vm.server import FileServer, RangeHandler
from programs import module
from trees import bundle_of, delta_of, flip, noise, picture, put


@pytest.fixture
def between(tmp_path, key):
    """Makes two trees from names and contents, and checks the delta between them. Gives its size."""

    def make(old, new):
        for name, files in (("old", old), ("new", new)):
            (tmp_path / name).mkdir()
            for path, content in files.items():
                os.utime(put(tmp_path / name, path, content), (5, 5))
        delta = delta_of(tmp_path / "old", tmp_path / "new", tmp_path / "delta.abu", key)
        (tmp_path / "new.abu").rename(tmp_path / "away.abu")
        with open_bundle(str(delta), {keys.public_of(key)}) as bundle:
            extract(bundle, tmp_path / "copy", base=tmp_path / "old")
        assert picture(tmp_path / "copy") == picture(tmp_path / "new")
        return delta.stat().st_size

    return make


def edited(data, at=1000):
    return data[:at] + b"edit" + data[at:]


def test_one_line_among_many_files_costs_little(between):
    files = {f"usr/{n // 50}/file{n}": f"content {n}" for n in range(5000)}
    assert between(files, {**files, "usr/7/file351": "another line"}) < 3000


@pytest.mark.parametrize(
    ("was", "now"),
    [
        ("lib/6.1.0-58-arm64/a.ko", "lib/6.1.0-59-arm64/a.ko"),
        ("lib/libfoo.so.1.2.3", "lib/libfoo.so.1.3.0"),
        ("bin/before", "opt/after"),
        ("www/app-3fa9c1.js", "www/app-77b0e2.js"),
    ],
)
def test_a_file_is_found_under_its_old_name(between, was, now):
    others = {f"gone/{n}": noise(n, 30_000) for n in range(5)}
    assert between({was: noise("it", 90_000), **others}, {now: edited(noise("it", 90_000))}) < 2000


def test_a_moved_file_and_a_twin_cost_nothing(between):
    old, fresh = noise(1, 600_000), noise(2, 50_000)
    assert between({"a": old}, {"b": old, "c": old, "d": fresh, "e": fresh}) < 52_000


def test_modules_share_what_they_learn_about_the_kernel(between):
    old, new = ({f"modules/6.{build}/{n}.ko": module(n, build) for n in range(100)} for build in (1, 2))
    assert between(old, new) < 100 * 90  # of which 32 are a hash


@pytest.mark.parametrize("insert", [False, True])
def test_a_file_too_large_to_patch_whole(between, insert):
    old = b"".join(noise(n, 2000) * 500 for n in range(70))
    new = edited(old, 30_000_000) if insert else old[:30_000_000] + b"edit" + old[30_000_004:]
    assert between({"large": old}, {"large": new}) < (9000 if insert else 2000)


def test_a_patch_too_large_for_a_block_is_cut_up(between):
    old = noise(1, 1 << 20)
    size = between({"file": old}, {"file": edited(old) + noise(2, jobs.MAX_PATCH + 9)})
    assert size < jobs.MAX_PATCH + 5000


@pytest.fixture
def work(tmp_path, key, key_file):
    for name, change in (("old", lambda data: data), ("new", edited)):
        put(tmp_path / name, "patched", change(noise(1, 400_000)))
        put(tmp_path / name, "same", noise(2, 400_000))
    put(tmp_path / "new", "fresh", noise(3, 900_000))
    delta_of(tmp_path / "old", tmp_path / "new", tmp_path / "delta.abu", key)
    shutil.copy(key_file, tmp_path / "k")
    shutil.copy(f"{key_file}.pub", tmp_path / "k.pub")
    return tmp_path


def test_the_verbs_on_a_delta(cli, work):
    made = json.loads(
        cli("delta", "old.abu", "new.abu", "-o", "d.abu", "--key", "k", "--json", cwd=work).stdout
    )
    assert (made["result"], made["version"], made["base"]) == ("done", "2", "1")
    assert (work / "d.abu").read_bytes() == (work / "delta.abu").read_bytes()
    info = json.loads(cli("info", "d.abu", "--json", cwd=work).stdout)
    assert (info["id"], info["base"], info["size"], info["paths"]) == (made["id"], "1", made["size"], None)
    assert "Delta from:  1" in cli("info", "d.abu", cwd=work).stdout
    cli("keygen", "other", cwd=work)
    cli("sign", "d.abu", "--key", "other", cwd=work)
    assert (
        "warning"
        not in cli("extract", "d.abu", "out", "--trust", "other.pub", "--base", "old", cwd=work).stderr
    )
    assert picture(work / "out") == picture(work / "new")
    flip(work / "d.abu", -9)
    assert "damaged" in cli("info", "d.abu", cwd=work, status=1).stderr


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("delta old.abu old.abu -o d.abu --key k", "the same release"),
        ("delta delta.abu new.abu -o d.abu --key k", "is a delta itself"),
        ("delta old.abu toaster.abu -o d.abu --key k", "for 'toaster'"),
        ("delta old.abu new.abu -o new.abu --key k", "one of the two bundles"),
        ("delta old.abu new.abu -o k --key k", "is the key"),
        ("delta old new -o d.abu --key k", "not a file"),
        ("delta old.abu torn.abu -o d.abu --key k", "do not match their hash"),
        ("extract delta.abu old/out --trust k.pub --base old", "inside the base"),
    ],
)
def test_bad_input_gets_one_error_and_changes_nothing(cli, work, key, command, cause):
    bundle_of(work / "new", work / "toaster.abu", key, compatible="toaster")
    flip(shutil.copy(work / "new.abu", work / "torn.abu"), 9000)
    before = picture(work)
    assert cause in cli(*command.split(), cwd=work, status=1).stderr
    assert {**picture(work), b".": None} == {**before, b".": None}


def test_a_change_to_any_byte_of_a_delta_is_refused(tmp_path, between, key):
    between({"a": noise(1, 999)}, {"a": edited(noise(1, 999), 500)})
    (tmp_path / "away.abu").rename(tmp_path / "new.abu")  # damage is no reason to take this one
    for offset in range((tmp_path / "delta.abu").stat().st_size):
        flip(tmp_path / "delta.abu", offset)
        with pytest.raises(Error), open_bundle(str(tmp_path / "delta.abu"), {keys.public_of(key)}) as bundle:
            extract(bundle, tmp_path / "out", base=tmp_path / "old")
        flip(tmp_path / "delta.abu", offset)


def with_header(path, key, change):
    with open_bundle(str(path), None) as bundle:
        fields, body = json.loads(bundle.header.encode()), path.read_bytes()[-bundle.header.size :]
    change(fields)
    header = json.dumps(fields).encode()
    path.write_bytes(Envelope(header, keys.sign(header, [key])).encode() + body)


UNFIT = {
    "differs from that": lambda work, key: put(work / "old", "patched", "a local change"),
    "needs warp": lambda work, key: with_header(work / "delta.abu", key, lambda h: h.update(needs=["warp"])),
}


@pytest.mark.parametrize("cause", UNFIT)
def test_an_unfit_delta_is_not_downloaded_and_the_full_bundle_serves(cli, work, key, server, cause):
    UNFIT[cause](work, key)
    url = f"http://127.0.0.1:{server.server_port}{server.offer(work / 'delta.abu')}"
    command = ["extract", url, "out", "--trust", "k.pub", "--base", "old"]
    refusal = cli(*command, cwd=work, status=1).stderr
    assert cause in refusal
    assert "full bundle" in refusal
    assert server.bytes_sent <= 2048
    assert not list(work.glob(".*"))

    server.offer(work / "new.abu")
    assert cause in cli(*command, cwd=work).stderr
    assert picture(work / "out") == picture(work / "new")


def test_without_a_base_only_the_right_full_bundle_serves(cli, work, key):
    assert "no base" in cli("extract", "delta.abu", "out", "--trust", "k.pub", cwd=work).stderr
    assert picture(work / "out") == picture(work / "new")
    bundle_of(work / "old", work / "new.abu", key, version="2")
    assert "another bundle" in cli("extract", "delta.abu", "x", "--trust", "k.pub", cwd=work, status=1).stderr
    bundle_of(work / "new", work / "new.abu", keys.generate(work / "stranger"), version="2")
    assert "no trusted" in cli("extract", "delta.abu", "x", "--trust", "k.pub", cwd=work, status=1).stderr


@pytest.mark.parametrize("name", ["../new.abu", "/new.abu", "..", "", 7])
def test_the_full_bundle_is_looked_for_only_beside_the_delta(cli, work, key, name):
    with_header(work / "delta.abu", key, lambda header: header["base"].update(full=name))
    assert "malformed" in cli("info", "delta.abu", cwd=work, status=1).stderr


class Failing(RangeHandler):
    """Sends nothing past `limit`."""

    limit = 600_000
    stall = False

    def send_part(self, file, start, end):
        super().send_part(file, start, max(start, min(end, self.limit)))
        if self.stall and end > self.limit:
            self.rfile.read()


def test_an_outage_never_leads_to_the_full_bundle_and_the_next_run_resumes(work, key, monkeypatch):
    monkeypatch.setattr(client.time, "sleep", lambda seconds: None)

    def attempt():
        with open_bundle(url, {keys.public_of(key)}) as bundle:
            extract(bundle, work / "out", base=work / "old")

    with FileServer(Failing) as server:
        url = f"http://127.0.0.1:{server.server_port}{server.offer(work / 'delta.abu')}"
        server.offer(work / "new.abu")
        with pytest.raises(Error, match=r"delta\.abu: the connection ended early"):
            attempt()
        assert not (work / "out").exists()
        server.RequestHandlerClass, server.bytes_sent = RangeHandler, 0
        attempt()
    assert server.bytes_sent < 400_000
    assert picture(work / "out") == picture(work / "new")
    assert not list(work.glob(".*"))


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_extract_resumes_after_a_kill(cli, work, number):
    with FileServer(type("Stalling", (Failing,), {"stall": True})) as server:
        url = f"http://127.0.0.1:{server.server_port}{server.offer(work / 'delta.abu')}"
        command = ["extract", url, "out", "--trust", "k.pub", "--base", "old"]
        with subprocess.Popen([sys.executable, "-m", "abupdate", *command], cwd=work) as first:
            while sum(path.stat().st_size for path in work.glob(".*/downloads/*")) < 512 << 10:
                assert first.poll() is None
                time.sleep(0.01)
            assert "another abupdate" in cli(*command, cwd=work, status=1).stderr
            first.send_signal(number)
        server.RequestHandlerClass, server.bytes_sent = RangeHandler, 0
        cli(*command, cwd=work)
    assert server.bytes_sent < 400_000
    assert picture(work / "out") == picture(work / "new")


def test_a_delta_comes_from_a_server_without_range_in_one_request(cli, work):
    class Plain(RangeHandler):
        def do_GET(self):
            del self.headers["Range"]
            super().do_GET()

    with FileServer(Plain) as server:
        url = f"http://127.0.0.1:{server.server_port}{server.offer(work / 'delta.abu')}"
        cli("extract", url, "out", "--trust", "k.pub", "--base", "old", cwd=work)
    assert server.requests == 1
    assert picture(work / "out") == picture(work / "new")
