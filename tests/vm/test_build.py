"""What a maker gives to `abupdate build`, and what it refuses."""

import json
import os
from pathlib import Path

import pytest

from abupdate.boot import entries
from abupdate.disk.fat import Fat
from abupdate.host import cache
from abupdate.service.access import Access
from abupdate.signing import keys
from abupdate.vm import prepare_disk
from stories import hat
from trees import put


@pytest.fixture
def build_with(cli, scratch, image_key):
    def run(*options, status=0):
        command = ["build", "--json", "--extra-tree=extra", "--key=env:SECRET", *options]
        with cache.locked("tests-build"):
            result = cli(
                *command, cwd=scratch, env={**os.environ, "SECRET": image_key.read_text()}, status=status
            )
            answer = json.loads(result.stdout)
            if not status:
                Path(answer["tree"]).rename(scratch / "tree")
        return answer, result.stderr

    return run


@pytest.mark.full
@pytest.mark.strategy("snapshot")
def test_a_release_with_the_makers_keys_and_hat(built, build_with, scratch, image_key):
    following = keys.generate(scratch / "next")
    put(scratch / "extra", *hat(1)["devicetree"].made_from(built / "tree"))
    files, _ = build_with("--version=1.1", "--trust=next.pub")
    assert keys.trusted_by(scratch / "tree") == set(
        map(keys.public_of, (following, keys.load_private(image_key)))
    )
    assert not (scratch / ".abupdate").exists()
    listed = {
        component["name"] for component in json.loads((scratch / files["sbom"]).read_text())["components"]
    }
    assert {"abupdate", "systemd", "linux-image-arm64"} <= listed
    with Access(scratch / files["raw_image"]).reading() as disk:
        assert b"revision" in devicetree_of(disk)
    with Access(prepare_disk(scratch / files["raw_image"], scratch / "card.img")).reading() as disk:
        assert not devicetree_of(disk)


@pytest.mark.strategy("snapshot")
@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("etc/systemd/system/abupdate-supervisor.service", "abupdate-supervisor.service is not enabled"),
        pytest.param("usr/bin/abupdate", "its updater does not run", marks=pytest.mark.full),
    ],
)
def test_a_release_that_could_not_take_the_next_is_refused(built, build_with, scratch, path, cause):
    (link := scratch / "extra" / path).parent.mkdir(parents=True)
    link.symlink_to("/dev/null")
    answer, _ = build_with("--no-image", status=1)
    assert f"could not take the next update: {cause}" in answer["error"]
    assert not list(scratch.glob("mkosi.output/*"))


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("mkosi.extra/opt/app/.env", "git ignores mkosi.extra/opt/app/.env"),
        ("mkosi.extra/boot/config.txt", "mkosi.extra/boot/firmware/config.txt"),
        ("mkosi.extra/usr/lib/abupdate/devicetree", "dtoverlay="),
        pytest.param("web/.env", "web/.env, but it would ship as /srv/web/.env", marks=pytest.mark.full),
        pytest.param("web/signing.pem", "/srv/web/signing.pem holds the private key", marks=pytest.mark.full),
    ],
)
@pytest.mark.minutes(1)
def test_a_secret_or_a_misplaced_file_stops_the_build(cli, tmp_path, key_file, name, cause):
    put(tmp_path, "mkosi.conf", "")
    put(tmp_path, ".gitignore", ".env")
    put(tmp_path, "web/index.html", "Hello")
    put(tmp_path, "mkosi.postinst", '#!/bin/sh\ncp -r web "$BUILDROOT/srv"\n', 0o755)
    put(tmp_path, name, key_file.read_text() if name.endswith(".pem") else "TOKEN=secret")
    with cache.locked("tests-build"):
        assert cause in cli("build", "--no-image", f"--key={key_file}", cwd=tmp_path, status=1).stderr
    assert not list(tmp_path.glob("mkosi.output/*"))


def devicetree_of(disk):
    esp, name = Fat(disk.data.mount.with_name("partitions") / "esp"), entries.name_of(disk.default)
    entry = entries.decode(name, esp.read(f"{entries.FOLDER}/{name}"))
    return entry.devicetree and esp.read(entry.devicetree)
