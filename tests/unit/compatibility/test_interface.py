"""A program that was written against a release keeps working."""

import hashlib
import json
import shutil
from pathlib import Path

from released import TODAY, lost
from trees import noise, put


def test_a_loss_is_noticed_and_an_addition_is_not():
    old = {"a": [{"b": 1}], "c": None}
    assert lost(old, {"a": [{"b": 1, "new": 2}], "c": None, "new": 3}) == []
    assert lost(old, {"a": [{"b": True}]}) == ["/c is missing", "/a/0/b was 1, and is True"]
    assert lost(old, {**old, "a": []}) == ["/a was [{'b': 1}], and is []"]


def test_its_verbs_flags_settings_and_python_calls_are_still_there(released):
    script = Path(__file__).with_name("interface.py")
    old, new = (json.loads(version.python(script).stdout) for version in (released, TODAY))
    assert "--retry" in old["command line"]["verbs"]["apply"]["options"]
    assert {"boot", "expect_release"} <= old["vm"]["Machine"].keys()
    assert "new_bundle" in old["plugin"]["fixtures"]
    assert lost(old, new) == []


def test_the_workstations_verbs_give_its_json_and_exit_statuses(released, tmp_path):
    for number in (1, 2):
        put(tmp_path, f"old/{number}/usr/large", noise("large", 300_000) + b"%d" % number)
        put(tmp_path, f"old/{number}/usr/only{number}", "")
    assert (
        released.answer("keygen", tmp_path / "old/key").keys()
        <= TODAY.answer("keygen", tmp_path / "k").keys()
    )
    shutil.copytree(tmp_path / "old", tmp_path / "new")
    for name in ("old", "new"):
        shutil.copy(tmp_path / "k", tmp_path / name)

    for command in (
        "bundle 1 -o 1.abu --key key --version 1 --compatible box",
        "bundle 2 -o 2.abu --key key --version 2 --compatible box",
        "delta 1.abu 2.abu -o 1-2.abu --key key",
        "sign 2.abu --key k",
        "info 2.abu --trust key.pub",
        "info 1-2.abu",
        "diff 1.abu 2.abu",
        "extract 1.abu out --trust key.pub",
        "publish 1.abu --to www --channel stable --key key",
        "publish 2.abu --to www --channel stable --key key --rollout 50",
        "init kiosk",
        "info missing.abu",
    ):
        old = released.answer(*command.split(), cwd=tmp_path / "old")
        new = TODAY.answer(*command.split(), cwd=tmp_path / "new")
        assert old["exit status"] == ("missing" in command), old
        assert lost(comparable(old, tmp_path / "old"), comparable(new, tmp_path / "new")) == [], command


def comparable(value, folder, name=""):
    """Sizes may shrink, a serial is a time, and a project may gain files: of those, only the type counts."""
    if name in ("size", "serial", "files", "error", "hint"):
        return type(value).__name__
    if name == "file" and (published := folder / "www" / value).exists():
        # A smaller file has another hash, by which it must still be named.
        return value.replace(hashlib.sha256(published.read_bytes()).hexdigest()[:24], "ITS HASH")
    if isinstance(value, dict):
        return {key: comparable(item, folder, key) for key, item in value.items()}
    return [comparable(item, folder) for item in value] if isinstance(value, list) else value
