"""Finding the images that quadlets name."""

import pytest

from abupdate.build.containers import quadlets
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
