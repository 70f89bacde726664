"""The files of Raspberry Pi Imager, in the shapes that its source gives them; and static addresses."""

import textwrap

import pytest

from abupdate.device.setup import address, form, imager, wifi
from abupdate.device.setup.wifi import Network

KEY, PSK, HELPER = "ssh-ed25519 AAAA me@desk", "ab" * 32, "   /usr/lib/raspberrypi-sys-mods/imager_custom"
SYSTEM = {("Hostname", "gate"), ("Timezone", "Europe/Berlin"), ("SSHKey", KEY)}
WIFI = Network('it\'s "Café" ', PSK, "DE", True)
REAL_KEY = f"ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAI{'A' * 43}"
SCRIPT = f"""#!/bin/sh
if [ -f /usr/lib/raspberrypi-sys-mods/imager_custom ]; then
{HELPER} set_hostname gate
{HELPER} enable_ssh -k '{KEY}'
{HELPER} set_wlan  -h 'it'"'"'s "Café" ' '{PSK}' 'DE'
{HELPER} set_timezone 'Europe/Berlin'
fi
   /usr/lib/userconf-pi/userconf 'pi' '$5$hash'
"""
USER_DATA = f"""#cloud-config
hostname: gate
manage_etc_hosts: true
timezone: Europe/Berlin
user:
  name: pi
  passwd: "$5$hash"
  ssh_authorized_keys:
    - "{KEY}"
runcmd:
  - [ systemctl, enable, --now, ssh ]
"""
NETWORK = f"""network:
  version: 2
  wifis:
    wlan0:
      regulatory-domain: "DE"
      access-points:
        "it's \\"Caf\\xc3\\xa9\\" ":
          hidden: true
          password: "{PSK}"
"""
TOML = f"""[system]
hostname = "gate"
[user]
password = "$5$hash"
[ssh]
authorized_keys = ["{KEY}"]
[wlan]
ssid = "it's \\"Café\\" "
password = "{PSK}"
hidden = true
country = "DE"
[locale]
timezone = "Europe/Berlin"
"""


@pytest.mark.parametrize(
    "files",
    [
        {"firstrun.sh": SCRIPT},
        {"user-data": USER_DATA, "network-config": NETWORK},
        {"rpi-preseed.toml": TOML},
    ],
)
@pytest.mark.parametrize("end", ["\n", "\r\n"])
def test_each_format_gives_the_same_settings_and_names_what_is_left(files, end):
    found = imager.read({name: text.replace("\n", end).encode() for name, text in files.items()})
    assert (set(found.settings), found.networks) == (SYSTEM, [WIFI])
    assert [what.split(":")[0] for what in found.unused] == ["a user and a password"]


@pytest.mark.parametrize("name", ["firstrun.sh", "custom.toml", "user-data", "network-config"])
def test_another_file_of_that_name_is_reported(name):
    found = imager.read({name: b"reboot"})
    assert (found.settings, found.unused) == ([], [f"{name}, which is not as Imager writes it"])


@pytest.fixture
def read(tmp_path):
    """Gives the checked form, and all that the notes on the card would say."""

    def run(name, text):
        found = imager.read({name: text if isinstance(text, bytes) else text.encode()})
        filled = found.form(tmp_path)
        return filled, [*filled.mistakes, *found.unused]

    return run


@pytest.mark.parametrize(
    "item",
    [
        '"{} OFFICE\\user@pc"',
        '"{} OFFICE\\nick@pc"',
        '"{} OFFICE\\xavier@pc"',
        '"{} my "old" laptop"',
        '"{} Jürgen"',
        "{} OFFICE\\user@pc",
        "{} laptop: old # and slow",
    ],
)
def test_no_comment_of_a_key_costs_the_key_or_the_file(read, item):
    text = f"users:\n- name: pi\n  ssh_authorized_keys:\n    - {item.format(REAL_KEY)}\nhostname: 007\n"
    filled, notes = read("user-data", text)
    assert ([key.split()[:2] for key in filled.ssh_keys], filled.hostname) == ([REAL_KEY.split()], "007")
    assert notes == []


@pytest.mark.parametrize(
    "line", ['locale: "de', "locale: [de", "\tlocale: de", "locale: a: b", "locale: \x07"]
)
def test_a_line_that_is_not_yaml_costs_no_other(read, line):
    filled, notes = read("user-data", f"hostname: gate\n{line}\nssh_authorized_keys: [{REAL_KEY}]\n")
    assert (filled.hostname, filled.ssh_keys) == ("gate", [REAL_KEY])
    assert notes == ["line 2 of user-data, which is not YAML"]


HOME, GUEST = Network("home", "open sesame", "", False), Network("guest", "", "", False)


@pytest.mark.parametrize(
    ("points", "networks"),
    [
        ('home:\n  password: "open sesame"  # on the router', [HOME]),
        ("home:\n  password: open sesame # on the router", [HOME]),
        ("guest: {}\nhome:\n  password: open sesame", [GUEST, HOME]),
        ("guest:\n  auth:\n    key-management: none\nhome: {password: open sesame}", [GUEST, HOME]),
        ("{home: {auth: {key-management: psk, password: open sesame}}}", [HOME]),
        ("0123:\n  password: 00123456", [Network("0123", "00123456", "", False)]),
        ('"Склад \\ "2"":\n  password: open sesame', [HOME._replace(name='Склад \\ "2"')]),
        ('"Café":\n  password: open sesame', [HOME._replace(name="Café")]),
    ],
)
def test_the_ways_of_writing_access_points(read, points, networks):
    text = "wifis:\n  renderer: networkd\n  wlan0:\n    access-points:\n" + textwrap.indent(points, " " * 6)
    filled, notes = read("network-config", text)
    assert (filled.networks, notes) == (networks, [])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("network-config", 'wifis:\n wlan0:\n  access-points:\n   home:\n    password: "open sesame\n'),
        ("custom.toml", '[wlan]\nssid = "home"\npassword = open sesame\n'),
        ("wpa_supplicant.conf", 'network={\nssid="home"\npassword="open sesame"\nkey_mgmt=WPA-EAP\n}'),
        ("wpa_supplicant.conf", 'network={\nssid="Склад"\npsk="open sesame"\n}'.encode("cp1251")),
    ],
)
def test_a_network_that_cannot_be_read_is_reported_and_not_taken_for_open(read, name, text):
    filled, notes = read(name, text)
    assert (filled.networks, bool(notes), "sesame" in str(notes)) == ([], True, False)


def test_a_bad_country_or_network_costs_no_other(read):
    points = "{guest: {password: short}, home: {password: open sesame}}"
    text = "wifis: {wlan0: {regulatory-domain: %s, access-points: %s}}"
    assert read("network-config", text % ("NO", points))[0].networks == [HOME._replace(country="NO")]
    filled, notes = read("network-config", text % ("Norway", points))
    assert (filled.networks, {note.split()[0] for note in notes}) == ([HOME], {"WifiPassword", "WifiCountry"})


@pytest.mark.parametrize("option", ["", " -h "])
def test_a_network_may_be_named_like_an_option(read, option):
    filled, _ = read("firstrun.sh", f"{HELPER} set_wlan {option}'-h' '{PSK}' 'DE'")
    assert filled.networks == [Network("-h", PSK, "DE", bool(option))]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("firstrun.sh", f"cat >x <<'WPAEOF'\nnetwork={{\n\tssid=hex:e9ff\n\tpsk={PSK}\n}}\nWPAEOF\n"),
        ("rpi-preseed.toml", f'[wlan]\nssid_hex = "e9ff"\npassword = "{PSK}"'),
    ],
)
def test_a_name_that_is_no_text_keeps_its_bytes(read, name, text):
    assert b"\nssid=e9ff\n" in wifi.configuration(*read(name, text)[0].networks)


def test_wpa_supplicant_conf_gives_all_its_networks_and_nothing_else(read):
    text = f"""country=gb # or US
pkcs11_module_path=/boot/evil.so
network={{
    ssid="Café #2"  # upstairs
    #psk="an old one"
    psk="a#b=c"d"e"
    scan_ssid=1
}}
network={{
    ssid="guest"
    key_mgmt=NONE
}}
network={{
    ssid="old"
    psk={PSK}
    disabled=1
}}
"""
    filled, notes = read("WPA_supplicant.conf.txt", text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert filled.networks == [Network("Café #2", 'a#b=c"d"e', "GB", True), GUEST._replace(country="GB")]
    written = wifi.configuration(*filled.networks)
    assert (notes, written.count(b"country=GB"), b"evil" in written) == ([], 1, False)


def test_a_static_address_for_the_wifi(tmp_path):
    filled = form.read(b"Address=10.0.0.5/255.255.255.0\nDNS=1.1.1.1, ::1\nInterface=Wi-Fi", tmp_path)
    assert address.configuration(filled.address) == (
        b"[Match]\nWLANInterfaceType=station\n\n[Network]\nAddress=10.0.0.5/24\nDNS=1.1.1.1 ::1\n"
    )


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("Address=10.0.0.5\nGateway=10.0.0.1", "the length of its prefix"),
        ("Address=10.0.0.5/24\nGateway=10.0.1.1", "in the network of Address"),
        ("Address=10.0.0.5/24\nDNS=dns.example.com", "DNS must be"),
        ("Address=10.0.0.0/24", "neither the first nor the last"),
        ("Address=10.0.0.1/24\nGateway=10.0.0.1", "not the device's own"),
        ("Gateway=10.0.0.1", "Address is missing"),
    ],
)
def test_half_an_address_is_not_set(tmp_path, text, cause):
    filled = form.read(text.encode(), tmp_path)
    assert (filled.address, filled.rest, cause in filled.mistakes[0]) == (None, text.split("\n"), True)
