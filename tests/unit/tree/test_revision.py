"""Looking only at what differs between two listings gives the same as looking at all."""

import os
import random
import shutil
from contextlib import suppress

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from abupdate.errors import Error
from abupdate.tree import entries, listing, revision, scan
from abupdate.tree.chunk_index import ChunkIndex
from abupdate.tree.entries import Entries
from abupdate.tree.listing import Entry
from abupdate.tree.writer import write_tree
from trees import picture, put


@pytest.fixture(autouse=True)
def small_pages(monkeypatch):
    """Of one line each, so that no fault is found by luck."""
    monkeypatch.setattr(entries, "_PAGE", 1)


def paged(listed, like=()):
    return Entries.of_text(map(listing.encode, listed), like)


def file(path, content=b"x"):
    return Entry(path, "file", size=1, sha256=listing.digest(content), hashes=listing.digest(content))


def sample():
    listed = [Entry(b".", "dir")]
    for top in (b"a", b"b", b"c"):
        listed += [Entry(top, "dir"), Entry(top + b"/d", "dir"), file(top + b"/d/f")]
        listed += [file(top + b"/f%d" % n, top + b"%d" % n) for n in range(6)]
    return [*listed, Entry(b"link", "hardlink", target=b"b/f3")]


def is_refused(check):
    try:
        check()
    except Error:
        return True
    return False


def test_a_revision_is_refused_exactly_if_the_whole_listing_is():
    refused = 0
    for seed in range(1500):
        rng, new = random.Random(seed), sample()
        for _ in range(rng.randint(1, 2)):
            at, other = rng.randrange(len(new)), rng.choice(sample())
            path = new[at].path
            new[at : at + 1] = rng.choice(
                [
                    [],
                    [other],
                    [new[at], other],
                    [Entry(path, "dir")],
                    [file(path, b"new")],
                    [Entry(path, "symlink", target=b"/etc")],
                    [Entry(path, "hardlink", target=other.path)],
                    [new[at], file(path + rng.choice([b"/new", b"/..", b"-new"]))],
                ]
            )
        old = paged(sample())
        expected = is_refused(lambda: list(listing.validated(new)))  # noqa: B023
        assert is_refused(lambda: revision.validate(old, paged(new, old))) == expected, seed  # noqa: B023
        refused += expected
    assert 300 < refused < 1200


def test_a_small_change_decodes_few_lines(monkeypatch):
    listed = [Entry(b".", "dir"), *(file(b"%04d" % n, b"%d" % n) for n in range(3000))]
    old, decoded, decode = paged(listed), [], listing.decode
    monkeypatch.setattr(listing, "decode", lambda line: decoded.append(line) or decode(line))
    listed[500] = changed = file(listed[500].path, b"changed")
    revision.validate(old, new := paged(listed, old))
    assert [step[2] for step in revision.work(old, new, unsure=()).steps] == [listed[0], changed]
    assert (old.search(listed[2000].sha256), old.search(changed.sha256)) == (2000, None)
    assert len(decoded) < 50


@given(
    st.binary(min_size=1, max_size=3), st.integers(0, 0o17777), st.integers(0, 2**64), st.integers(0, 2**19)
)
@example(b"plain", 0o644, 1, listing.CHUNK_SIZE)
@example(b"plain", 0o10000, 1, 1)
def test_the_quick_way_to_decode_a_line_agrees_with_json(path, mode, mtime, size):
    def decoded(line):
        with suppress(ValueError):
            return listing.decode(line)

    line = listing.encode(file(path)._replace(mode=mode, uid=1, gid=2, mtime=mtime, size=size))
    assert decoded(line) == decoded(b" " + line)


def change(tree, rng):
    path, other = (rng.choice(sorted(tree.rglob("*"))) for _ in range(2))
    is_folder, kind = path.is_dir() and not path.is_symlink(), rng.randrange(7)
    if kind == 0 and not path.is_symlink():
        path.chmod(0o700)
    elif kind == 1 and not path.is_symlink():
        (path / "new" if is_folder else path).write_text("edited")
    elif kind > 1:
        shutil.rmtree(path) if is_folder else path.unlink()
        if kind == 3:
            path.symlink_to("nowhere")
        elif kind == 4:
            put(path, "inside", "inside")
        elif kind == 5 and os.path.lexists(other) and not other.is_dir():
            os.link(other, path, follow_symlinks=False)
        elif kind == 6:
            path.write_text("0")


@pytest.mark.parametrize("seed", range(60))
def test_writing_only_the_changes_gives_the_whole_tree(tmp_path, seed):
    def listed(tree):
        for path in [tree, *tree.rglob("*")]:
            os.utime(path, (0, 0), follow_symlinks=False)
        return paged(scan.scan(tree))

    tree, wanted, rng = tmp_path / "tree", tmp_path / "wanted", random.Random(seed)
    for root in (tree, wanted):
        for number in range(24):
            put(root, f"{number % 6}/{number % 4}/{number}", str(number))
        (root / "symlink").symlink_to("nowhere")
        for name, first in (("1/link", "0/0/0"), ("2/link", "0/0/0"), ("3/link", "symlink")):
            os.link(root / first, root / name, follow_symlinks=False)
    change(wanted, rng), change(wanted, rng)
    old, new, source = listed(tree), listed(wanted), ChunkIndex()
    source.add(wanted, new)
    put(tree, "5/1/stray", "in a folder that is not believed")
    assert len(revision.work(old, new, unsure=[b"5"]).steps) < len(new)
    write_tree(tree, new, old=old, chunk_index=ChunkIndex(), fetch=source.chunk, unsure=[b"5"])
    assert picture(tree) == picture(wanted)
