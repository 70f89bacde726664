"""The command beside another, without anyone to listen, without memory, and interrupted."""

import json
import os
import resource
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from abupdate import durable
from abupdate.errors import Error
from abupdate.release import envelope
from abupdate.signing import keys
from trees import bundle_of, noise, picture, put


@pytest.fixture
def bundle(tmp_path, key):
    put(tmp_path, "tree/app", noise(1, 500_000))
    return bundle_of(tmp_path / "tree", tmp_path / "a.abu", key, version="1")


def test_signers_of_one_file_take_turns(cli, bundle, tmp_path):
    signers = [keys.generate(tmp_path / f"key{number}") for number in range(6)]
    with ThreadPoolExecutor(len(signers)) as pool:
        list(pool.map(lambda signer: envelope.add_signature(bundle, signer), signers))
    assert len(json.loads(cli("info", bundle, "--json").stdout)["signers"]) == 7


def test_a_second_writer_fails_and_leaves_the_first_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(durable, "_PATIENCE", 0)
    put(tmp_path, ".file.part", "left by a command that was killed")
    with durable.replacing(tmp_path / "file") as first:
        first.write(b"first")
        with pytest.raises(Error, match="another command is writing"):
            durable.write(tmp_path / "file", b"second")
    assert [(path.name, path.read_bytes()) for path in tmp_path.iterdir()] == [("file", b"first")]


def spoil(fd, how):
    if how == "closed":
        os.close(fd)
    elif how == "full":
        os.dup2(os.open("/dev/full", os.O_WRONLY), fd)
    else:
        reader, writer = os.pipe()
        os.close(reader)
        os.dup2(writer, fd)


@pytest.mark.parametrize(
    ("fd", "how", "cause"),
    [
        (1, "closed", None),
        (1, "full", "No space left on device"),
        (1, "broken", "Broken pipe"),
        *((2, how, None) for how in ("closed", "full", "broken")),
    ],
)
def test_the_job_is_done_without_a_listener(cli, bundle, tmp_path, key_file, fd, how, cause):
    arguments = ["extract", bundle, tmp_path / "out", "--trust", f"{key_file}.pub", "--json"]
    result = cli(*arguments, status=int(bool(cause)), preexec_fn=lambda: spoil(fd, how))
    assert picture(tmp_path / "out") == picture(tmp_path / "tree")
    if cause:
        assert f"cannot write to standard output: {cause}" in result.stderr
    if fd == 2:
        assert json.loads(result.stdout)["result"] == "done"


def test_help_on_a_full_disk(cli):
    assert "No space left" in cli("--help", status=1, preexec_fn=lambda: spoil(1, "full")).stderr


def test_ctrl_c_while_it_loads():
    script = """
import signal, sys
from abupdate.cli import main
sys.addaudithook(lambda event, details: event == "import" and signal.raise_signal(signal.SIGINT))
signal.signal(signal.SIGINT, signal.default_int_handler)
sys.exit(main(["--version"]))
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (130, "abupdate: interrupted\n")


@pytest.mark.parametrize("megabytes", [30, 60])
def test_too_little_memory(cli, bundle, tmp_path, key_file, megabytes):
    def limit():
        resource.setrlimit(resource.RLIMIT_AS, (megabytes << 20, megabytes << 20))

    before = bundle.read_bytes()
    options = ["-o", bundle, "--key", key_file, "--version", "2", "--compatible", "box", "--json"]
    result = cli("bundle", tmp_path / "tree", *options, status=1, preexec_fn=limit)
    assert json.loads(result.stdout)["code"] == "no-memory"
    assert bundle.read_bytes() == before


def test_a_date_that_no_release_can_hold(cli, tmp_path, key_file):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as tree:  # not every filesystem can hold it either
        os.utime(put(Path(tree), "late", ""), (0, 10_413_792_000))
        options = ["-o", tmp_path / "a.abu", "--key", key_file, "--version", "1", "--compatible", "box"]
        assert "late has a date outside" in cli("bundle", tree, *options, status=1).stderr
    assert not os.listdir(tmp_path)
