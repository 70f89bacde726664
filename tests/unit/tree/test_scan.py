"""Describing a tree that is on disk."""

import os

import pytest

from abupdate.errors import Error
from abupdate.tree import scan
from trees import put


@pytest.mark.parametrize(
    ("sizes", "limit"), [([15 << 30] * 5, "and 64 GiB"), ([1, (16 << 30) + 1], "larger than 16 GiB")]
)
def test_a_tree_beyond_a_limit_is_refused_before_anything_is_hashed(tmp_path, monkeypatch, sizes, limit):
    for number, size in enumerate(sizes):
        os.truncate(put(tmp_path, str(number), ""), size)
    monkeypatch.setattr(scan, "_hashed", lambda *_: pytest.fail("a file was hashed"))
    with pytest.raises(Error, match=limit):
        scan.scan(tmp_path)
