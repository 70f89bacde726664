"""The files that people type."""

from pathlib import Path

import pytest

from abupdate.build import pack
from abupdate.device import config
from abupdate.device.config import Config
from abupdate.errors import Error
from abupdate.host.tools import read_sources
from trees import put

TEXT = "# a comment\n[Update]\nKeep=3\nAutoCommit=no\nHealthDeadline=1min 30s\nDownloadReserve=1G\n"
EXPECTED = Config(keep=3, auto_commit=False, health_deadline=90, download_reserve=1 << 30)


@pytest.mark.parametrize(
    "data",
    [
        TEXT.encode(),
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.replace("\n", "\r\n").encode(),
        TEXT.replace("\n", "\r").encode(),
        TEXT.upper().encode(),
        TEXT.replace("=", " = ").encode(),
        TEXT.replace("=no", '="no"  # the app decides').encode(),
        TEXT.replace("[Update]", "").strip().encode(),
    ],
)
def test_the_ways_in_which_people_save_a_file(data):
    assert config.parse("f", data, Config()) == EXPECTED


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("Kep=2", "unknown setting 'Kep'"),
        ("Keep", "cannot read 'Keep'"),
        ("[Other]", "cannot read"),
        ("Keep=1", "Keep cannot be '1'"),
        ("Keep=", "Keep cannot be ''"),
        ("Tries=0", "cannot be"),
        ("Tries=2.5", "cannot be"),
        ("AutoCommit=maybe", "cannot be"),
        ("HealthDeadline=5 parsecs", "cannot be"),
        ("HealthDeadline=500ms", "cannot be"),
        ("HealthDeadline=0", "cannot be"),
        ("DownloadReserve=-1", "cannot be"),
    ],
)
def test_a_mistake_is_reported_with_its_line(line, cause):
    with pytest.raises(Error, match=f"^/etc/f, line 3: .*{cause}") as caught:
        config.parse("/etc/f", f"[Update]\n\n{line}\n".encode(), Config())
    assert caught.value.hint


def test_a_later_file_overrides_only_what_it_sets(tmp_path):
    (tmp_path / "a").write_text("Keep=4\nTries=5")
    (tmp_path / "b").write_text("Tries=1")
    assert config.load((name, tmp_path / name) for name in ("a", "missing", "b")) == Config(keep=4, tries=1)


def test_the_shipped_file_states_the_defaults():
    shipped = Path(__file__).parents[2] / "mkosi.extra" / config.RELEASE_FILE
    assert config.parse("f", shipped.read_bytes(), Config(9, 9, False, 9, 9, 9, True)) == Config()


def test_apt_sources_in_another_form_are_not_passed_over(tmp_path):
    good = put(tmp_path, "a", "\ufeff# mirror\r\ndeb  http://example.com/d trixie main\r\ndeb-src x y z\r\n")
    assert read_sources(good) == ["deb http://example.com/d trixie main"]
    with pytest.raises(Error, match="line 1"):
        read_sources(put(tmp_path, "b", "Types: deb\nURIs: http://example.com/d\n"))
    with pytest.raises(Error, match="names no archive"):
        read_sources(put(tmp_path, "c", "# nothing"))


def test_declared_subvolumes(tmp_path):
    def declare(text):
        put(tmp_path, "usr/lib/abupdate/subvolumes", text)
        return pack.describe(tmp_path, version="1", compatible="box").subvolumes

    app = put(tmp_path, "opt/my app/file", "")
    (tmp_path / "link").symlink_to("opt")
    assert declare("\ufeff# ours\r\n /opt/my app/ \r\nopt\r\n/opt\n") == (b"opt", b"opt/my app")
    for wrong in ("/missing", "/link", "/opt/my app/file", "/", "/opt/../usr"):
        with pytest.raises(Error, match="not a folder of the release"):
            declare(wrong)
    (tmp_path / "twin").hardlink_to(app)
    with pytest.raises(Error, match="hard link /twin crosses"):
        declare("/opt")
