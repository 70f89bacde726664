"""Releases with many paths: packed in memory, and with a manifest that is fetched in parts."""

import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from abupdate.errors import Error
from abupdate.release.bundle import open_bundle
from abupdate.release.extract import extract
from abupdate.tree import entries, number_map
from abupdate.tree.listing import Entry
from trees import bundle_of, delta_of, flip, noise, picture, put


@pytest.fixture
def packed_early(monkeypatch):
    monkeypatch.setattr(number_map, "_PLAIN", 300)
    monkeypatch.setattr(entries, "_PLAIN", 1000)
    monkeypatch.setattr(entries, "_PAGE", 2000)


@given(st.lists(st.tuples(st.binary(max_size=2), st.integers(0, 2**64 - 1))))
def test_a_packed_map_is_like_a_dict(packed_early, pairs):
    packed, plain = number_map.NumberMap(), {}
    for key, number in pairs:
        assert (packed.get(key), packed.add(key, number)) == (plain.get(key), key not in plain)
        assert packed[key] == plain.setdefault(key, number)


@pytest.mark.parametrize("count", [0, 3, 4, 11, 12, 100])
def test_packed_entries_are_like_a_list(packed_early, count):
    plain = [Entry(b"%d" % n, "file", mtime=-n, xattrs=((b"a", b"b"),) * (n % 9 == 8)) for n in range(count)]
    packed = entries.Entries(plain)
    assert list(packed) == [packed[n] for n in range(-count, 0)] == list(reversed(packed))[::-1] == plain
    assert (packed == plain, packed == [*plain, None], packed[2:50]) == (True, False, plain[2:50])
    assert packed.has_packed == (count > 7)


@pytest.fixture
def work(tmp_path, key):
    for number in range(3000):
        put(tmp_path / "old", f"{number // 100}/{number}", noise(number, 4))
    shutil.copytree(tmp_path / "old", tmp_path / "new")
    put(tmp_path / "new", "7/777", "changed")
    (tmp_path / "new/7/778").rename(tmp_path / "new/9/moved")
    (tmp_path / "new/9/linked").hardlink_to(tmp_path / "new/8/888")
    bundle_of(tmp_path / "new", tmp_path / "new.abu", key, version="2")
    return tmp_path


def test_a_packed_release_is_installed_exactly(packed_early, work, key):
    with open_bundle(str(delta_of(work / "old", work / "new", work / "delta.abu", key)), None) as bundle:
        (work / "new.abu").unlink()
        extract(bundle, work / "out", base=work / "old")
    assert picture(work / "out") == picture(work / "new")


def test_only_the_changed_parts_of_a_manifest_are_fetched(work, server):
    with open_bundle(
        f"http://127.0.0.1:{server.server_port}{server.offer(work / 'new.abu')}", None
    ) as bundle:
        extract(bundle, work / "out", base=work / "old")
    assert server.bytes_sent < bundle.header.manifest.size / 2
    assert picture(work / "out") == picture(work / "new")


def test_a_damaged_table_of_parts_is_refused(work, server, cli):
    with open_bundle(str(work / "new.abu"), None) as bundle:
        flip(work / "new.abu", 50 - bundle.header.size)
    assert "damaged" in cli("info", work / "new.abu", status=1).stderr
    url = f"http://127.0.0.1:{server.server_port}{server.offer(work / 'new.abu')}"
    with pytest.raises(Error, match="damaged"), open_bundle(url, None) as bundle:
        extract(bundle, work / "out", base=work / "old")


def test_the_first_release_reads_a_manifest_in_parts(work, released, key_file):
    released.run("extract", "new.abu", "out", "--trust", f"{key_file}.pub", cwd=work)
    assert picture(work / "out") == picture(work / "new")
