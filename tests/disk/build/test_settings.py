"""Each of mkosi's settings works, or is refused."""

import re
from pathlib import Path

import pytest

from abupdate.build.mkosi.workspace import Workspace
from abupdate.build.project import settings
from abupdate.errors import Error
from abupdate.host.archive import Archive
from trees import put


@pytest.fixture
def read(tmp_path, monkeypatch):
    archive = Archive()
    monkeypatch.setenv("ABUPDATE_CACHE", str(tmp_path / "cache"))

    def settings_of(text):
        return Workspace(put(tmp_path, "project/mkosi.conf", text).parent, archive, "build").settings([])

    return settings_of


@pytest.mark.parametrize(
    ("section", "line", "hint"),
    [
        ("Content", "Ssh=yes", "setup.txt"),
        ("Content", "KernelModulesExclude=btusb", "keep-modules"),
        ("Output", "Seed=9eede956-7667-4ba6-88b1-2197c419672a", "own IDs"),
        ("Validation", "SecureBoot=yes", "Take it out"),
    ],
)
def test_a_setting_without_effect_is_named_with_its_line(read, section, line, hint):
    with pytest.raises(
        Error, match=rf"mkosi.conf, line 2: {line.partition('=')[0]}= has no effect"
    ) as refusal:
        read(f"[{section}]\n{line}\n")
    assert hint in refusal.value.hint


def test_a_file_that_mkosi_takes_as_a_setting_is_named(read, tmp_path):
    put(tmp_path, "project/mkosi.repart/10-root.conf", "")
    with pytest.raises(Error, match=r"mkosi\.repart: RepartDirectories= has no effect"):
        read("")


def test_the_working_settings_are_mkosis_and_are_those_in_the_docs(read, tmp_path, monkeypatch):
    monkeypatch.setenv("INDEX", "mine")
    (tmp_path / "project/mkosi.output").mkdir(parents=True)
    found = read("[Build]\nEnvironment=INDEX\n[Content]\nPackages=tree\n")
    assert found["Environment"]["INDEX"] == "mine"
    assert found.keys() > settings.WORKING
    page = (Path(__file__).parents[3] / "docs/projects.md").read_text()
    table = page.partition("### Which settings work")[2].partition("\n#")[0]
    assert set(re.findall(r"`(\w+)=`", "".join(re.findall(r"(?m)^\|.*", table)))) == settings.WORKING


def test_an_empty_list_that_would_drop_abupdate_s_own_is_named(read):
    with pytest.raises(Error, match="line 2: an empty ExtraTrees= also drops"):
        read("[Content]\nExtraTrees=\n")


def test_no_script_is_handed_the_signing_key(read, key_file, monkeypatch):
    monkeypatch.setenv("SIGNING_KEY", key_file.read_text())
    with pytest.raises(Error, match="would give the signing key in SIGNING_KEY"):
        read("[Build]\nEnvironment=SIGNING_KEY\n")
