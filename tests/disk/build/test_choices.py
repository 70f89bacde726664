"""What a build takes from the project's memory. mkosi reads the project, and builds nothing."""

import shutil
from dataclasses import replace

import pytest

from abupdate.build.mkosi import choices
from abupdate.build.mkosi.choices import Request
from abupdate.build.mkosi.results import Results
from abupdate.build.mkosi.workspace import Workspace
from abupdate.build.project import lock, memory
from abupdate.errors import Error
from abupdate.host.archive import Archive
from systems import Systems
from trees import put

PROJECT = "[Output]\nImageId=box\n[Content]\nPackages=\n"


@pytest.fixture
def systems(tmp_path):
    return Systems(tmp_path)


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(folder := put(tmp_path, "project/mkosi.conf", PROJECT).parent)
    (folder / "mkosi.output").mkdir()
    return folder


@pytest.fixture
def choose(project, systems, tmp_path, monkeypatch):
    archive = Archive()
    monkeypatch.setenv("ABUPDATE_CACHE", str(tmp_path / "cache"))

    def make(key=None, trust=(), locked=False, **options):
        public = [systems.key(name).with_suffix(".key.pub") for name in trust]
        request = Request(output=project / "mkosi.output", project=project, trust=public, **options)
        chosen = choices.make(Workspace(project, archive, "build"), request, key and systems.public(key))
        choices.remember(project, "box", chosen.memory, locked=locked)
        return chosen

    return make


def test_later_builds_need_not_be_told_again(choose, systems):
    both = {systems.public("main"), systems.public("spare")}
    choose("main", ["spare"], profiles=["encrypted"], strategy="seed", sizes={"system": 8 << 30})
    later = choose(unsigned=True, locked=True)
    assert (set(later.trusted), later.record.profiles, later.record.development_key) == (
        both,
        ("encrypted",),
        "",
    )
    assert later.memory.disk_variables == {"ABUPDATE_STRATEGY": "seed", "ABUPDATE_SIZE_SYSTEM": str(8 << 30)}
    assert "cryptsetup-bin" in later.settings["Packages"]  # though the project empties that list

    development = choose()
    assert set(development.trusted) == {*both, development.development_key}
    assert set(choose("spare").trusted) == both


def test_giving_up_has_to_be_asked_for_and_is_recorded(choose, systems):
    choose("main", ["spare"], profiles=["multipath"])
    with pytest.raises(Error, match="devices would refuse the key"):
        choose("stranger")
    giving_up = {"retire": [f"{systems.key('main')}.pub"], "drop_profiles": ["multipath"]}
    with pytest.raises(Error, match="has to record what is given up"):
        choose("main", locked=True, **giving_up)
    choose("main", **giving_up)
    later = choose("main")
    assert (later.trusted, later.record.profiles) == ([systems.public("spare")], ())
    assert later.record.gives_up == (f"key:{systems.fingerprint('main')}", "profile:multipath")
    with pytest.raises(Error, match="no device takes it back"):
        choose("spare", ["main"])


def test_a_profile_for_debugging_does_not_follow_into_a_real_release(choose, project):
    put(project, "mkosi.profiles/debug.conf", "[Content]\nAutologin=yes\n")
    assert choose(profiles=["debug", "pi5"]).record.profiles == ("debug", "pi5")
    with pytest.raises(Error, match="would trust no key"):
        choose(unsigned=True)
    assert choose("main").record.profiles == ("pi5",)


def test_a_project_without_a_memory_learns_from_its_last_real_release(choose, project, systems):
    encrypted = {"usr/lib/abupdate/open-data": "#!/bin/sh"}
    shutil.copy(systems.bundle("1.0", ["main", "spare"], encrypted, stated=False), "mkosi.output")
    put(project, "mkosi.output/box_1.0.img.zst", "")
    later = choose("main")
    assert set(later.trusted) == {systems.public("main"), systems.public("spare")}
    assert (later.version, later.record.profiles) == ("1.0^1", ("encrypted",))
    assert list(memory.load(project, "box").flashed) == ["1.0"]


def test_the_built_release_is_held_to_the_memory(choose, project, systems):
    request, chosen = Request(output=project), choose("main")
    known = choices.check_built(chosen, request, systems.bundle("1", ["main", "own"]), "ID")
    assert (len(known.keys), len(known.public_keys), known.flashed) == (2, 1, {"1": "ID"})
    chosen, no_channel = replace(chosen, memory=known), {"etc/abupdate/abupdate.conf": ""}
    for slip, cause in (
        (systems.bundle("2"), f"lacks the key {systems.fingerprint('own')}"),
        (systems.bundle("3", ["main", "own"], no_channel), "lacks the Channel="),
        (systems.bundle("4", ["main", "own"], {"usr/lib/kernel/cmdline": "x" * 3000}), "cmdline"),
        (systems.bundle("5", ["main", "own"], gives_up=[f"key:{systems.fingerprint('own')}"]), "still has"),
    ):
        with pytest.raises(Error, match=cause):
            choices.check_built(chosen, request, slip, "ID")

    memory.save(project, "box", known)
    moving = choose("main", drop_channel="")
    elsewhere = {"etc/abupdate/abupdate.conf": "Channel=https://example.org/stable"}
    moved = systems.bundle("6", ["main", "own"], elsewhere, gives_up=moving.record.gives_up)
    assert choices.check_built(moving, request, moved, "ID").server not in ("", known.server)
    assert choose("main").record.gives_up == (f"channel:{known.server}",)


def test_a_development_image_is_named_so_and_replaces_no_flashed_release(choose, project, systems, tmp_path):
    def results(chosen, salt):
        (built := tmp_path / salt).mkdir()
        shutil.copy(systems.bundle("1", files={"salt": salt}), built)
        for suffix in (".cdx.json", ".img", ".img.zst", ".img.bmap"):
            put(built, f"box_1{suffix}", salt)
        return Results(built, Request(output=project / "mkosi.output", compatible="box", version="1"), chosen)

    assert results(choose(), "first").deliver(None)["image"].name == "box-development_1.img.zst"
    real = results(choose("main"), "real")
    assert [real.deliver(None)["image"]] == list(project.glob("mkosi.output/*.img.zst"))
    memory.save(project, "box", replace(memory.load(project, "box"), flashed={"1": real.id}))
    with pytest.raises(Error, match="which cards may have"):
        results(choose(), "again").protect_flashed()


@pytest.mark.parametrize("damage", ['"keys": []', '"keys": {"0123456789abcdef": "00"}', '"profiles": "pi5"'])
def test_a_damaged_memory_is_not_taken_for_an_empty_one(project, damage):
    put(project, lock.FILE, '{"format": 1, "devices": {"box": {"memory": {' + damage + "}}}}")
    with pytest.raises(Error, match=r"abupdate\.lock cannot be read"):
        memory.load(project, "box")
