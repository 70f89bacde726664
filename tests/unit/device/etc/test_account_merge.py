"""Merging a release's accounts into edited files."""

import pytest

from abupdate.device.etc import accounts
from trees import put


@pytest.mark.parametrize(
    ("name", "local", "old", "new", "expected"),
    [
        ("passwd", "a:x:1:own:sh", "a:x:1::sh", "a:x:1::false", "a:x:1:own:false"),
        ("passwd", "a:x:1 me:x:2", "a:x:1 deleted:x:3", "a:x:1 deleted:x:3 b:x:4", "a:x:1 me:x:2 b:x:4"),
        ("passwd", "gone:x:1 edited:y:2", "gone:x:1 edited:x:2", "", "edited:y:2"),
        ("passwd", "#note a:x:1 a:x:2 odd:", "odd:x:5", "#other odd:x:6", "#note a:x:1 a:x:2 odd:"),
        ("shadow", "root:mine:1", "root:first:1", "root:second:1", "root:mine:1"),
        ("shadow", "both:mine:1", "", "both:theirs:1", "both:mine:1"),
        ("group", "g:x:1:me,out", "g:x:1:revoked,out", "g:x:1:revoked,in", "g:x:1:me,in"),
        ("gshadow", "g:!::me", "", "g:!::app,me", "g:!::me,app"),
    ],
)
def test_each_field_follows_the_release_unless_it_was_edited(tmp_path, name, local, old, new, expected):
    for layer, text in {"upper": local, "below": old, "lower": new}.items():
        put(tmp_path, f"{layer}/{name}", "".join(f"{line}\n" for line in text.split()))
    for _ in range(2):  # as after a power cut
        assert accounts.merge(tmp_path / "lower", tmp_path) == []
        assert (tmp_path / "upper" / name).read_text().split() == expected.split()
