"""The list of folders that fall back."""

from pathlib import Path

import pytest

from abupdate.device.userdata import declared
from abupdate.errors import Error
from trees import put


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_as_people_type_it(tmp_path, encoding):
    text = '# ours\r\n /var/lib/app/ # the database\r\n\r\n"/home/kiosk/My Files"\r\nroot\r\n'
    put(tmp_path, declared.TRIAL_DATA, text.encode(encoding))
    assert declared.read(tmp_path) == list(map(Path, ["var/lib/app", "home/kiosk/My Files", "root"]))


@pytest.mark.parametrize(
    "line",
    [
        *(
            "/",
            ".",
            "/var",
            "/var/log",
            "/var/log/journal/x",
            "/etc/app",
            "/opt",
            "/var/../etc",
            "/VAR/lib/a",
        ),
        *("/var/lib/*", "/var/lib/a /var/lib/b", "/var/lib/a,/var/lib/b", "/var\\lib", "~/app", "/var/a\tb"),
    ],
)
def test_what_cannot_fall_back_is_named(tmp_path, line):
    put(tmp_path, declared.TRIAL_DATA, f"/var/lib/good\n{line}")
    with pytest.raises(Error, match="line 2"):
        declared.read(tmp_path)


def test_links_are_followed_only_within_the_data(tmp_path):
    (tmp_path / "var").mkdir()
    for name, target in {"run": "/run", "loop": "loop", "all": "/var", "a": "../home/a"}.items():
        (tmp_path / "var" / name).symlink_to(target)
    folders = ["var/run/x", "var/loop", "var/all", "var/a/b", "root", "root/inner"]
    places = ["home/a/b", "root", "var/a", "var/all", "var/loop", "var/run"]
    assert declared.places(tmp_path, list(map(Path, folders))) == list(map(Path, places))
