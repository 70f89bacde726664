"""abupdate diff."""

import json
import os
import shutil

import pytest

from trees import bundle_of, delta_of, put


def installed(**packages):
    return "\n".join(
        f"Package: {n}\nStatus: install ok installed\nVersion: {v}\n" for n, v in packages.items()
    )


@pytest.fixture
def work(tmp_path, key):
    old, new = tmp_path / "old", tmp_path / "new"
    put(old, "var/lib/dpkg/status", installed(same="1", newer="1", gone="3"))
    for name in ("same", "edited", "gone", "mode", "kind", "first"):
        put(old, name, name)
    shutil.copytree(old, new)
    put(new, "var/lib/dpkg/status", installed(same="1", newer="1:2", fresh="4"))
    put(new, "edited", "anew")
    put(new, "odd\x1b[2J", "")
    (new / "gone").unlink()
    (new / "mode").chmod(0o755)
    (new / "kind").unlink()
    (new / "kind").mkdir()
    put(new, "first", "FIRST")
    for tree, link in ((old, "same"), (new, "edited")):
        (tree / "link").symlink_to(link)
        os.link(tree / "first", tree / "second")
        for path in (tree, *tree.rglob("*")):
            os.utime(path, (0, 0), follow_symlinks=False)
    bundle_of(old, tmp_path / "1.abu", key)
    bundle_of(new, tmp_path / "2.abu", key, version="2")
    return tmp_path


def test_for_a_person(cli, work):
    lines = cli("diff", "1.abu", "2.abu", cwd=work).stdout.splitlines()
    assert "\x1b" not in lines.pop(12)
    assert lines == [
        "From release 1 to 2",
        "Packages that differ: 3",
        "  added   fresh 4",
        "  removed gone 3",
        "  changed newer 1 -> 1:2",
        "Paths that differ: 9",
        "  changed /edited (content)",
        "  changed /first (content)",
        "  removed /gone",
        "  changed /kind (type)",
        "  changed /link (target)",
        "  changed /mode (mode)",
        "  changed /second (content)",
        "  changed /var/lib/dpkg/status (content)",
    ]


def test_for_a_script(cli, work):
    answer = json.loads(cli("diff", "1.abu", "2.abu", "--json", cwd=work).stdout)
    assert answer["packages"][0] == {"name": "fresh", "old": None, "new": "4"}
    assert {"path": "/odd\x1b[2J", "change": "added", "what": []} in answer["files"]
    same = json.loads(cli("diff", "2.abu", "2.abu", "--json", cwd=work).stdout)
    assert same.pop("boot_set_changed") is False
    assert same.pop("live")["obstacle"] == "the release declares no live paths"
    assert same == {"format": 1, "old": "2", "new": "2", "packages": [], "files": []}


def test_a_delta_has_no_listing_to_compare(cli, work, key):
    delta_of(work / "old", work / "new", work / "1-2.abu", key)
    assert "is a delta" in cli("diff", "1.abu", "1-2.abu", cwd=work, status=1).stderr
