"""What only a real board can tell, for the report on a device. No answer holds an address or a serial number.

This file is sent to the device and runs there, under any release. So it imports nothing of abupdate's.
"""

import json
import re
import sys
import time
from pathlib import Path
from typing import Any

_TREE = "sys/firmware/devicetree/base"
# The kernel's addr_assign_type, where it is not 0 for a permanent address.
_ASSIGNED = {"1": "random", "2": "taken from another device", "3": "set by a program"}
# How the addresses end that Broadcom's chips and their firmware files come with.
_PLACEHOLDERS = (":1f:ac", "aa:aa:aa:aa:aa:aa", "00:00:00:00:00:00")
_SHARED = "from the chip's firmware file, and so shared with other boards"


def _bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError:
        return b""


def _text(path: Path) -> str:
    return _bytes(path).decode(errors="replace").strip("\0 \n")


def _eeprom(root: Path) -> str:
    if built := int.from_bytes(_bytes(root / _TREE / "chosen/bootloader/build-timestamp")):
        return time.strftime("built on %Y-%m-%d", time.gmtime(built))
    return "none" if "brcm,bcm2837" in _text(root / _TREE / "compatible") else ""


def _tryboot(root: Path) -> str:
    sets = json.loads(_text(root / "run/abupdate/state/state.json") or "{}").get("boot_sets", {})
    if sets.get("tryboot_works"):
        return "worked"
    if "ignores the request" in sets.get("reason", ""):
        return "failed"
    return "not tried; that takes a release with another boot set"


def _os_prefix(root: Path, boot_set: dict[str, Any]) -> str:
    # Not status's booted slot, which makes do with the path of systemd-boot.
    prefix = root / _TREE / "chosen/os_prefix"
    if not boot_set.get("slot"):
        return "not used"
    if re.fullmatch("slot-[ab]/", _text(prefix)):
        return f"worked, with {_text(prefix)}"
    if boot_set.get("booted_slot") and not prefix.exists():
        return f"slot {boot_set['booted_slot']} booted, but the device tree does not say so"
    return "ignored"


def _console(root: Path) -> str:
    consoles = _text(root / "sys/class/tty/console/active") or "none"
    named = _text(root / _TREE / "chosen/stdout-path")
    return f"{consoles}; the device tree names {named}" if named else consoles


def _address_source(root: Path, interface: Path) -> str:
    address = _text(interface / "address")
    if assigned := _ASSIGNED.get(_text(interface / "addr_assign_type")):
        return assigned
    # A USB adapter's node belongs to the parent of its interface.
    nodes = (interface / "of_node", interface / "device/of_node", interface / "device/../of_node")
    if address in {_bytes(node / f"{kind}mac-address").hex(":") for node in nodes for kind in ("", "local-")}:
        return "from the device tree"
    settings = root.glob("usr/lib/firmware/brcm/*.txt")
    if any(f"macaddr={address}" in _text(file).lower().split() for file in settings):
        return _SHARED
    return "from the chip or its driver"


def _network(root: Path, *, wireless: bool) -> str:
    found = [
        f"address {_address_source(root, interface)}"
        for interface in sorted(root.glob("sys/class/net/*"))
        if (interface / "device").exists() and _text(interface / "type") == "1"
        if (interface / "phy80211").exists() == wireless
    ]
    return "; ".join(found) or "none"


def _bluetooth(root: Path) -> str:
    if not (adapter := root / "sys/class/bluetooth/hci0").exists():
        return "none"
    if not (address := _text(root / "sys/kernel/debug/bluetooth/hci0/identity")[:17]):
        return "present, with no address yet"
    if address.endswith(_PLACEHOLDERS):
        return f"address {_SHARED}"
    if address == _bytes(adapter / "device/of_node/local-bd-address")[::-1].hex(":"):
        return "address from the device tree"
    return "address from the chip, or set by a program"


def _watchdog(root: Path) -> str:
    if not (folder := root / "sys/class/watchdog/watchdog0").exists():
        return "none"
    name, state, timeout = (_text(folder / name) or "?" for name in ("identity", "state", "timeout"))
    return f"{name}, {state}, {timeout} s"


def _temperature(root: Path) -> str:
    readings = (_text(path) for path in sorted(root.glob("sys/class/thermal/thermal_zone*/temp")))
    return ", ".join(f"{int(reading) / 1000:.0f} °C" for reading in readings if reading) or "no sensor"


def facts(root: Path, boot_set: dict[str, Any]) -> dict[str, str]:
    """`boot_set` is that part of `status`. An answer that cannot be had is empty."""
    return {
        "EEPROM": _eeprom(root),
        "Tryboot": _tryboot(root),
        "os_prefix": _os_prefix(root, boot_set),
        "Console": _console(root),
        "Ethernet": _network(root, wireless=False),
        "Wi-Fi": _network(root, wireless=True),
        "Bluetooth": _bluetooth(root),
        "Watchdog": _watchdog(root),
        "Temperature": _temperature(root),
    }


if __name__ == "__main__":
    json.dump(facts(Path(sys.argv[1]), json.loads(sys.argv[2])), sys.stdout)
