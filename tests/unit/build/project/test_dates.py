"""A changed file is newer than the one that it replaces, and the same sources give the same dates."""

import importlib.util
import os
import py_compile
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest

from abupdate.build.project import dates
from abupdate.build.steps import bytecode
from abupdate.encode import pack
from abupdate.errors import Error
from trees import delta_of, noise, picture, put

EPOCH = 1_767_225_600


@pytest.fixture
def tree(tmp_path):
    for name in ("srv/www/index.html", "srv/www/style.css", "usr/bin/app", "usr/lib/os-release"):
        put(tmp_path / "tree", name, "one")
    return tmp_path / "tree"


def build(tree, after=EPOCH, *, record=True):
    release = pack.describe(tree, version="1", compatible="box")
    dated, made = dates.assign(tree, release, dates.load(tree.parent, "box"), after=after)
    assert dated == pack.describe(tree, version="1", compatible="box")
    if record:
        dates.save(tree.parent, "box", made)
    return {name.decode(): facts["mtime"] // 10**9 for name, facts in picture(tree).items()}


def test_each_change_is_later_even_one_back_to_the_old_text(tree):
    first = build(tree)
    assert min(first.values()) > EPOCH  # the date of every file in the first release of abupdate
    put(tree, "srv/www/index.html", "two")
    second = build(tree)
    put(tree, "srv/www/index.html", "one")
    third = build(tree)
    for name in ("srv/www/index.html", "srv/www"):
        assert first[name] < second[name] < third[name]
    assert first["usr/bin/app"] == third["usr/bin/app"]


def test_a_removed_file_dates_its_folder_and_a_hard_link_its_inode(tree):
    first = build(tree)
    (tree / "srv/www/style.css").unlink()
    second = build(tree)
    assert second["srv/www"] > first["srv/www"]
    put(tree, "srv/www/index.html", "two")
    (tree / "usr/bin/app").unlink()
    (tree / "usr/bin/app").hardlink_to(tree / "srv/www/index.html")
    assert build(tree)["usr/bin/app"] > max(second.values())


def test_neither_the_clock_nor_the_version_changes_the_record(tree):
    first, record = build(tree), (tree.parent / dates.FILE).read_bytes()
    put(tree, "srv/www/index.html", "one")
    put(tree, "usr/lib/os-release", "IMAGE_VERSION=2")
    assert build(tree, after=EPOCH + 999) == first
    assert (tree.parent / dates.FILE).read_bytes() == record


def test_one_line_among_thousands_of_files_stays_a_small_update(tree, tmp_path, key):
    for number in range(6000):
        put(tree, f"srv/www/{number}.js", noise(number, 20))
    before = build(tree)
    shutil.copytree(tree, tmp_path / "old")
    put(tree, "srv/www/index.html", "two")
    after = build(tree)
    assert len(after.items() - before.items()) < 200
    assert delta_of(tmp_path / "old", tree, tmp_path / "delta.abu", key).stat().st_size < 5000


def test_builds_that_record_nothing_are_ordered_by_their_commits(tree):
    def commit(date):
        for command in ("init", "add .", "-c user.name=test -c user.email=test@example.com commit -m all"):
            environment = {**os.environ, "GIT_COMMITTER_DATE": f"{date} +0000"}
            subprocess.run(
                ["git", *command.split()], cwd=tree, env=environment, check=True, capture_output=True
            )

    def page(text, date=None, *, record=False):
        put(tree, "srv/www/index.html", text)
        if date:
            commit(date)
        return build(tree, dates.of_checkout(host, tree), record=record)["srv/www/index.html"]

    host = SimpleNamespace(command=lambda *words: words)
    assert dates.of_checkout(host, tree) == 0
    recorded = build(tree)["srv/www/index.html"]
    assert recorded < page("two", EPOCH + 100) < page("six", EPOCH + 200) < page("ten", record=True)


def test_a_merge_of_two_records_takes_the_later_line(tmp_path):
    text = "<<<<<<< HEAD\r\nbox /a 7 {0}\r\n=======\r\nbox /a 5 {1}\r\n>>>>>>> other\r\nother /a 9 {1}\r\n"
    put(tmp_path, dates.FILE, text.format("a" * 16, "b" * 16).encode("utf-8-sig"))
    assert dates.load(tmp_path, "box") == {"/a": (7, "a" * 16)}
    dates.save(tmp_path, "box", {})
    assert dates.load(tmp_path, "other") == {"/a": (9, "b" * 16)}
    put(tmp_path, dates.FILE, "box /a soon\n")
    with pytest.raises(Error, match="line 1 cannot be read"):
        dates.load(tmp_path, "box")


def test_any_name_of_a_folder_survives_the_record(tree):
    put(tree, os.fsdecode(b"a #b;\n\xff:0/2/file"), "one")
    first = dates.assign(tree, pack.describe(tree, version="1", compatible="box"), {}, after=1)[1]
    dates.save(tree.parent, "box", first)
    assert dates.load(tree.parent, "box") == first


@pytest.mark.parametrize("mode", py_compile.PycInvalidationMode)
def test_bytecode_serves_after_a_new_date_but_never_for_other_source(tmp_path, mode, monkeypatch):
    monkeypatch.delenv("PYTHONPYCACHEPREFIX", raising=False)  # a release has it beside the source
    monkeypatch.setattr(sys, "pycache_prefix", None)

    def load(name):
        command = [sys.executable, "-Bv", "-c", f"import {name}; print({name}.x)"]
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
        compiled = importlib.util.cache_from_source(str(tmp_path / f"{name}.py"))
        return result.stdout, f"code object from {compiled!r}" in result.stderr

    for name in ("same", "edited"):
        py_compile.compile(put(tmp_path, f"{name}.py", "x = 1"), invalidation_mode=mode)
    put(tmp_path, "edited.py", "x = 22")
    bytecode.untie_from_dates(tmp_path)
    os.utime(tmp_path / "same.py", (EPOCH, EPOCH))
    assert (load("same"), load("edited")) == (("1\n", True), ("22\n", False))
