"""Reading setup.txt."""

import pytest

from abupdate.device.setup import form, wifi
from abupdate.device.setup.wifi import Network
from trees import put

KEY = "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA me@desk"
TEXT = f"""# The one by the door
Hostname=kiosk-7
Timezone=America/New_York
SSHKey={KEY}
WifiName=Caf\u00e9 #2
WifiPassword=a=b; c:d
WifiCountry=US
"""


@pytest.fixture
def read(tmp_path):
    put(tmp_path, "America/New_York", "TZif2")
    put(tmp_path, "zone.tab", "# not a zone")
    return lambda data: form.read(data if isinstance(data, bytes) else data.encode(), tmp_path)


@pytest.mark.parametrize(
    "data",
    [
        *(TEXT.encode(name) for name in ("utf-8", "utf-8-sig", "utf-16")),
        TEXT.replace("\n", "\r\n"),
        TEXT.replace("\n", " \r"),
        TEXT.replace("Hostname=kiosk-7", ' HOST NAME : "Kiosk-7"  # short'),
        TEXT.replace("America/New_York", "america/new york"),
        TEXT.replace("SSHKey=", ""),
        TEXT.replace("WifiName", "SSID").replace("WifiCountry=US", "wi-fi country=us"),
    ],
)
def test_the_ways_in_which_people_write_it(read, data):
    found = read(data)
    assert (found.hostname, found.timezone, found.ssh_keys) == ("kiosk-7", "America/New_York", [KEY])
    assert (found.networks, found.mistakes) == ([Network("Caf\u00e9 #2", "a=b; c:d", "US", False)], [])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "name", ["Home", "B\u00fcro", "J\u00fcrgen\u2019s iPhone", "\u00c6r\u00f8", "\u20acuro"]
)
@pytest.mark.parametrize("password", ["p\u00e4ssw\u00f6rd\u00a71", "x$9!#}{@~^%&*"])
def test_two_short_lines_are_read_exactly(read, encoding, name, password):
    """They are too little for a statistical guess at the encoding, and one wrong letter means no network."""
    found = read(f"WifiName={name}\r\nWifiPassword={password}\r\n".encode(encoding))
    assert found.networks == [Network(name, password, "", False)]


@pytest.mark.parametrize(
    ("name", "encoding"), [("Склад", "cp1251"), ("Büro", "cp1252"), ("倉庫", "shift_jis")]
)
def test_a_line_in_a_code_page_is_refused_and_the_others_count(read, name, encoding):
    found = read(f"# {name}\nHostname=door\nWifiName={name}\nWifiPassword=open sesame".encode(encoding))
    assert (found.hostname, found.networks) == ("door", [])
    assert found.mistakes == ["Line 3: WifiName is not UTF-8. Type it again, and save the file as UTF-8."]


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf_16_without_its_mark_sets_nothing(read, encoding):
    found = read(TEXT.encode(encoding))
    assert not found.has_settings
    assert all("save the file as UTF-8" in mistake for mistake in found.mistakes)
    assert found.mistakes


def test_an_older_name_of_a_time_zone_is_a_link(read, tmp_path):
    (tmp_path / "US").mkdir()
    (tmp_path / "US/Eastern").symlink_to("../America/New_York")
    assert read("Timezone=us/eastern").timezone == "US/Eastern"


@pytest.mark.parametrize(
    ("line", "mistake"),
    [
        ("Hostname=my secret", "Line 2: Hostname must be"),
        ("Hostname=kiosk #1", "Line 2: Hostname must be"),
        ("DeviceID=Kiosk #1", "Line 2: DeviceID must be"),
        ("Timezone=../secret", "Line 2: Timezone must be"),
        ("Timezone=America", "Line 2: Timezone must be"),
        ("Timezone=zone.tab", "Line 2: Timezone must be"),
        (f"SSHKey={KEY[:60]}", "Line 2: SSHKey must be"),
        (f'SSHKey=command="secret" {KEY}', "Line 2: SSHKey must be"),
        ("Pasword=secret", "Line 2: write Setting=value"),
        ("secret", "Line 2: write Setting=value"),
        ("WifiName=home\nWifiPassword=secret", "Line 3: WifiPassword must be 8 to 63"),
        (f"WifiName={'x' * 33}\nWifiPassword=", "Line 2: WifiName must be"),
        ("WifiName=a\nWifiName=b\nWifiPassword=", "Line 3: WifiName must be given only once"),
        ("WifiName=home\nWifiPassword=\nWifiCountry=Germany", "Line 4: WifiCountry must be"),
        ("WifiName=home", "WifiPassword is missing"),
        ("WifiPassword=a secret word", "WifiName is missing"),
    ],
)
def test_a_mistake_is_named_but_not_quoted_and_the_rest_counts(read, line, mistake):
    found = read(f"SSHKey={KEY}\n{line}")
    [said] = found.mistakes
    assert said.startswith(mistake)
    assert "secret" not in said
    assert (found.ssh_keys, found.networks) == ([KEY], [])
    assert found.rest == ["# SSHKey has been set.", *line.split("\n")]


def settings(network, name):
    return [line for line in wifi.configuration(network).decode().splitlines() if line.startswith(f"{name}=")]


def test_the_key_is_that_of_the_standard():
    """The example in IEEE 802.11, annex J."""
    key = "f42c6fc52df0ebef9ebb4b90b38a5f902e83fe1b135a70e23aed762e9710a12e"
    for password in ("password", key):
        assert settings(Network("IEEE", password, "", False), "psk") == [f"psk={key}"]


def test_quotes_may_or_may_not_belong_to_a_name():
    network = Network('"}$(id)"', "", "", False)
    assert settings(network, "ssid") == [f"ssid={name.hex()}" for name in (b"}$(id)", b'"}$(id)"')]
    assert settings(network, "key_mgmt") == ["key_mgmt=NONE"] * 2


def test_a_space_pasted_from_a_web_page_may_be_a_plain_one():
    assert f"ssid={b'a b'.hex()}" in settings(Network("a\u00a0b", "", "", False), "ssid")
