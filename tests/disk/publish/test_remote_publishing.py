"""Publishing to servers."""

import json
import os
import re
import subprocess
import sys
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

import hosts
import s3_quirks
from abupdate.errors import Code, Error
from abupdate.publish import location, s3
from abupdate.publish.remote import RemoteFolder, server_at
from sites import certificate
from trees import bundle_of, noise, put

TO = "s3://updates/box"
KEY = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")
ODD_FOLDERS = ["kiosk#2", "kiosk?", "kiosk%232", "a b+c&d=e;f", "kiosk:2@home", "[k]iosk*", 'ü "\\~']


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


def without(environment, *names):
    return {name: text for name, text in environment.items() if name not in names}


def as_remote(environment):
    """The same bucket, as the remote `mine` of rclone's configuration."""
    settings = {"TYPE": "s3", "PROVIDER": "Other", "ENV_AUTH": "true", "NO_CHECK_BUCKET": "true"}
    settings["ENDPOINT"] = environment["AWS_ENDPOINT_URL"]
    return environment | {f"RCLONE_CONFIG_MINE_{name}": text for name, text in settings.items()}


def stems(pattern, text):
    return [name.rpartition("_")[0] or name for name in re.findall(pattern, text)]


def test_it_fetches_only_the_bases_and_uploads_the_index_last(tmp_path, publish, bundle):
    with hosts.s3(tmp_path / "s3", login=False) as (bucket, environment):
        for version in "12":
            publish(environment, bundle(version), "--no-flashed", channel="beta")
        answer = publish(environment, bundle("3"), "--deltas=1", "--debug", channel="beta")
        assert stems(r"request: GET \S*/(box_\S+)", answer["said"]) == ["box_2"]
        uploads = stems(r"request: PUT \S*/([^./][^/\s]*)\n", answer["said"])
        assert uploads == ["box_3", "box_3_from_2", "beta.index"]
        caching = []
        for name in (answer["files"][0], "beta.index"):
            with urllib.request.urlopen(f"{environment['AWS_ENDPOINT_URL']}/updates/box/{name}") as response:
                caching.append(response.headers["Cache-Control"])
        assert caching == ["public, max-age=31536000, immutable", "public, max-age=60"]

        promoted = publish(environment, "3", "--from=beta", "--rollout=10")
        assert (promoted["files"], "Fetching" in promoted["said"]) == (["stable.index"], False)
        stray = put(bucket, f"box/box_0_{'0' * 24}.abu", "no index names it")
        assert publish(environment, "--prune", "--yes")["deleted"] == [stray.name]
        assert publish(environment, "--list")["releases"][0]["rollout"] == 10
        assert len(list((bucket / "box").iterdir())) == 3 + 2 + 2, "bundles, deltas and indexes"

        notes = put(tmp_path, "notes", "What is new")
        name, _ = publish(environment, "3", "--notes", notes)["files"]
        assert (bucket / "box" / name).read_text() == "What is new"


def test_jobs_at_once_lose_no_change_and_an_abandoned_lock_expires(tmp_path, publish, bundle):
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
        assert "Host key verification failed" in publish(environment, "--list", to=to, status=1)["error"]


def test_ssh_logs_in_once_and_as_its_configuration_says(tmp_path, publish, bundle):
    with (
        hosts.sshd(jump := tmp_path / "jump") as (first, environment),
        hosts.sshd(inner := tmp_path / "inner") as (second, _),
    ):
        (inner / "user").rename(key := inner / "a key")
        config = f"""
            HostName 127.0.0.1
            User root
            Host gate
                Port {first.rpartition(":")[2]}
                IdentityFile {jump}/user
                UserKnownHostsFile {jump}/known_hosts
            Host www
                Port {second.rpartition(":")[2]}
                ProxyJump gate
                IdentityFile {jump}/user
                IdentityFile "{key}"
                UserKnownHostsFile {jump}/known_hosts {inner}/known_hosts
                RemoteCommand tmux
                RequestTTY force
        """
        put(jump, "ssh_config", config)
        environment["SSH_AUTH_SOCK"] = str(tmp_path / "an-agent-that-has-ended")
        publish(environment, bundle("1"), to=f"ssh://www{tmp_path}/www")
        assert (tmp_path / "www/stable.index").exists()
        assert [(work / "log").read_text().count("Accepted publickey") for work in (jump, inner)] == [1, 1]

        key.unlink()
        refused = publish(environment, "1", to=f"ssh://www{tmp_path}/www", status=1)
        assert (refused["code"], "Permission denied" in refused["error"]) == ("unreachable", True)
        assert (jump / "log").read_text().count("Accepted publickey") == 2, "a failed login is not repeated"


def test_over_ssh_large_files_links_and_old_locks(tmp_path, publish, bundle, monkeypatch):
    with hosts.sshd(tmp_path / "ssh") as (url, environment):
        os.utime(lock := put(tmp_path, "www/.lock-of-a-killed-job", ""), (0, 1e9))
        publish(environment, bundle("1"), to=f"{url}{tmp_path}/www")
        assert not lock.exists()
        refused = publish(environment, bundle("2"), to=f"{url}{tmp_path}/www/stable.index/box", status=1)
        assert (refused["code"], "stable.index/box" in refused["error"]) == ("refused", True)

        monkeypatch.setenv("PATH", environment["PATH"])
        large = put(tmp_path, "large", noise("large", 9_000_001))
        # The home folder is no test's to write to, so the path leaves it again.
        with closing(server_at(f"{url}/~/..{tmp_path}/other")) as server:
            server.upload(large, "file", caching="")
            (tmp_path / "other/link").symlink_to("file")
            (tmp_path / "other/folder").mkdir()
            assert {name: file.size for name, file in server.list().items()} == dict.fromkeys(
                ("file", "link"), 9_000_001
            )
            server.download("link", tmp_path / "back")
        assert (tmp_path / "back").read_bytes() == large.read_bytes()


@pytest.mark.parametrize("scheme", ["s3", "rclone", "ssh"])
def test_the_path_is_literal(tmp_path, publish, bundle, monkeypatch, scheme):
    with (hosts.sshd if scheme == "ssh" else hosts.s3)(tmp_path / "host") as (place, environment):
        if scheme == "ssh":
            top, url = tmp_path / "www", f"{place}{tmp_path}/www"
        else:
            top, url = place, {"s3": "s3://updates", "rclone": "rclone://mine/updates"}[scheme]
            environment = as_remote(environment)
        other = put(top, "kiosk/stable.index", "another product's")
        publish(environment, bundle("1"), to=f"{url}/{ODD_FOLDERS[0]}")
        assert (top / ODD_FOLDERS[0] / "stable.index").exists()

        monkeypatch.setattr(os, "environ", environment)
        for name in ODD_FOLDERS[1:]:
            with closing(server_at(f"{url}/{name}/")) as server:
                server.replace(other, "file", caching="no-store")
                assert list(server.list()) == ["file"]
        assert sorted(path.name for path in top.iterdir()) == sorted(["kiosk", *ODD_FOLDERS])
        assert (list(other.parent.iterdir()), other.read_text()) == ([other], "another product's")


@pytest.mark.parametrize(
    "to",
    [
        "s3://updates/kiosk/../other",
        "s3://updates//kiosk",
        "s3://updates#2/kiosk",
        "s3://updates/kio\tsk",
        "s3://updates/kiosk?X-Amz-Signature=hunter2",
        "s3://id:hunter2/more@updates/kiosk",
        "ssh://me:12/hunter2@host/www",
        "ssh://host:port/www",
        "ssh://-host/www",
        "rclone://mine,pass=hunter2/www",
    ],
)
def test_a_place_that_could_be_read_in_two_ways_is_refused(to):
    with pytest.raises(Error) as raised:
        location.parse(to)
    assert (raised.value.code, "hunter2" in str(raised.value)) == (Code.INVALID_ARGUMENT, False)


@pytest.mark.parametrize("host", s3_quirks.HOSTS)
def test_hosts_that_refuse_parts_of_s3(tmp_path, publish, bundle, monkeypatch, host):
    with hosts.s3(tmp_path / "s3") as (bucket, direct), s3_quirks.imitating(host, direct) as mock:
        for version in "12":
            answer = publish(mock.environment, bundle(version))
        assert len(answer["releases"][1]["deltas"]) == 1
        stray = put(bucket, f"box/box_0_{'0' * 24}.abu", "no index names it")
        assert publish(mock.environment, "--prune", "--yes")["deleted"] == [stray.name]
        assert len(list((bucket / "box").iterdir())) == 4

        monkeypatch.setattr(os, "environ", mock.environment)
        large, server = put(tmp_path, "large", noise("large", s3.PART + 1)), server_at(TO)
        server.upload(large, "large", caching="no-store")
        server.download("large", tmp_path / "back")
        server.delete("what is gone already")
        assert (tmp_path / "back").read_bytes() == large.read_bytes()
        assert not mock.refused


@pytest.mark.parametrize("host", s3_quirks.HOSTS)
def test_the_imitations_refuse_debians_rclone(tmp_path, host):
    with hosts.s3(tmp_path / "s3") as (bucket, direct), s3_quirks.imitating(host, direct) as mock:
        put(bucket, "there", "text")
        for paths in (
            [put(tmp_path, "here", "text"), "mine:updates/new"],
            ["mine:updates/there", tmp_path / "got"],
        ):
            command = ["rclone", "copyto", "--retries=1", "--low-level-retries=1", *paths]
            subprocess.run(command, env=as_remote(mock.environment), capture_output=True)
        assert set(mock.refused) == {
            {"r2": "versionId", "b2": "x-amz-acl", "google": "accept-encoding"}[host]
        }


def test_an_rclone_remote_on_r2(tmp_path, publish, bundle):
    with hosts.s3(tmp_path / "s3") as (bucket, direct), s3_quirks.imitating("r2", direct) as mock:
        publish(as_remote(mock.environment), bundle("1"), to="rclone://mine/updates/box")
        assert (mock.refused, (bucket / "box/stable.index").exists()) == ([], True)


def test_a_large_upload_that_fails_leaves_no_parts(tmp_path, monkeypatch):
    with hosts.s3(tmp_path / "s3") as (bucket, direct), s3_quirks.imitating("b2", direct) as mock:
        monkeypatch.setattr(os, "environ", mock.environment)
        begun = b"<InitiateMultipartUploadResult><UploadId>7</UploadId></InitiateMultipartUploadResult>"
        mock.next_answers += [(200, begun), (403, b"<Error><Code>AccessDenied</Code></Error>"), (204, b"")]
        with pytest.raises(Error, match="AccessDenied"):
            server_at(TO).upload(put(tmp_path, "large", bytes(s3.PART + 1)), "large", caching="no-store")
        assert (mock.last, list(bucket.iterdir())) == ("DELETE /updates/box/large?uploadId=7", [])


def test_a_listing_is_whole_or_fails(tmp_path, monkeypatch):
    with hosts.s3(tmp_path / "s3") as (bucket, direct), s3_quirks.imitating("b2", direct) as mock:
        names = [put(bucket, f"box/{number:04}", "").name for number in range(1001)]
        put(bucket, "box/inner/file", "")
        monkeypatch.setattr(os, "environ", mock.environment)
        mock.next_answers += [(503, b""), (200, b"<html>Welcome</html>")]
        with pytest.raises(Error, match="is no listing"):
            server_at(TO).list()
        assert sorted(server_at(TO).list()) == names


def test_https_needs_a_trusted_certificate(tmp_path, publish, bundle):
    certificate(tmp_path, "host", certificate(tmp_path, "ca"))
    with (
        hosts.s3(tmp_path / "s3") as (_, direct),
        s3_quirks.imitating("r2", direct, certificate=tmp_path / "host.pem") as mock,
    ):
        refused = publish(mock.environment, first := bundle("1"), status=1)
        assert (refused["code"], "AWS_CA_BUNDLE" in refused["hint"]) == ("tls-failed", True)
        publish(mock.environment | {"AWS_CA_BUNDLE": str(tmp_path / "ca.pem")}, first)


@pytest.mark.parametrize("source", ["profile", "program", "service"])
def test_the_login_comes_from_where_aws_tools_look(tmp_path, publish, bundle, source):
    with hosts.s3(tmp_path / "s3") as (bucket, direct), s3_quirks.imitating("r2", direct) as mock:
        environment = without(mock.environment, *KEY)
        login = {"AccessKeyId": "maker", "SecretAccessKey": hosts.SECRET, "Version": 1}
        if source == "service":
            login |= {"Token": "a-token", "Expiration": "2999-01-01T00:00:00Z"}
            mock.documents["/login"] = json.dumps(login).encode()
            environment["AWS_CONTAINER_CREDENTIALS_FULL_URI"] = f"{environment['AWS_ENDPOINT_URL']}/login"
        else:
            config = f"[profile work]\nendpoint_url = {environment.pop('AWS_ENDPOINT_URL')}\nregion = auto\n"
            keys = "[default]\naws_access_key_id = another\naws_secret_access_key = another\n"
            if source == "program":
                config += f"credential_process = cat '{put(tmp_path, 'a login', json.dumps(login))}'\n"
            else:
                keys += f"[work]\naws_access_key_id = maker\naws_secret_access_key = {hosts.SECRET}\n"
                keys += "aws_session_token = a+token/=\n"
            environment |= {
                "AWS_PROFILE": "work",
                "AWS_CONFIG_FILE": str(put(tmp_path, "config", config)),
                "AWS_SHARED_CREDENTIALS_FILE": str(put(tmp_path, "credentials", keys)),
            }
        assert hosts.SECRET not in publish(environment, bundle("1"), "--debug")["said"]
        assert (mock.refused, (bucket / "box/stable.index").exists()) == ([], True)
