"""The files of Raspberry Pi Imager, in the shapes that its source gives them; and static addresses."""

import pytest

from abupdate.device.setup import address, form, imager

KEY, PSK, HELPER = "ssh-ed25519 AAAA me@desk", "ab" * 32, "   /usr/lib/raspberrypi-sys-mods/imager_custom"
SYSTEM = {("Hostname", "gate"), ("Timezone", "Europe/Berlin"), ("SSHKey", KEY)}
WIFI = {
    ("WifiName", '"it\'s "Café" "'),
    ("WifiPassword", f'"{PSK}"'),
    ("WifiCountry", "DE"),
    ("WifiHidden", "yes"),
}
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
    found = [
        item for name, text in files.items() for item in imager.read(name, text.replace("\n", end).encode())
    ]
    assert {item for item in found if item[0]} == SYSTEM | WIFI
    assert [what.split(":")[0] for name, what in found if not name] == ["a user and a password"]


@pytest.mark.parametrize("name", ["firstrun.sh", "custom.toml"])
def test_another_file_of_that_name_is_reported(name):
    assert imager.read(name, b"reboot") == [(None, "the whole file, which is not as Imager writes it")]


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
        ("Gateway=10.0.0.1", "Address is missing"),
    ],
)
def test_half_an_address_is_not_set(tmp_path, text, cause):
    filled = form.read(text.encode(), tmp_path)
    assert (filled.address, filled.rest, cause in filled.mistakes[0]) == (None, text.split("\n"), True)
