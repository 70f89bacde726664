"""The same build next year: on an empty cache, and without a network."""

import json
import os
import shutil
import sys

import pytest

import containers
import debian_images
from vm.maker import commit, edit, run

ABUPDATE = [sys.executable, "-m", "abupdate"]


def build(key_file):
    return [*ABUPDATE, "build", "--version=1", "--no-image", "--json", "--key", key_file]


def build_from_vendored(project, key_file):
    """In a clone. Returns the release's ID, and the size of the inputs."""
    clone, folder, cache = (project.with_name(name) for name in ("clone", "vendor", "cache"))
    commit(project)
    try:
        saved = json.loads(run(*ABUPDATE, "vendor", folder, "--json", cwd=project))
        run("git", "clone", project, clone)
        empty = {**os.environ, "ABUPDATE_CACHE": str(cache)}
        again = run("unshare", "--net", *build(key_file), "--vendor", folder, cwd=clone, env=empty)
        return json.loads(again)["id"], saved["size"]
    finally:
        for path in (folder, cache):
            shutil.rmtree(path, ignore_errors=True)


@pytest.mark.full
@pytest.mark.minutes(15)
def test_a_vendored_folder_gives_the_same_release(tmp_path, key_file, record_property):
    run(*ABUPDATE, "init", project := tmp_path / "app", "--template=python")
    made = json.loads(run(*build(key_file), cwd=project))
    again, size = build_from_vendored(project, key_file)
    record_property("summary", f"The Python template's inputs take {size / 1e6:.0f} MB.")
    assert again == made["id"]


@pytest.mark.full
@pytest.mark.minutes(15)
def test_a_dockerfiles_image_lasts_until_a_refresh_and_is_vendored(tmp_path, key_file, monkeypatch):
    run(*ABUPDATE, "init", project := tmp_path / "app", "--template=compose")

    def built(*options):
        made = json.loads(run(*build(key_file), *options, cwd=project))
        [mark] = (project / made["tree"]).glob("usr/lib/containers/**/downloaded")
        return made["id"], mark.read_bytes()

    with containers.registry(tmp_path) as registry:
        monkeypatch.setenv("REGISTRY_AUTH_FILE", str(tmp_path / "auth.json"))
        registry.push("busybox", [debian_images.layer("busybox")], Env=[debian_images.PATH])
        unlocked = f"{registry.host}/app:busybox\nRUN cat /proc/sys/kernel/random/uuid >/downloaded"
        edit(project / "app/Dockerfile", "busybox:1.37", unlocked)
        first, cached, refreshed = built(), built(), built("--refresh")
    assert first == cached
    assert refreshed[1] != first[1]
    assert build_from_vendored(project, key_file)[0] == refreshed[0]
