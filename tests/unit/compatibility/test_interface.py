"""A program that was written against the last release keeps working, unless CHANGELOG.md says otherwise."""

import copy
import hashlib
import json
import shutil
from pathlib import Path

import pytest

import changelog
from released import LAST, TODAY, Loss, lost
from trees import noise, put


def interface_of(version):
    return json.loads(version.python(Path(__file__).with_name("interface.py")).stdout)


@pytest.fixture(scope="module")
def last_release(checkout_of):
    return checkout_of(LAST)


@pytest.fixture(scope="module")
def promised(last_release):
    """The last release's interface, and the words that its docs show."""
    pages = [last_release.checkout / "README.md", *last_release.checkout.glob("docs/*.md")]
    return interface_of(last_release), {word for page in pages for word in changelog.quoted(page.read_text())}


def names_of(loss):
    return [key for key in loss.path if isinstance(key, str) and key[0] != "." and not key.isdigit()]


def broken(promised, new, **log):
    old, shown = promised
    # A required option of a verb is the other way round: it may go, and none may come.
    losses = [
        loss for loss in lost(old, new) if not (loss.path[0] == ".command line" and ".required" in loss.path)
    ]
    losses += [
        Loss((name, option), "is required now")
        for name, verb in new[".command line"][".verbs"].items()
        if (was := old[".command line"][".verbs"].get(name))
        for option in verb[".required"].keys() - was[".required"].keys()
    ]
    public = [
        loss for loss in losses if loss.what == "is required now" or shown.issuperset(names_of(loss)[-1:])
    ]
    return changelog.unannounced(public, names_of, **log)


def test_a_loss_is_noticed_and_an_addition_is_not():
    old = {"a": [{"b": 1}], "c": None}
    assert lost(old, {"a": [{"b": 1, "new": 2}], "c": None, "new": 3}) == []
    assert list(map(str, lost(old, {"a": [{"b": True}]}))) == ["/c is missing", "/a/0/b was 1, and is True"]
    assert list(map(str, lost(old, {**old, "a": []}))) == ["/a was [{'b': 1}], and is []"]


def test_its_verbs_flags_settings_and_python_calls_are_still_there(promised):
    old, _ = promised
    assert {"boot", "expect_release"} <= old[".vm"]["Machine"].keys()
    assert "new_bundle" in old[".plugin"][".fixtures"]
    assert broken(promised, interface_of(TODAY)) == []


@pytest.mark.parametrize(
    ("log", "left"),
    [
        ("## 9.0\n- `apply --retry` is gone.\n- So is `Tries=`.\n- `sign` needs\n  `--why`.\n", []),
        ("## 9.0\n- `apply` has no --retry.\n- `sign --retry`\n- `Tries`\n", ["--retry", "--why"]),
        (
            "## 9.0\nNothing.\n## 8.0\n- `apply --retry`, `Tries`, `sign --why`\n",
            ["--retry", "--why", "Tries"],
        ),
    ],
    ids=["announced", "not-together", "in-another-section"],
)
def test_only_what_the_changelog_names_or_the_docs_do_not_show_may_go(promised, log, left):
    new = copy.deepcopy(promised[0])
    verbs = new[".command line"][".verbs"]
    del verbs["apply"][".options"]["--retry"], new[".settings"]["Tries"]
    verbs["sign"][".required"] = {"--why": None}
    del new[".plugin"][".fixtures"]["_left_as_it_is"]
    assert "boot" not in verbs
    assert sorted(names_of(loss)[-1] for loss in broken(promised, new, text=log, version="9.0")) == left


def test_a_lost_field_of_an_answer_is_noticed():
    assert changelog.lost_answers("info", lost({"rows": [{"no_such_field": 1}]}, {"rows": [{}]}))


def test_the_workstations_verbs_give_its_json_and_exit_statuses(last_release, tmp_path):
    for number in (1, 2):
        put(tmp_path, f"old/{number}/usr/large", noise("large", 300_000) + b"%d" % number)
        put(tmp_path, f"old/{number}/usr/only{number}", "")
    assert (
        last_release.answer("keygen", tmp_path / "old/key").keys()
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
        old = last_release.answer(*command.split(), cwd=tmp_path / "old")
        new = TODAY.answer(*command.split(), cwd=tmp_path / "new")
        assert old["exit status"] == new["exit status"] == ("missing" in command), (old, new)
        losses = lost(comparable(old, tmp_path / "old"), comparable(new, tmp_path / "new"))
        assert changelog.lost_answers(command.split()[0], losses) == [], command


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
