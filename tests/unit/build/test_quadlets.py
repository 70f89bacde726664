"""Finding the images that quadlets name."""

import pytest

from abupdate.build.containers import checks, quadlets, volumes
from abupdate.device.userdata import declared
from abupdate.errors import Error
from trees import put

ETC, USR = quadlets.FOLDERS


def images(tree):
    return {unit.path.name: image.text for unit, image in quadlets.images(tree, quadlets.read(tree))}


def test_the_image_is_the_one_that_podman_would_take(tmp_path):
    for name, text in {
        f"{USR}/a.container": "[Container]\nImage=hidden",
        f"{ETC}/deep/a.container": "[Container]\n#Image=no\nImage = \\\n  one\n[Service]\nImage=no",
        f"{ETC}/b-c@.container": "[Container]\nImage=replaced",
        f"{USR}/b-.container.d/10.conf": "[Container]\nImage=two",
        f"{ETC}/d.container": "[Container]\nImage=e.image",
        f"{ETC}/e.image": "[Image]\nImage=three",
        f"{ETC}/f.volume": "[Volume]\nDriver=image\nImage=four",
        f"{ETC}/g.container": "[Container]\nRootfs=/opt/root",
    }.items():
        put(tmp_path, name, text)
    (tmp_path / ETC / "b-c@1.container").symlink_to(f"/{ETC}/b-c@.container")
    assert images(tmp_path) == {
        "a.container": "one",
        "b-c@.container": "two",
        "b-c@1.container": "two",
        "d.container": "three",
        "f.volume": "four",
    }


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_quadlet_from_windows(tmp_path, encoding):
    put(tmp_path, f"{ETC}/a.container", "[Container]\r\n# Caf\xe9\r\nImage=one \r\n".encode(encoding))
    assert images(tmp_path) == {"a.container": "one"}


def test_a_quadlet_in_a_code_page_is_refused(tmp_path):
    put(tmp_path, f"{ETC}/a.container", "[Container]\r\n# Caf\xe9\r\nImage=one \r\n".encode("cp1252"))
    with pytest.raises(Error, match=r"a\.container, line 2: this is not UTF-8"):
        images(tmp_path)


@pytest.mark.parametrize(
    ("name", "line", "cause"),
    [
        ("a.container", "AutoUpdate=registry", "a.container, line 2: AutoUpdate=registry would pull"),
        ("a.container", "Pull=always", "line 2: Pull=always would pull"),
        ("a.container", "Mount=type=image,source=x,destination=/x", "would pull"),
        ("a.container", "Image=b.image", "there is no b.image"),
        ("a.kube", "", "cannot hold the images of a .kube file"),
        ("a.build", "", "cannot hold the images of a .build file"),
        ("users/1000/a.container", "", "rootless"),
    ],
)
def test_what_would_need_a_registry_on_the_device_is_refused(tmp_path, name, line, cause):
    put(tmp_path, f"{ETC}/{name}", f"[Container]\n{line}\n")
    with pytest.raises(Error, match=cause):
        images(tmp_path)


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.container", "PodmanArgs=--pull=always", "line 3: --pull=always would pull"),
        ("a.container", 'PodmanArgs=--label "a b" --pull "newer"', "--pull=newer would pull"),
        ("a.container", "PodmanArgs=--mount type=image,src=x,dst=/x", "would pull"),
        ("a.container", "GlobalArgs=--root /var/other", "--root hides the release's images"),
        ("a.pod", "PodmanArgs=--infra-image=example.com/pause", "would pull"),
        ("a.container", "UserNS=auto", "line 3: .* /etc/subuid has no IDs for 'containers'"),
        ("a.container", "RemapUsers=auto", "has no IDs"),
        ("a.pod", "PodmanArgs=--userns auto:size=2000", "has no IDs"),
        ("a.container", "SubGIDMap=app", "/etc/subgid has no IDs for 'app'"),
        ("a.container", "UserNS=nomap", "only for rootless"),
        ("a.container", "Mount=type=volume,dst=/data", "/data would be empty at each start"),
        ("a.container", "PodmanArgs=-v /data", "/data would be empty at each start"),
    ],
)
def test_what_would_not_start_or_not_last_is_refused(tmp_path, name, text, cause):
    put(tmp_path, f"{ETC}/{name}", f"[{name[2:].title()}]\nImage=one\n{text}\n")
    with pytest.raises(Error, match=cause):
        images(tmp_path)
        checks.check_user_namespaces(tmp_path, quadlets.read(tmp_path))
        volumes.arrange(tmp_path, quadlets.read(tmp_path), {})


def test_options_that_work_are_let_through(tmp_path):
    text = (
        "[Container]\nImage=one\nPodmanArgs=--pull=always\nPodmanArgs=\nPodmanArgs=--pull never\nUserNS=auto"
    )
    put(tmp_path, f"{ETC}/a.container", text)
    for name in ("subuid", "subgid"):
        put(tmp_path, f"etc/{name}", "containers:200000:1000000\n")
    checks.check_user_namespaces(tmp_path, quadlets.read(tmp_path))
    assert images(tmp_path) == {"a.container": "one"}


@pytest.mark.parametrize(
    ("line", "is_added"),
    [
        ("Volume=own:/data/:U", False),
        ("Tmpfs=/data:size=1m", False),
        ("Mount=type=bind,src=/var/own,destination=/data", False),
        ("PodmanArgs=--volume=own:/data", False),
        ("PodmanArgs=--image-volume tmpfs", False),
        ("PodmanArgs=--volumes-from systemd-b:ro", False),
        ("Pod=c.pod", False),
        ("Volume=own:/data\nVolume=", True),
        ("Volume=own:/data/below", True),
    ],
)
def test_an_images_volume_is_added_only_where_nothing_is_mounted(tmp_path, line, is_added):
    unit = put(tmp_path, f"{ETC}/a.container", f"[Container]\n{line}\n")
    put(tmp_path, f"{ETC}/b.container", "[Container]\nVolume=other:/data\n")
    put(tmp_path, f"{ETC}/c.pod", "[Pod]\nVolume=shared:/data\n")
    added = volumes.arrange(tmp_path, quadlets.read(tmp_path), {unit: ["/data"]})
    assert bool(added[unit]) == bool(declared.read(tmp_path)) == is_added


def test_the_names_of_added_volumes_stay_as_devices_have_them(tmp_path):
    units = [put(tmp_path, f"{ETC}/{name}.container", "[Container]") for name in ("db", "w@", "w@1")]
    put(tmp_path, declared.TRIAL_DATA, "/var/lib/app".encode("utf-16"))
    added = volumes.arrange(tmp_path, quadlets.read(tmp_path), dict.fromkeys(units, ("/a/b", "/a-b")))
    assert [folder.name for folder in declared.read(tmp_path)] == [
        "app",
        "db-a-b-244dcf",
        "db-a-b-a479d3",
        "w-1-a-b-62cce7",
        "w-1-a-b-7516c3",
    ]
    assert [line.replace("%i", "1") for line in added[units[1]]] == added[units[2]]


@pytest.mark.parametrize(
    ("name", "text", "hint"),
    [
        ("docker-compose.yml", "", "top folder"),
        ("app/compose.override.yaml", "", "top folder"),
        ("stack.yml", "# mine\nservices:\n", "top folder"),
        ("Dockerfile", "", "build:"),
        ("app.timer", "", "usr/lib/systemd/system"),
        ("b.container.txt", "", "End its name"),
        ("b.Container", "", "lower case"),
        ("mounted/compose.yaml", "", None),
        ("settings.yml", "services:\n", None),
        ("README.md", "", None),
    ],
)
def test_a_file_among_the_quadlets_that_podman_ignores_is_given_its_place(tmp_path, name, text, hint):
    put(tmp_path, f"{ETC}/a.container", "[Container]\nVolume=./mounted:/a\nVolume=./settings.yml:/b\n")
    put(tmp_path, f"{ETC}/{name}", text)
    found = [(name in finding.message, hint in finding.hint) for finding in checks.misplaced(tmp_path)]
    assert found == ([(True, True)] if hint else [])
