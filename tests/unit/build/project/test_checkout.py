"""The umask of a checkout does not reach the release."""

import stat

import pytest

from abupdate.build.project import checkout
from trees import put

USUAL = {".": 0o755, "opt": 0o755, "opt/page": 0o644, "opt/run": 0o755}


def modes(tree):
    return {
        str(path.relative_to(tree)): stat.S_IMODE(path.stat().st_mode) for path in (tree, *tree.rglob("*"))
    }


def checked_out(tree, umask):
    for name in ("opt/page", "opt/run"):
        put(tree, name, "")
    for name, mode in USUAL.items():
        (tree / name).chmod((0o777 if mode & 0o100 else 0o666) & ~umask)
    return tree


@pytest.mark.parametrize("umask", [0o002, 0o007, 0o022, 0o027, 0o077], ids=oct)
def test_every_umask_gives_the_same_modes(tmp_path, umask):
    source, ordinary = checked_out(tmp_path / "source", umask), 0o666 & ~umask
    (source / "opt").chmod((source / "opt").stat().st_mode | stat.S_ISGID)
    assert checkout.copy_tree(source, tmp_path / "tree", ordinary=ordinary, is_root=True) == []
    put(source, "mkosi.output/large.img", "")
    checkout.copy_sources(
        source, tmp_path / "sources", checkout.umask_of([ordinary]), without=["mkosi.output"]
    )
    assert modes(tmp_path / "tree") == modes(tmp_path / "sources") == USUAL


@pytest.mark.parametrize("umask", [0o022, 0o027], ids=oct)
def test_a_file_that_was_hidden_on_purpose_stays_so_and_is_named(tmp_path, umask):
    secret = put(checked_out(tmp_path / "source", umask), "opt/key", "", 0o600)
    hidden = checkout.copy_tree(tmp_path / "source", tmp_path / "tree", ordinary=0o666 & ~umask, is_root=True)
    assert (hidden, modes(tmp_path / "tree")) == ([secret], {**USUAL, "opt/key": 0o600})


@pytest.mark.parametrize(("is_root", "top"), [(True, 0o755), (False, 0o700)])
def test_a_tree_of_nothing_but_secrets_is_not_taken_for_a_umask(tmp_path, is_root, top):
    put(tmp_path, "source/key", "", 0o600).parent.chmod(0o700)
    checkout.copy_tree(tmp_path / "source", tmp_path / "tree", ordinary=0o644, is_root=is_root)
    assert modes(tmp_path / "tree") == {".": top, "key": 0o600}
