"""The report on a real board, from files as its kernel shows them."""

import json
import subprocess
import sys
from pathlib import Path

from abupdate.device.lifecycle.boot_sets import IGNORED
from abupdate.vm import board_facts
from trees import put

TREE = "sys/firmware/devicetree/base"
STATE = "run/abupdate/state/state.json"


def facts(root, files, **boot_set):
    """As the device is asked: the file's text is the program."""
    for name, content in files.items():
        put(root, name, content)
    command = [sys.executable, "-I", "-c", Path(board_facts.__file__).read_text(), root, json.dumps(boot_set)]
    return json.loads(subprocess.check_output(command))


def interface(name, address, assigned=0, **more):
    files = {
        "address": f"{address}\n",
        "addr_assign_type": f"{assigned}\n",
        "type": "1\n",
        "device/uevent": "",
    }
    return {f"sys/class/net/{name}/{file}": content for file, content in (files | more).items()}


def test_a_board_on_which_all_works(tmp_path):
    files = {
        f"{TREE}/chosen/bootloader/build-timestamp": (1616057651).to_bytes(4),
        f"{TREE}/chosen/os_prefix": "slot-b/\0",
        f"{TREE}/chosen/stdout-path": "serial1:115200n8\0",
        STATE: json.dumps({"boot_sets": {"tryboot_works": True}}),
        "sys/class/tty/console/active": "tty1 ttyS1\n",
        **interface("end0", "dc:a6:32:01:02:03"),
        "sys/class/net/end0/device/of_node/local-mac-address": bytes.fromhex("dca632010203"),
        **interface("wlan0", "dc:a6:32:01:02:04", phy80211=""),
        "sys/class/net/lo/type": "772\n",
        "sys/class/bluetooth/hci0/device/of_node/local-bd-address": bytes.fromhex("05020132a6dc"),
        "sys/kernel/debug/bluetooth/hci0/identity": "dc:a6:32:01:02:05 (type 0) 00 00:00:00:00:00:00\n",
        "sys/class/watchdog/watchdog0/identity": "Broadcom BCM2835 Watchdog timer\n",
        "sys/class/watchdog/watchdog0/state": "active\n",
        "sys/class/watchdog/watchdog0/timeout": "63\n",
        "sys/class/thermal/thermal_zone0/temp": "48686\n",
    }
    assert facts(tmp_path, files, slot="b", booted_slot="b") == {
        "EEPROM": "built on 2021-03-18",
        "Tryboot": "worked",
        "os_prefix": "worked, with slot-b/",
        "Console": "tty1 ttyS1; the device tree names serial1:115200n8",
        "Ethernet": "address from the device tree",
        "Wi-Fi": "address from the chip or its driver",
        "Bluetooth": "address from the device tree",
        "Watchdog": "Broadcom BCM2835 Watchdog timer, active, 63 s",
        "Temperature": "49 °C",
    }


def test_a_board_on_which_nothing_does(tmp_path):
    files = {
        f"{TREE}/compatible": "raspberrypi,3-model-b\0brcm,bcm2837\0",
        f"{TREE}/chosen/os_prefix": "\0",
        STATE: json.dumps({"boot_sets": {"reason": IGNORED}}),
        **interface("eth0", "02:11:22:33:44:55", assigned=1),
        **interface("wlan0", "b8:27:eb:74:f2:6c", phy80211=""),
        "usr/lib/firmware/brcm/brcmfmac43455-sdio.txt": "boardrev=0x1304\nmacaddr=B8:27:EB:74:F2:6C\n",
        "sys/class/bluetooth/hci0/uevent": "",
        "sys/kernel/debug/bluetooth/hci0/identity": "43:43:a1:12:1f:ac (type 0) 00 00:00:00:00:00:00\n",
    }
    shared = "address from the chip's firmware file, and so shared with other boards"
    assert facts(tmp_path, files, slot="a", booted_slot=None) == {
        "EEPROM": "none",
        "Tryboot": "failed",
        "os_prefix": "ignored",
        "Console": "none",
        "Ethernet": "address random",
        "Wi-Fi": shared,
        "Bluetooth": shared,
        "Watchdog": "none",
        "Temperature": "no sensor",
    }
