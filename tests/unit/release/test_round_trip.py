"""Any tree survives bundle and extract, and any tree can be turned into any other."""

import os
import tempfile
from pathlib import Path

from hypothesis import given, settings
from hypothesis import strategies as st

from abupdate.release.bundle import open_bundle
from abupdate.release.extract import extract
from abupdate.signing import keys
from abupdate.tree import scan
from abupdate.tree.chunk_index import ChunkIndex
from abupdate.tree.listing import CHUNK_SIZE
from abupdate.tree.writer import write_tree
from trees import ACL, bundle_of, delta_of, noise, opened, picture, put

# Few plain names, so that two trees often give one path different types.
names = st.sampled_from([b"a", b"b", b"c", b"a b", b"a.b"]) | st.one_of(
    st.sampled_from([b"-rf", b"...", b"new\nline", b"\xff\xfe", "é".encode(), b"x" * 255, b'"\\']),
    st.binary(min_size=1, max_size=6).filter(lambda n: not {0, 47} & set(n) and n not in (b".", b"..")),
)
pieces = st.sampled_from([b"x", bytes(CHUNK_SIZE), noise(1, CHUNK_SIZE), b"ab" * 65536, noise(2, 999)])
contents = st.binary(max_size=20) | st.lists(pieces, max_size=3).map(b"".join)
nodes = st.fixed_dictionaries(
    {
        "parent": st.integers(0, 3),
        "name": names,
        "type": st.sampled_from(["file", "file", "dir", "dir", "symlink", "hardlink", "fifo", "socket"]),
        "content": contents,
        "target": st.sampled_from([b"a", b"..", b"/etc", b"../../outside", b"\xff"]),
        "mode": st.integers(0, 0o7777),
        "mtime": st.sampled_from([0, 10**18, 10**18]) | st.integers(-(10**18), 2 * 10**18),
        "xattrs": st.dictionaries(st.sampled_from(["user.a", "user.ü"]), st.binary(max_size=9), max_size=2),
        "acl": st.booleans(),
    }
)
trees = st.lists(nodes, max_size=12)


def grow(root, plan, *, writable=False):
    root.mkdir()
    folders, others, made = [os.fsencode(root)], [], []
    for node in plan:
        path = os.path.join(folders[node["parent"] % len(folders)], node["name"])
        kind = node["type"]
        if os.path.lexists(path) or (kind == "hardlink" and not others):
            continue
        if kind == "dir":
            os.mkdir(path)
        elif kind == "file":
            Path(os.fsdecode(path)).write_bytes(node["content"])
        elif kind == "symlink":
            os.symlink(node["target"], path)
        elif kind == "hardlink":
            os.link(others[node["mode"] % len(others)], path, follow_symlinks=False)
            continue
        else:
            os.mknod(path, {"fifo": 0o010600, "socket": 0o140600}[kind])
        (folders if kind == "dir" else others).append(path)
        made.append((path, node))
    for path, node in reversed(made):
        if node["type"] in ("file", "dir"):
            for name, value in node["xattrs"].items():
                os.setxattr(path, name, value)
            if node["acl"]:
                os.setxattr(path, f"system.posix_acl_{'default' if node['type'] == 'dir' else 'access'}", ACL)
        if node["type"] != "symlink":
            os.chmod(path, node["mode"] | (0o700 if writable else 0o500))  # the test may not be root
        os.utime(path, ns=(0, node["mtime"]), follow_symlinks=False)
    return root


@settings(max_examples=150)
@given(trees)
def test_any_tree_survives(key, plan):
    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        tree = grow(work / "tree", plan)
        with open_bundle(str(bundle_of(tree, work / "a.abu", key)), {keys.public_of(key)}) as bundle:
            extract(bundle, work / "copy")
        assert picture(work / "copy") == picture(tree)
        assert sorted(os.listdir(work)) == ["a.abu", "copy", "tree"]


@settings(max_examples=150)
@given(trees, trees, st.integers(0, 12))
def test_any_tree_can_be_turned_into_any_other(key, old_plan, more, common):
    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        base, target = (grow(work / n, old_plan, writable=True) for n in ("base", "target"))
        new = grow(work / "new", more[:2] + old_plan[:common] + more[2:], writable=True)
        before, old, chunk_index = picture(base), scan.scan(target), ChunkIndex()
        chunk_index.add(base, old)
        with opened(bundle_of(new, work / "a.abu", key)) as contents:
            write_tree(
                target, contents.manifest.entries, old=old, chunk_index=chunk_index, fetch=contents.chunk
            )
        assert picture(target) == picture(new)
        assert picture(base) == before


@settings(max_examples=100)
@given(trees, trees, st.integers(0, 12))
def test_a_delta_leads_from_any_tree_to_any_other(key, old_plan, more, common):
    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        old, new = grow(work / "old", old_plan), grow(work / "new", more[:2] + old_plan[:common] + more[2:])
        delta = delta_of(old, new, work / "delta.abu", key)
        (work / "new.abu").unlink()
        with open_bundle(str(delta), {keys.public_of(key)}) as bundle:
            extract(bundle, work / "copy", base=old)
        assert picture(work / "copy") == picture(new)


def test_one_tree_gives_one_bundle_whatever_order_it_was_made_in(tmp_path, key):
    for folder, order in (("one", "abc"), ("two", "cba")):
        for name in order:
            os.utime(put(tmp_path / folder, name, name), (5, 5))
        os.utime(tmp_path / folder, (5, 5))
        bundle_of(tmp_path / folder, tmp_path / f"{folder}.abu", key)
    assert (tmp_path / "one.abu").read_bytes() == (tmp_path / "two.abu").read_bytes()


def test_a_symlink_in_the_old_tree_is_not_followed_even_if_its_listing_hides_it(tmp_path, key):
    outside = put(tmp_path / "outside", "file", "mine").parent
    new = put(tmp_path / "new", "folder/file", "theirs").parent.parent
    target = tmp_path / "target"
    target.mkdir()
    (target / "folder").symlink_to(outside)
    before = picture(outside)
    with opened(bundle_of(new, tmp_path / "a.abu", key)) as contents:
        entries = contents.manifest.entries
        write_tree(target, entries, old=entries, chunk_index=ChunkIndex(), fetch=contents.chunk)
    assert picture(target) == picture(new)
    assert picture(outside) == before


def test_a_change_of_content_alone_is_written(tmp_path, key):
    for folder, content in (("old", "aaa"), ("new", "bbb")):
        os.utime(put(tmp_path / folder, "file", content), (5, 5))
    with opened(bundle_of(tmp_path / "new", tmp_path / "a.abu", key)) as contents:
        old = scan.scan(tmp_path / "old")
        write_tree(
            tmp_path / "old",
            contents.manifest.entries,
            old=old,
            chunk_index=ChunkIndex(),
            fetch=contents.chunk,
        )
    assert (tmp_path / "old/file").read_text() == "bbb"


def test_zeros_become_holes(tmp_path, key):
    put(tmp_path / "tree", "file", bytes(8 << 20) + b"end")
    with open_bundle(str(bundle_of(tmp_path / "tree", tmp_path / "a.abu", key)), None) as bundle:
        extract(bundle, tmp_path / "copy")
    assert (tmp_path / "copy/file").stat().st_blocks * 512 < 1 << 20
