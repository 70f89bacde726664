"""Versions from tags, and after the last build."""

from functools import cmp_to_key
from itertools import pairwise

import pytest

from abupdate.build.project import versions
from abupdate.errors import Error
from abupdate.release.version import compare


def is_rising(found):
    return all(compare(a, b) < 0 for a, b in pairwise(found))


def test_a_release_s_tag_outranks_its_candidates():
    tags = ["v1", "v1.1-alpha.2", "v1.1beta1", "v1.1-rc1", "v1.1", "1.1.2", "V1.10", "2027.1"]
    found = list(map(versions.of_tag, tags))
    assert found == ["1", "1.1~alpha.2", "1.1~beta1", "1.1~rc1", "1.1", "1.1.2", "1.10", "2027.1"]
    assert is_rising(found)


@pytest.mark.parametrize(
    "tag", ["2027-01-01", "20270101", "backup", "v1.2-hotfix", "v1.2-2", "v1.2b", "v1.2-prefix", "v", "v1."]
)
def test_any_other_tag_is_no_release(tag):
    with pytest.raises(Error, match="is not a version"):
        versions.of_tag(tag)


@pytest.mark.parametrize("version", ["1.1-rc1", "1.1rc1", "1.1.beta", "2-dev.3"])
def test_a_candidate_that_would_outrank_its_release_is_refused(version):
    with pytest.raises(Error, match="sorts after"):
        versions.check(version)


@pytest.mark.parametrize("version", ["1.1~rc1", "1.1~rc1.dev2", "1.2-hotfix", "1.0^3.gabcdef0", "1-device"])
def test_other_versions_are_taken(version):
    assert versions.check(version) == version


@pytest.mark.parametrize(
    ("earlier", "expected"),
    [([], "1"), (["1.0", "0.9"], "1.0^1"), (["1.0^9", "1.0"], "1.0^10"), (["1.1~rc1^4.gabc"], "1.1~rc1^5")],
)
def test_a_build_without_a_version_follows_the_last(earlier, expected):
    assert versions.following(earlier) == expected
    assert is_rising([*sorted(earlier, key=cmp_to_key(compare)), expected, "1.1"])
