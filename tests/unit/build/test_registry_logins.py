"""Reading the files in which Podman and Docker keep their logins."""

import json

import pytest

from abupdate.build.containers import logins
from abupdate.errors import Error
from trees import put


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_docker_hub_is_found_under_dockers_name_for_it(tmp_path, monkeypatch, encoding):
    text = '{"auths": {\r\n"https://index.docker.io/v1/": {"auth": "YTpi"}, "empty.example.com": {}}}\r\n'
    monkeypatch.setenv("REGISTRY_AUTH_FILE", str(put(tmp_path, "auth.json", text.encode(encoding))))
    assert json.loads(logins.for_server("docker.io")) == {"auths": {"docker.io": {"auth": "YTpi"}}}


@pytest.mark.parametrize("text", ['{"auths": {', "[]", '{"auths": {"docker.io": "YTpi"}}'])
def test_a_damaged_file_is_named(tmp_path, monkeypatch, text):
    monkeypatch.setenv("REGISTRY_AUTH_FILE", str(put(tmp_path, "auth.json", text)))
    with pytest.raises(Error, match=r"auth\.json is no file of registry logins"):
        logins.for_server("docker.io")
