"""Pinned IDs of users and groups."""

import os

import pytest

from abupdate.build.project.lock import Lock
from abupdate.build.steps import accounts
from abupdate.errors import Error
from trees import CAPABILITY, picture, put


def with_accounts(tree, **ids):
    put(tree, "etc/passwd", "".join(f"{name}:x:{n}:{n}::/:/bin/false\n" for name, n in ids.items()))
    put(tree, "etc/group", "".join(f"{name}:x:{n}:\n" for name, n in ids.items()))
    return tree


def test_what_a_new_package_has_pushed_aside_goes_back(tmp_path):
    lock = Lock()
    accounts.pin(with_accounts(tmp_path, root=0, gone=100, db=101, web=102), lock)
    with_accounts(tmp_path, root=0, new=100, web=101, db=102)
    os.chown(program := put(tmp_path, "usr/db", ""), 102, 101)
    program.chmod(0o6755)
    os.setxattr(program, "security.capability", CAPABILITY)
    os.link(program, tmp_path / "usr/twin")
    (link := tmp_path / "usr/link").symlink_to("db")
    os.lchown(link, 100, 0)
    before = picture(tmp_path)

    accounts.pin(tmp_path, lock)
    assert lock.users == lock.groups == {"root": 0, "gone": 100, "db": 101, "web": 102, "new": 103}
    assert "db:x:101:101::" in (tmp_path / "etc/passwd").read_text()
    after = picture(tmp_path)
    assert after[b"usr/db"] == {**before[b"usr/db"], "owner": (101, 102)}
    assert after[b"usr/link"]["owner"] == (103, 0)


@pytest.mark.parametrize(
    ("ids", "cause"),
    [
        ({"app": 901}, "app has the ID 901, but had 900"),
        ({"person": 1001}, "person has the ID 1001, but had 1000"),
        ({"other": 1000}, "other has the ID 1000, but that belongs to person"),
    ],
)
def test_an_id_that_someone_has_moved_fails_the_build(tmp_path, ids, cause):
    put(tmp_path, "usr/lib/sysusers.d/app.conf", 'u app 901 "The app"')
    with pytest.raises(Error, match=cause):
        accounts.pin(with_accounts(tmp_path, **ids), Lock(users={"app": 900, "person": 1000}))
