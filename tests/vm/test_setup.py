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
# What a neighbour sends for `ssh depot.local`.
QUESTION = """
import socket
asker = socket.socket(type=socket.SOCK_DGRAM)
asker.settimeout(3)
asker.bind(("", 5353))
group, own = socket.inet_aton("224.0.0.251"), socket.inet_aton("10.9.0.1")
asker.setsockopt(socket.IPPROTO_IP, socket.IP_MULTICAST_IF, own)
asker.setsockopt(socket.IPPROTO_IP, socket.IP_ADD_MEMBERSHIP, group + own)
query = bytes.fromhex("000000000001000000000000") + b"\\5depot\\5local" + bytes.fromhex("0000010001")
asker.sendto(query, ("224.0.0.251", 5353))
answer = b""
while not (b"depot" in answer and socket.inet_aton("10.9.0.2") in answer):
    answer = asker.recv(1500)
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
    device.run("udevadm", "settle")
    device.run("ip", "netns", "add", "neighbour")
    device.run("iw", "phy", "phy1", "set", "netns", "name", "neighbour")
    neighbour = ["ip", "netns", "exec", "neighbour"]
    device.run("systemd-run", *neighbour, "wpa_supplicant", "-i", "wlan1", "-c", "/run/access-point.conf")
    device.wait_until("wpa_cli -i wlan0 status | grep -qx wpa_state=COMPLETED")
    assert "country DE: DFS-ETSI" in device.run("iw", "reg", "get").output
    assert "80-wireless.network" in device.run("networkctl", "status", "wlan0").output
    device.run("test", "-s", "/usr/lib/firmware/brcm/brcmfmac43455-sdio.raspberrypi,4-model-b.txt")
    device.wait_until("resolvectl mdns wlan0 | grep -q ': yes'")

    def set_up(name, text):
        device.run(*write, text, "/run/file")
        device.run("mcopy", "-o", "-i", "/run/abupdate/partitions/firmware", "/run/file", f"::/{name}")
        device.run("systemctl", "reset-failed", "abupdate-setup.service")  # also its limit of starts
        device.run("systemctl", "restart", "abupdate-setup.service")

    for zone, short in (("US/Eastern", "EST"), ("Asia/Calcutta", "IST")):
        set_up("Setup.txt.TXT", f"Timezone={zone}\nHostname=depot\nAddress=10.9.0.2/24\nInterface=wifi\n")
        assert device.shell("date -d @0 +%Z").output == f"{short}\n"
    device.run("networkctl", "reload")
    device.run(*neighbour, "ip", "address", "add", "10.9.0.1/24", "dev", "wlan1")
    device.run(*write, QUESTION, "/run/question.py")
    device.wait_until(f"{' '.join(neighbour)} python3 /run/question.py")

    # Each of these starts the set-up by itself.
    set_up("wpa_supplicant.conf", 'network={\nssid="home"\npsk="open sesame"\n}\n')
    device.run("grep", "-x", f"ssid={b'home'.hex()}", "/run/abupdate/state/wifi.conf")
    set_up("user-data", "hostname: gate\n")
    assert device.shell("hostname").output == "gate\n"
    set_up("userconf.txt", "pi:$6$hash")
    notes = device.run("mtype", "-i", "/run/abupdate/partitions/firmware", "::/imager-notes.txt").output
    assert "only root can log in" in notes
