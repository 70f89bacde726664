"""Publishing to servers."""

import json
import os
import re
import subprocess
import sys
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest

import hosts
from abupdate.build.publishing.remote import RemoteFolder
from abupdate.errors import Error
from trees import bundle_of, noise, put

TO = "s3://updates/box"


@pytest.fixture
def bundle(tmp_path, key):
    def make(version):
        put(tmp_path / version, "large", noise("large", 300_000) + version.encode())
        return bundle_of(
            tmp_path / version, tmp_path / f"{version}.abu", key, version=version, compatible="box"
        )

    return make


@pytest.fixture
def publish(cli, key_file):
    def run(environment, *arguments, to=TO, channel="stable", status=0):
        options = ["--to", to, "--channel", channel, "--key", key_file, "--json"]
        result = cli("publish", *arguments, *options, env=environment, status=status)
        return {**json.loads(result.stdout), "said": result.stderr}

    return run


def stems(pattern, text):
    return [name.rpartition("_")[0] or name for name in re.findall(pattern, text)]


def test_it_fetches_only_the_bases_and_uploads_the_index_last(tmp_path, publish, bundle):
    with hosts.s3(tmp_path / "s3", login=False) as (bucket, environment):
        for version in "12":
            publish(environment, bundle(version), channel="beta")
        answer = publish(environment, bundle("3"), "--deltas=1", "--debug", channel="beta")
        assert stems(r"running rclone .* copyto .*-- :s3:\S*/(box_\S+) /", answer["said"]) == ["box_2"]
        uploads = stems(r"running rclone .*max-age.* :s3:\S*/(\S+)\n", answer["said"])
        assert uploads == ["box_3", "box_3_from_2", "beta.index"]
        caching = []
        for name in (answer["files"][0], "beta.index"):
            with urllib.request.urlopen(f"{environment['AWS_ENDPOINT_URL']}/updates/box/{name}") as response:
                caching.append(response.headers["Cache-Control"])
        assert caching == ["public, max-age=31536000, immutable", "public, max-age=60"]

        promoted = publish(environment, "3", "--from=beta", "--rollout=10")
        assert (promoted["files"], "Fetching" in promoted["said"]) == (["stable.index"], False)
        stray = put(bucket, f"box/box_0_{'0' * 24}.abu", "no index names it")
        assert publish(environment, "--prune")["deleted"] == [stray.name]
        assert publish(environment, "--list")["releases"][0]["rollout"] == 10
        assert len(list((bucket / "box").iterdir())) == 3 + 2 + 2, "bundles, deltas and indexes"


def test_jobs_at_once_lose_no_change_and_an_abandoned_lock_gives_way(tmp_path, publish, bundle):
    with hosts.s3(tmp_path / "s3") as (bucket, environment), ThreadPoolExecutor() as pool:
        os.utime(put(bucket, "box/.lock-of-a-killed-job", ""), (0, 1e9))
        bundles = list(map(bundle, "123"))
        list(pool.map(lambda path: publish(environment, path, "--deltas=0"), bundles))
        assert [release["version"] for release in publish(environment, "--list")["releases"]] == [
            "1",
            "2",
            "3",
        ]
        assert not list(bucket.glob("box/.*"))


def test_a_change_past_the_lock_is_not_overwritten(tmp_path, publish, bundle, monkeypatch):
    with hosts.s3(tmp_path / "s3") as (bucket, environment):
        publish(environment, bundle("1"))
        monkeypatch.setattr(os, "environ", environment)
        with (folder := RemoteFolder(TO)).opened(write=True):
            put(bucket, "box/stable.index", "uploaded by hand")
            with pytest.raises(Error, match="someone else may have changed"):
                folder.finish([], "stable.index")
        assert (bucket / "box/stable.index").read_text() == "uploaded by hand"


def test_a_wrong_login_is_named_and_shown_nowhere(tmp_path, bundle, key_file):
    with hosts.s3(tmp_path / "s3") as (_, environment):
        wrong = {"AWS_ACCESS_KEY_ID": "a-wrong-name", "AWS_SECRET_ACCESS_KEY": "a-wrong-secret"}
        options = ["--to", TO, "--channel=stable", "--key", key_file, "--debug"]
        command = [sys.executable, "-m", "abupdate", "publish", bundle("1"), *options]
        result = subprocess.run(command, env=environment | wrong, capture_output=True, text=True)
    assert (result.returncode, f"abupdate: {TO}: " in result.stderr, "403" in result.stderr) == (
        1,
        True,
        True,
    )
    assert "a-wrong" not in result.stdout + result.stderr


def test_over_ssh_to_a_known_host_only(tmp_path, publish, bundle):
    with hosts.sshd(tmp_path / "ssh") as (url, environment):
        to = f"{url}{tmp_path}/www/a box"
        for version in "12":
            answer = publish(environment, bundle(version), to=to)
        assert len(answer["releases"][1]["deltas"]) == 1
        assert len(list((tmp_path / "www/a box").iterdir())) == 4
        assert (
            publish(environment, "--list", to=str(tmp_path / "www/a box"))["releases"] == answer["releases"]
        )
        (tmp_path / "ssh/known_hosts").write_text("")
        assert "key is unknown" in publish(environment, "--list", to=to, status=1)["error"]
