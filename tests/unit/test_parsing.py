"""The files that people type."""

from pathlib import Path

import pytest

from abupdate.device.record import config
from abupdate.device.record.config import Config
from abupdate.encode import pack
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
        TEXT.replace("a comment", "f\u00fcr das B\u00fcro").encode(),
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
    ("data", "number"),
    [
        ("Keep=3\r\nDeviceID=Склад\r\n".encode("cp1251"), 2),
        ("Keep=3\r\r# für das Büro".encode("cp1252"), 3),
        ("Keep=3\n倉庫".encode("shift_jis"), 2),
        ("Keep=3\nDeviceID=Caf\N{REPLACEMENT CHARACTER}".encode(), 2),
        (TEXT.encode("utf-16-le"), 1),
        (TEXT.encode("utf-16-be"), 1),
        (TEXT.encode("utf-32"), 1),
        ("Keep=3".encode("utf-16")[:-1], 1),
    ],
)
def test_no_encoding_is_guessed(data, number):
    with pytest.raises(Error, match=f"^/etc/f, line {number}: this is not UTF-8") as refusal:
        config.parse("/etc/f", data, Config())
    assert "Save the file as UTF-8" in refusal.value.hint


def test_on_a_device_a_bad_byte_costs_only_its_line():
    text = "# für das Büro\nKeep=3 # größer\nDeviceID=Büro\nChannel=https://example.com/stable\n"
    found = config.parse("/etc/f", text.encode("cp1252"), Config(), ignored := [])
    assert found == Config(keep=3, channel="https://example.com/stable")
    assert [note[:33] for note in ignored] == ["/etc/f, line 3: this is not UTF-8"]


@pytest.mark.parametrize("line", ["Channel=\u201c{}\u201d # ours", "channel\u00a0=\u00a0{}\u00a0"])
def test_a_device_keeps_a_channel_that_an_earlier_release_read_in_a_code_page(line):
    url = "https://example.com/stable"
    assert config.parse("f", line.format(url).encode("cp1252"), Config(), []) == Config(channel=url)


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_a_device_keeps_the_settings_that_an_earlier_release_read(encoding):
    data = TEXT.replace("\n", "\r\n").encode(encoding)
    assert (config.parse("f", data, Config(), ignored := []), ignored) == (EXPECTED, [])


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
        ("CheckInterval=1", "cannot be"),
        ("RebootWindow=at night", "cannot be"),
        ("CAFile=ca.pem", "cannot be"),
        ("DeviceID=a/b", "cannot be"),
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
    assert config.parse("f", shipped.read_bytes(), Config._make(None for _ in Config._fields)) == Config()


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (
            "Channel=https://example.com/a/stable?key=a#b;c",
            {"channel": "https://example.com/a/stable?key=a#b;c"},
        ),
        ("channel = 'HTTP://[::1]:8080/beta/'", {"channel": "HTTP://[::1]:8080/beta/"}),
        ("RateLimit=20K/s", {"rate_limit": 20 << 10}),
        ("RateLimit=256kB/s", {"rate_limit": 256 << 10}),
        ("DownloadLimit=", {}),
        ("TokenKind=GatewayToken", {"token_kind": "GatewayToken"}),
    ],
)
def test_the_settings_of_a_fleet(line, expected):
    assert config.parse("f", line.encode(), Config()) == Config(**expected)


@pytest.mark.parametrize(
    "line",
    [
        "Channel=https://me:s3cret@example.com",
        "Channel=example.com/stable?s3cret",
        "Channel https://me:s3cret@example.com/stable",
        "https://me:s3cret@example.com/stable?a=b",
        "TokenFile=s3cret",
        "Token=s3cret",
        "TokenKind=s3cret",
    ],
)
def test_a_mistake_does_not_show_a_secret(line):
    with pytest.raises(Error, match="line 1") as caught:
        config.parse("f", line.encode(), Config())
    assert "s3cret" not in f"{caught.value} {caught.value.hint}"


def test_a_device_has_one_server(tmp_path):
    path = put(tmp_path, "a", "Channel=http://example.com/stable\nHawkBit=http://example.com/DEFAULT")
    with pytest.raises(Error, match="both"):
        config.load([("a", path)])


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


@pytest.mark.parametrize("rate", ["256kb/s", "256 Kb", "1Mbps", "2 Mbit/s"])
def test_a_rate_that_may_be_in_bits_is_refused(rate):
    with pytest.raises(Error, match="line 1: RateLimit") as refusal:
        config.parse("f", f"RateLimit={rate}".encode(), Config())
    assert "may mean bits" in refusal.value.hint
