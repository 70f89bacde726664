"""What a release has stored on a workstation opens whole, and today's files open in that release."""

import json
from dataclasses import asdict

import pytest

from abupdate.build.project import lock
from programs import program
from released import TODAY, lost
from trees import noise, picture, put


@pytest.fixture
def trees(tmp_path):
    for number in (1, 2, 3):
        tree = tmp_path / str(number)
        put(tree, "usr/bin/program", program(grown=range(0, 2000, 900 // number)), 0o755)
        put(tree, f"usr/share/{number}/moved", noise("moved", 200_000))
        (tree / "usr/link").symlink_to(f"share/{number}")
    return tmp_path


def bundle(version, number, key_file, folder):
    names = ["--version", number, "--compatible", "box", "--key", key_file]
    version.run("bundle", number, "-o", f"{number}.abu", *names, cwd=folder)


def expect_extracts(version, source, number, key_file, folder, *options):
    out = folder / f"{source}.tree"
    version.run("extract", source, out, "--trust", f"{key_file}.pub", *options, cwd=folder)
    assert picture(out) == picture(folder / str(number))


@pytest.mark.parametrize("way", ["made-then", "made-today"])
def test_bundles_and_deltas_open_whole(released, trees, key_file, way):
    maker, reader = (released, TODAY) if way == "made-then" else (TODAY, released)
    for number in (1, 2):
        bundle(maker, number, key_file, trees)
    maker.run("delta", "1.abu", "2.abu", "-o", "delta.abu", "--key", key_file, cwd=trees)
    expect_extracts(reader, "2.abu", 2, key_file, trees)
    (trees / "2.abu").unlink()  # or it could stand in for the delta
    expect_extracts(reader, "delta.abu", 2, key_file, trees, "--base", "1")


def test_its_channel_takes_a_further_release(released, trees, key_file):
    channel = ["--to", "www", "--channel", "stable", "--key", key_file]
    for number in (1, 2, 3):
        bundle(released, number, key_file, trees)
    released.run("publish", "1.abu", *channel, cwd=trees)
    before = released.answer("publish", "2.abu", "--rollout", "30", "--required", *channel, cwd=trees)
    after = TODAY.answer("publish", "3.abu", *channel, cwd=trees)
    assert lost(before["releases"], after["releases"][:2]) == []
    assert after["serial"] > before["serial"]
    [delta] = (
        delta for delta in after["releases"][2]["deltas"] if delta["base"] == before["releases"][1]["id"]
    )
    expect_extracts(released, f"www/{delta['file']}", 3, key_file, trees, "--base", "2")


def test_its_lock_file_opens_whole_and_is_saved_without_loss(released, tmp_path):
    pins = {
        "base": {"libc6": "2.41-12", "python3": "3.13.5-1"},
        "added": {"sqlite3": "3.46.1-7"},
        "users": {"sshd": 990},
        "groups": {"render": 992},
        "firmware": {"config.txt": "0123456789abcdef"},
        "partitions": {"system": 4 << 30},
    }
    script = "import json, pathlib, sys; from abupdate.build import lock; "
    script += "lock.save(pathlib.Path(), sys.argv[1], lock.Lock(**json.loads(sys.argv[2])))"
    for kind in ("kiosk", "sensor"):
        released.python("-c", script, kind, json.dumps(pins), cwd=tmp_path)
    before = json.loads((tmp_path / "abupdate.lock").read_text())
    loaded = lock.load(tmp_path, "kiosk")
    assert lost(pins, asdict(loaded)) == []
    lock.save(tmp_path, "kiosk", loaded)
    assert lost(before, json.loads((tmp_path / "abupdate.lock").read_text())) == []
