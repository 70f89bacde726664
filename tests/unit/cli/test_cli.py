"""The verbs that need no device, as a user types them."""

import json
import os
import pty
import subprocess
import sys

import pytest

from trees import bundle_of, flip, noise, picture, put


@pytest.fixture
def work(tmp_path, key, key_file):
    put(tmp_path / "tree", "usr/app", noise(1, 5000), 0o755)
    installed = "Package: a\nStatus: install ok installed\nVersion: 1:2\n"
    removed = "Package: b\nStatus: purge ok config-files\nVersion: 3\n"
    put(tmp_path / "tree", "var/lib/dpkg/status", f"{installed}\n{removed}")
    bundle_of(tmp_path / "tree", tmp_path / "a.abu", key, version="1.2")
    put(tmp_path, "k", key_file.read_bytes())
    put(tmp_path, "k.pub", key_file.with_suffix(".key.pub").read_bytes())
    return tmp_path


def test_from_a_new_key_to_an_extracted_tree(cli, work):
    cli("keygen", "new", cwd=work)
    assert (work / "new").stat().st_mode & 0o777 == 0o600
    cli(
        "bundle", "tree", "-o", "b.abu", "--key", "new", "--version", "2~rc1", "--compatible", "box", cwd=work
    )
    assert "2~rc1" in cli("info", "b.abu", cwd=work).stdout
    cli("extract", "b.abu", "out", "--trust", "new.pub", cwd=work)
    assert picture(work / "out") == picture(work / "tree")


def test_info_in_json(cli, work):
    info = json.loads(cli("info", "a.abu", "--json", "--trust", "k.pub", cwd=work).stdout)
    assert (info["format"], info["version"], info["compatible"], info["trusted"]) == (1, "1.2", "box", True)
    assert info["packages"] == {"a": "1:2"}
    assert info["size"] == (work / "a.abu").stat().st_size


def test_a_second_signature_serves_as_well_as_the_first(cli, work):
    cli("keygen", "new", cwd=work)
    assert (
        "no trusted signature"
        in cli("extract", "a.abu", "x", "--trust", "new.pub", cwd=work, status=1).stderr
    )
    cli("sign", "a.abu", "--key", "new", cwd=work)
    once = (work / "a.abu").read_bytes()
    cli("sign", "a.abu", "--key", "new", cwd=work)
    assert (work / "a.abu").read_bytes() == once
    for name in ("k", "new"):
        cli("extract", "a.abu", f"by-{name}", "--trust", f"{name}.pub", cwd=work)


def test_a_damaged_bundle_is_not_signed(cli, work):
    flip(work / "a.abu", -9)
    assert "damaged" in cli("sign", "a.abu", "--key", "k", cwd=work, status=1).stderr


BUNDLE = "bundle tree -o a.abu --key k --version 1 --compatible box"


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("keygen k", "exists already"),
        ("keygen missing/k", "No such file"),
        ("info missing.abu", "No such file"),
        ("info tree", "not a file"),
        ("info page.html", "web page"),
        ("info disk.img", "disk image"),
        ("info empty", "it is empty"),
        ("info ftp://127.0.0.1/a.abu", "not supported"),
        ("info http://.example/a.abu", "cannot fetch"),
        ("info http://", "not valid"),
        ("info http://127.0.0.1:port/a.abu", "not valid"),
        ("sign a.abu --key k.pub", "is a public key"),
        ("sign a.abu --key page.html", "not an Ed25519 private key"),
        ("sign a.abu --key missing", "there is no key"),
        ("extract a.abu out --trust k", "is a private key"),
        ("extract a.abu tree --trust k.pub", "exists already"),
        ("extract a.abu missing/out --trust k.pub", "does not exist"),
        ("extract a.abu out --trust k.pub --base missing", "not a folder"),
        (BUNDLE.replace("tree", "missing"), "not a folder"),
        (BUNDLE.replace("tree", "."), "inside the tree"),
        (BUNDLE.replace("a.abu", "k"), "is the key"),
        (BUNDLE.replace("a.abu", "missing/a.abu"), "does not exist"),
        (BUNDLE.replace("box", "a/b"), "not valid"),
        (BUNDLE.replace("1", "$(id)"), "not valid"),
        ("build --version 1/2", "not valid"),
        ("build --size swap=1G", "no partition 'swap'"),
        ("build --size esp=1M", "too small"),
        ("build --extra-tree missing", "not a folder"),
    ],
)
def test_bad_input_gets_one_error_and_changes_nothing(cli, work, command, cause):
    put(work, "page.html", "<html>404</html>")
    put(work, "disk.img", bytes(510) + b"\x55\xaa" + bytes(4096))
    put(work, "empty", "")
    before = picture(work)
    result = cli(*command.split(), cwd=work, status=1)
    assert cause in result.stderr
    assert not result.stdout
    assert picture(work) == before


def test_an_error_is_json_too(cli, work):
    answer = json.loads(cli("info", "missing.abu", "--json", cwd=work, status=1).stdout)
    assert (answer["format"], answer["result"]) == (1, "error")


@pytest.mark.parametrize(
    "command", ["", "fly", "extract a.abu out", "apply a --disk d --reboot", "build --size 3"]
)
def test_wrong_usage_exits_with_2(cli, command):
    assert "usage:" in cli(*command.split(), status=2).stderr


def test_progress_is_plain_lines_in_a_pipe(cli, work):
    shown = cli("extract", "a.abu", "out", "--trust", "k.pub", cwd=work).stderr
    assert shown == "Writing 5.1 kB\n"


def test_progress_is_a_bar_on_a_terminal(work):
    screen, terminal = pty.openpty()
    command = [sys.executable, "-m", "abupdate", "extract", "a.abu", "out", "--trust", "k.pub"]
    subprocess.run(command, cwd=work, stderr=terminal, env={**os.environ, "TERM": "xterm"}, check=True)
    os.close(terminal)
    shown = os.read(screen, 4096).decode()
    os.close(screen)
    assert f"\rWriting [{'#' * 40}] 100% of 5.1 kB" in shown
