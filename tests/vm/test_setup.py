"""A first boot with setup.txt."""

import subprocess

import pytest
from cryptography.hazmat.primitives import serialization

from abupdate.disk import table
from stories import copy_of

NAME, PASSWORD = 'Caf\u00e9 "5" $(reboot)', "it's #1; `id` \\"
ACCESS_POINT = f"""network={{
mode=2
frequency=2412
ssid={NAME.encode().hex()}
key_mgmt=WPA-PSK
proto=RSN
pairwise=CCMP
psk="{PASSWORD}"
}}
"""


@pytest.mark.full
@pytest.mark.strategy("snapshot")
def test_a_file_from_notepad_sets_the_device_up(machines, new_card, scratch, key):
    public = key.public_key().public_bytes(serialization.Encoding.OpenSSH, serialization.PublicFormat.OpenSSH)
    lines = ["hostname = Kiosk-7", "Time Zone=europe/berlin", f"SSHKey={public.decode()} me", "Colour=blue"]
    lines += [f"WifiName={NAME}", f"WifiPassword={PASSWORD}", "WifiCountry=de"]
    card = copy_of(new_card, scratch / "card.img")
    firmware = f"{card}@@{table.read(card)['firmware'].offset}"
    command = ["mcopy", "-i", firmware, "-", "::/Setup.txt.TXT"]
    subprocess.run(command, input="\r\n".join(lines).encode("utf-16"), check=True)

    device = machines(card)
    device.boot()
    assert "see setup-errors.txt" in device.expect_release("1")["warnings"][0]
    assert device.shell("hostname; date -d @0 +%Z").output == "kiosk-7\nCET\n"
    left = device.run("mtype", "-i", "/run/abupdate/partitions/firmware", "::/setup*").output
    assert "Line 4:" in left
    assert "it's" not in left

    private = key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.OpenSSH, serialization.NoEncryption()
    )
    write = ["sh", "-c", 'umask 77; printf %s "$1" >"$2"', "sh"]
    device.run(*write, private.decode(), "/run/key")
    login = device.run("ssh", "-ni", "/run/key", "-o", "StrictHostKeyChecking=no", "127.0.0.1", "id", "-un")
    assert login.output == "root\n"

    # Two simulated radios, of which the second becomes the access point.
    device.run(*write, ACCESS_POINT, "/run/access-point.conf")
    device.run("systemctl", "mask", "--runtime", "abupdate-wifi@wlan1.service")
    device.run("modprobe", "mac80211_hwsim", "radios=2")
    device.run("systemd-run", "wpa_supplicant", "-i", "wlan1", "-c", "/run/access-point.conf")
    device.wait_until("wpa_cli -i wlan0 status | grep -qx wpa_state=COMPLETED")
    assert "country DE: DFS-ETSI" in device.run("iw", "reg", "get").output
    assert "80-wireless.network" in device.run("networkctl", "status", "wlan0").output
    device.run("test", "-s", "/usr/lib/firmware/brcm/brcmfmac43455-sdio.raspberrypi,4-model-b.txt")
