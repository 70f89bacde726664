"""Carrying out setup.txt, and clearing it from the card."""

from pathlib import Path

import pytest

from abupdate.device.lifecycle import reset
from abupdate.device.setup.apply import set_up
from abupdate.disk.fat import Fat
from abupdate.errors import Error
from abupdate.service import operations
from stories import wipe
from trees import put

pytestmark = pytest.mark.strategy("snapshot")
# Longer than a cluster.
TEXT = b"Hostname=door\n" + b"#\n" * 400 + b"WifiName=home\nWifiPassword=open sesame\n"


@pytest.fixture
def fat(card):
    return Fat(card.run / "partitions/firmware")


def run(card):
    with card.device(write=False) as device:
        set_up(device.boot, card.root)


def test_no_secret_stays_on_the_partition(card, fat):
    fat.create("SETUP.TXT.txt", TEXT)
    run(card)
    assert fat.names("") == ["config.txt"]
    assert b"sesame" not in Path(fat.device).read_bytes()
    assert (card.run / "state/wifi.conf").stat().st_mode & 0o777 == 0o600
    card.update(2)
    assert (card.root / "etc/hostname").read_text() == "door\n"


def test_mistakes_are_reported_until_they_are_corrected(card, fat):
    fat.create("setup.txt", b"Colour=blue\n" + TEXT)
    fat.create("setup.rtf", b"{\\rtf1}")
    run(card)
    report = fat.read("setup-errors.txt").decode()
    assert "setup.txt: Line 1: write" in report
    assert "setup.rtf: Save it as plain text" in report
    assert b"Colour=blue\r\n# Hostname has been set.\r\n" in fat.read("setup.txt")
    assert b"sesame" not in Path(fat.device).read_bytes()
    assert "setup-errors.txt" in card.status()["warnings"][0]

    before = card.digest("firmware")
    run(card)
    assert card.digest("firmware") == before

    fat.delete("setup.rtf")
    fat.create("setup.txt", b"Hostname=gate")
    run(card)
    assert (fat.names(""), (card.root / "etc/hostname").read_text()) == (["config.txt"], "gate\n")


def test_a_file_that_was_half_shredded_is_not_read_again(card, fat):
    fat.create("setup.txt", bytes(512) + TEXT[512:])
    run(card)
    assert (fat.names(""), (card.run / "state/wifi.conf").exists()) == (["config.txt"], False)
    assert b"sesame" not in Path(fat.device).read_bytes()


def test_the_file_waits_while_its_settings_could_not_be_kept(card, fat):
    fat.create("setup.txt", TEXT)
    card.power_off()
    wipe(card.path, "data")
    card.boot()
    with pytest.raises(Error, match="the data partition"):
        run(card)
    assert fat.read("setup.txt") == TEXT


def test_a_static_address_and_a_device_id_outlive_a_reset_that_keeps_the_setup(card, fat):
    fat.create("setup.txt", b"IP address: 10.1.2.3/24\nGateway=10.1.2.1\nDevice ID=pole-7\n")
    run(card)
    text = (card.run.parent / "systemd/network/10-wired-static.network").read_text()
    assert text.endswith("Address=10.1.2.3/24\nGateway=10.1.2.1\nDNS=10.1.2.1\n")
    with card.device() as device:
        reset.request(device, keep_setup=True)
    card.boot()
    assert (kept := card.run / "state/credentials/network.network.10-wired-static").read_text() == text
    with card.device(write=False) as device:
        assert device.id == "pole-7"
    Fat(card.run / "partitions/firmware").create("setup.txt", b"Address=DHCP")
    run(card)
    assert not kept.exists()


def test_imager_s_settings_apply_and_its_script_neither_runs_nor_stays(card, fat, tmp_path):
    helper = "   /usr/lib/raspberrypi-sys-mods/imager_custom"
    lines = [
        "#!/bin/bash",
        f"touch {tmp_path}/ran",
        f"{helper} set_hostname gate",
        f"{helper} set_keymap 'de'",
    ]
    lines += [f"{helper} set_wlan '$(reboot)' 'open sesame' 'DE'"]
    fat.create("firstrun.sh", "\n".join(lines).encode())
    run(card)
    assert (card.root / "etc/hostname").read_text() == "gate\n"
    assert f"ssid={b'$(reboot)'.hex()}\n" in (card.run / "state/wifi.conf").read_text()
    assert sorted(fat.names("")) == ["config.txt", "imager-notes.txt"]
    assert b"keyboard" in fat.read("imager-notes.txt")
    assert "imager-notes.txt" in card.status()["warnings"][0]
    assert (b"sesame" in Path(fat.device).read_bytes(), (tmp_path / "ran").exists()) == (False, False)


def test_the_country_of_imager_1_arrives_from_cmdline_txt(card, fat):
    fat.create(
        "network-config", b'wifis:\n wlan0:\n  access-points:\n   "home":\n    password: "open sesame"'
    )
    fat.create("cmdline.txt", b" cfg80211.ieee80211_regdom=NO")
    run(card)
    assert "\ncountry=NO\n" in (card.run / "state/wifi.conf").read_text()


def test_the_files_of_older_guides_are_applied_or_reported_and_cleared(card, fat):
    fat.create("wpa_supplicant.conf", b'country=DE\nnetwork={\n ssid="home"\n psk="open sesame"\n}\n')
    fat.create("userconf.txt", b"pi:$6$sesame")
    run(card)
    assert f"ssid={b'home'.hex()}\n" in (card.run / "state/wifi.conf").read_text()
    assert sorted(fat.names("")) == ["config.txt", "imager-notes.txt"]
    assert b"only root can log in" in fat.read("imager-notes.txt")
    assert b"sesame" not in Path(fat.device).read_bytes()


def test_a_file_that_the_settings_forbid_is_reported(card, fat):
    put(card.root, "etc/abupdate/abupdate.conf", "SetupFile=no")
    fat.create("setup.txt", TEXT)
    operations.set_up(card.access("system"))
    assert (fat.read("setup.txt"), (card.run / "state/wifi.conf").exists()) == (TEXT, False)
    assert "still has setup.txt" in card.status()["warnings"][0]
