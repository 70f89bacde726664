"""Images from a real registry, stored in a tree, and read back by the real Podman."""

import io
import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import pytest

import containers
from abupdate.build.containers import fetch, quadlets, store
from abupdate.build.project import dates
from abupdate.build.steps import bytecode
from abupdate.encode import pack
from abupdate.errors import Error
from abupdate.host import tools
from containers import layer, podman
from trees import CAPABILITY, delta_of, picture, put

pytestmark = pytest.mark.xdist_group("containers")

UNIT = f"{quadlets.FOLDERS[0]}/app.container"
XATTR = {"SCHILY.xattr.security.capability": CAPABILITY.decode(errors="surrogateescape")}
LAYERS = [
    layer(
        ("bin/", b"", {}),
        ("bin/ping", b"ping", {"mode": 0o755, "pax_headers": XATTR}),
        ("bin/su", b"su", {"mode": 0o4755}),
        ("bin/sudo", b"", {"type": tarfile.LNKTYPE, "linkname": "bin/su", "mode": 0o4755}),
        ("data/", b"", {"uid": 999, "gid": 998, "mode": 0o2770}),
        ("data/deleted", b"secret", {}),
        ("data/kept", b"old", {"uid": 70000}),
        ("emptied/", b"", {}),
        ("emptied/old", b"old", {}),
        ("now-a-file/", b"", {}),
        ("now-a-file/old", b"old", {}),
        ("outside", b"", {"type": tarfile.SYMTYPE, "linkname": "/etc/passwd"}),
    ),
    layer(
        ("data/", b"", {"uid": 999, "gid": 998, "mode": 0o2770}),
        ("data/.wh.deleted", b"", {}),
        ("data/kept", b"new", {"uid": 999, "mode": 0o600}),
        ("emptied/", b"", {}),
        ("emptied/.wh..wh..opq", b"", {}),
        ("emptied/new", b"new", {}),
        ("implied/file", b"", {}),
        ("now-a-file", b"file", {}),
    ),
]


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with containers.registry(work := tmp_path_factory.mktemp("registry")) as registry:
        yield registry, work / "auth.json"


@pytest.fixture
def registry(served, monkeypatch):
    monkeypatch.setenv("REGISTRY_AUTH_FILE", str(served[1]))
    return served[0]


@pytest.fixture
def build(tmp_path, monkeypatch):
    """Does what a build does for one quadlet. Returns the tree, and the digests for the lock file."""
    tree = tools.ensure()
    (project := tmp_path / "project").mkdir()

    def run(image, pins=None, name="tree"):
        for folder in (name, "fetched"):
            shutil.rmtree(tmp_path / folder, ignore_errors=True)
        put(tmp_path / name, UNIT, f"[Container]\r\nImage={image}\r\n".encode("utf-8-sig"))
        with monkeypatch.context() as patch:
            patch.setenv("ABUPDATE_CACHE", str(tmp_path / "cache"))
            pins = fetch.fetch_all(tree, project, [(tmp_path / name, "")], pins or {}, tmp_path / "fetched")
        store.install(tmp_path / name, project, tmp_path / "fetched")
        return tmp_path / name, pins

    return run


def unpacked(tree):
    [root] = tree.glob(f"{store.STORE}/overlay/*/diff")
    return root


def undated(tree):
    return {name: {**facts, "mtime": None} for name, facts in picture(tree).items()}


@pytest.mark.parametrize("docker", [True, False], ids=["docker-gzip", "oci-zstd"])
def test_podman_finds_in_the_release_what_it_would_have_pulled(registry, build, tmp_path, docker):
    check = {"Test": ["CMD", "/bin/ping"], "Interval": 5_000_000_000}
    config = {"User": "999", "Entrypoint": ["/bin/su"], "Env": ["A=b"], "Healthcheck": check}
    registry.push("1", LAYERS, docker=docker, **config)
    tree, _ = build(image := f"{registry.host}/app:1")

    copy = 'podman create --network none --name c "$1" >&2; cp -a "$(podman mount c)" "$2"; '
    copy += 'podman image inspect "$1"'
    podman(
        tmp_path, f'podman pull -q --tls-verify=false --arch arm64 "$1"; {copy}', image, tmp_path / "pulled"
    )
    seen = podman(tmp_path, copy, "localhost/app:release", tmp_path / "stored", stores=[tree / store.STORE])
    assert undated(tmp_path / "stored") == undated(tmp_path / "pulled")
    files = undated(unpacked(tree))
    assert not {b"data/deleted", b"emptied/old"} & files.keys()
    assert files[b"bin/ping"]["xattrs"] == {"security.capability": CAPABILITY}
    assert (files[b"bin/sudo"]["inode"], files[b"data"]["owner"]) == (b"bin/su", (999, 998))
    [found] = json.loads(seen)
    assert (found["Config"]["User"], found["Config"]["Env"], found["Healthcheck"]) == ("999", ["A=b"], check)

    folders = ":".join(str(tree / folder) for folder in quadlets.FOLDERS)
    service = podman(tmp_path, 'QUADLET_UNIT_DIRS="$1" /usr/libexec/podman/quadlet -dryrun', folders)
    assert re.search(r"(?m)^ExecStart=.* --pull never .*localhost/app:release$", service), service
    assert "network-online" not in service


def test_a_tag_is_pinned_and_a_pinned_image_needs_no_registry(registry, build, monkeypatch):
    def publish(text):
        other = registry.push("other", [layer(("file", b"amd64", {}))], architecture="amd64")
        return registry.push_index("2", other, registry.push("arm", [layer(("file", text, {}))]))["digest"]

    image, first = f"{registry.host}/app:2", publish(b"first")
    assert build(image)[1] == {image: first}
    second = publish(b"second")
    tree, pins = build(image)
    assert ((unpacked(tree) / "file").read_text(), pins) == ("second", {image: second})

    monkeypatch.setenv("REGISTRY_AUTH_FILE", "/nonexistent")
    tree, pins = build(image, {image: first})
    assert ((unpacked(tree) / "file").read_text(), pins) == ("first", {image: first})
    assert build(f"{registry.host}/app@{first}")[1] == {}
    with pytest.raises(Error, match=r"line 2: cannot fetch .*authentication required") as refusal:
        build(image)
    assert "podman login" in refusal.value.hint


HELPER = """#!/bin/sh
[ "$1 $(cat) $(id -u)" = "get HOST 65534" ] || { echo credentials not found in native keychain; exit 1; }
echo '{"Username": "maker", "Secret": "password"}'
"""


@pytest.mark.parametrize(
    "settings", ['{"credHelpers": {"HOST": "own"}}', '{"credsStore": "own", "auths": {"HOST": {}}}']
)
def test_a_login_from_dockers_helper_under_sudo(registry, build, monkeypatch, settings, capsys):
    registry.push("4", LAYERS)
    with tempfile.TemporaryDirectory() as name:
        (own := Path(name)).chmod(0o755)
        put(own, "config.json", settings.replace("HOST", registry.host))
        put(own, "containers/auth.json", '{"auths": {"other.example.com": {"auth": "YTpi"}}}')
        monkeypatch.delenv("REGISTRY_AUTH_FILE")
        variables = {"DOCKER_CONFIG": name, "XDG_RUNTIME_DIR": name, "SUDO_UID": "65534"}
        for variable, value in {**variables, "PATH": f"{name}:{os.environ['PATH']}"}.items():
            monkeypatch.setenv(variable, value)
        with pytest.raises(Error, match="authentication required"):
            build(f"{registry.host}/app:4")
        assert "docker-credential-own is not in the PATH" in capsys.readouterr().err

        put(own, "docker-credential-own", HELPER.replace("HOST", registry.host), 0o755)
        assert (unpacked(build(f"{registry.host}/app:4")[0]) / "data/kept").read_text() == "new"


@pytest.mark.parametrize("path", ["images/app.tar", "../app.tar"])
def test_an_archive(registry, build, tmp_path, path):
    null = layer(("dev/null", b"", {"type": tarfile.CHRTYPE, "devmajor": 1, "devminor": 3}))
    registry.push("3", [*LAYERS, null])
    (tmp_path / "project/images").mkdir()
    source = f"docker://{registry.host}/app:3"
    subprocess.run(
        ["skopeo", "copy", "-q", "--src-tls-verify=false", source, f"oci-archive:{tmp_path}/project/{path}"],
        check=True,
    )
    tree, pins = build(f"oci-archive:{path}")
    assert ((unpacked(tree) / "data/kept").read_text(), pins) == ("new", {})
    assert not list(unpacked(tree).glob("dev/*"))


@pytest.mark.parametrize(
    ("image", "cause"),
    [
        ("HOST/app:pc", "is for linux/amd64"),
        ("HOST/app:none", "manifest unknown"),
        ("nginx", "names no registry"),
        ("localhost/app", "names no registry"),
        ("oci-archive:none.tar", "there is no none.tar"),
        ("oci-archive:cut.tar", "cannot unpack"),
    ],
)
def test_a_bad_image_is_named_with_its_line(registry, build, tmp_path, image, cause):
    registry.push("pc", LAYERS, architecture="amd64")
    put(tmp_path, "project/cut.tar", LAYERS[0][:700])
    with pytest.raises(Error, match=f"/{UNIT}, line 2: .*{cause}"):
        build(image.replace("HOST", registry.host))


def test_settings_that_would_hide_the_store_are_refused(tmp_path):
    put(tmp_path, "etc/containers/storage.conf", '[storage]\ndriver = "overlay"\n')
    with pytest.raises(Error, match="hides the release's images"):
        store.install(tmp_path, tmp_path, tmp_path)


@pytest.mark.full
@pytest.mark.minutes(2)
def test_an_images_delta_is_no_larger_than_that_of_its_files(registry, build, tmp_path, key, record_property):
    def bundle_ready(tree, record):
        bytecode.untie_from_dates(tree)
        return dates.assign(tree, pack.describe(tree, version="1", compatible="box"), record, after=1)[1]

    def tar(folder, names):
        with tarfile.open(fileobj=(data := io.BytesIO()), mode="w") as archive:
            for name in names:
                archive.add(folder / name, f"opt/app/{name}")
        return data.getvalue()

    versions = {
        "old": "fastapi==0.115.6 pydantic==2.10.4 pydantic-core==2.27.2 anyio==4.7.0 sqlalchemy==2.0.36",
        "new": "fastapi==0.115.12 pydantic==2.11.3 pydantic-core==2.33.1 anyio==4.9.0 sqlalchemy==2.0.40",
    }
    records = {"plain": {}, "image": {}}
    for cut, (name, pins) in enumerate(versions.items(), 2):
        site = tmp_path / f"plain-{name}/opt/app"
        options = ["--no-deps", "--no-cache-dir", "--only-binary=:all:", "--platform=manylinux2014_aarch64"]
        subprocess.run(
            [sys.executable, "-m", "pip", "-q", "install", *options, "--target", site, *pins.split()],
            check=True,
        )
        names = sorted(path.name for path in site.iterdir())
        registry.push(name, [tar(site, names[part::cut]) for part in range(cut)], Labels={"version": name})
        build(f"{registry.host}/app:{name}", name=f"image-{name}")
        records = {
            kind: bundle_ready(tmp_path / f"{kind}-{name}", record) for kind, record in records.items()
        }
    plain, image = (
        delta_of(tmp_path / f"{kind}-old", tmp_path / f"{kind}-new", tmp_path / "delta.abu", key)
        .stat()
        .st_size
        for kind in records
    )
    record_property("summary", f"The delta of the files has {plain} bytes, and that of the image {image}.")
    assert 100_000 < image <= 1.25 * plain
