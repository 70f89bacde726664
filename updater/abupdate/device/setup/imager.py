"""The files that Raspberry Pi Imager writes, or that guides to Raspberry Pi OS have people write.

They are read as data, and nothing in them is run.
"""

import re
import shlex
import tomllib
from collections.abc import Callable
from typing import Any

from abupdate import parsing
from abupdate.device.setup import cloud_init, supplicant
from abupdate.device.setup.found import KEYBOARD, PASSWORD, Found
from abupdate.device.setup.wifi import Network

# Imager quotes values and never options, which tells a network named -h from the option -h.
_CALL = re.compile(
    r"^\s*/usr/lib/raspberrypi-sys-mods/imager_custom +(\w+)((?: +-[\w-]+)*)"
    r"""((?:'[^']*'|"[^"]*"|\\.|[^'"\\\n])*)""",
    re.M,
)


def _from_script(text: str, found: Found) -> None:
    """Imager calls a helper of Raspberry Pi OS for each setting."""
    calls = _CALL.findall(text)
    # For a name that is not UTF-8, it writes only what it would do without that helper.
    direct = re.search(r"<<'WPAEOF'\n(.*?)\nWPAEOF", text, re.S)
    if direct and all(action != "set_wlan" for action, _, _ in calls):
        supplicant.read(direct[1], found)
    elif not calls:
        raise ValueError("it is not one of Imager's")
    for action, options, arguments in calls:
        try:
            words = shlex.split(arguments)
        except ValueError:
            found.unused.append(f"{action} in firstrun.sh, whose quotes do not match")
            continue
        if action in ("set_hostname", "set_timezone"):
            found.settings.append((action.removeprefix("set_").capitalize(), " ".join(words)))
        elif action == "enable_ssh":
            for key in filter(str.strip, "\n".join(words).split("\n")):
                found.add_key(key)
        elif action == "set_wlan":
            name, password, country = [*words, "", "", ""][:3]
            hidden = bool({"-h", "--hidden"} & set(options.split()))
            found.networks.append(Network(name, password, country, hidden))
        else:
            found.unused.append(KEYBOARD if action == "set_keymap" else "a further setting")
    if "userconf-pi/userconf" in text:
        found.unused.append(PASSWORD)


def _load_toml(text: str, found: Found) -> tuple[dict[str, Any], bool]:
    """Leaves out the lines that are not TOML. Also returns whether there were none."""
    lines, is_whole = f"{text}\n".split("\n"), True
    while True:
        try:
            return tomllib.loads("\n".join(lines)), is_whole
        except tomllib.TOMLDecodeError as error:
            if not (place := re.search(r"\(at line (\d+)", str(error))) or not lines[int(place[1]) - 1]:
                raise
            lines[int(place[1]) - 1], is_whole = "", False
            found.unused.append(f"line {place[1]} of the TOML file, which is not TOML")


def _from_toml(text: str, found: Found) -> None:
    tables, is_whole = _load_toml(text, found)
    if not (tables or is_whole):
        raise ValueError("it is not TOML")
    system, locale, wlan = (tables.get(name, {}) for name in ("system", "locale", "wlan"))
    named = {"Hostname": system.get("hostname"), "Timezone": locale.get("timezone")}
    found.settings += [(name, str(value)) for name, value in named.items() if value]
    keys = tables.get("ssh", {}).get("authorized_keys", [])
    for key in keys if isinstance(keys, list) else [keys]:
        found.add_key(str(key))
    found.unused += [PASSWORD] if "password" in tables.get("user", {}) else []
    found.unused += [KEYBOARD] if "keymap" in locale else []
    found.unused += ["buses: use config.txt"] if "interfaces" in tables else []
    if wlan.keys() & {"ssid", "ssid_hex"}:
        name = wlan.get("ssid") or bytes.fromhex(wlan["ssid_hex"]).decode(errors="surrogateescape")
        password, country = str(wlan.get("password", "")), str(wlan.get("country", ""))
        if password or is_whole:
            found.networks.append(Network(str(name), password, country, wlan.get("hidden") is True))
        else:
            found.unused.append("a Wi-Fi network whose password could not be read")


def _from_userconf(_text: str, found: Found) -> None:
    found.unused.append(PASSWORD)


_READERS: dict[str, Callable[[str, Found], None]] = {
    "firstrun.sh": _from_script,
    "user-data": cloud_init.read_user_data,
    "network-config": cloud_init.read_network_config,
    "custom.toml": _from_toml,
    "rpi-preseed.toml": _from_toml,
    "wpa_supplicant.conf": supplicant.read,
    "userconf": _from_userconf,
}


def _stem(name: str) -> str:
    """Windows hides the .txt that Notepad adds."""
    return re.sub(r"(\.txt)+$", "", name.lower())


def is_known(name: str) -> bool:
    return _stem(name) in _READERS


def read(files: dict[str, bytes]) -> Found:
    """`files` has the contents of known files, by their names."""
    found = Found()
    for name, data in files.items():
        before = len(found.unused)
        try:
            _READERS[_stem(name)]("\n".join(parsing.all_lines_on_device(data)), found)
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            found.unused[before:] = [f"{name}, which is not as Imager writes it"]
    found.unused = list(dict.fromkeys(found.unused))
    return found


def country(cmdline: bytes) -> str:
    """Imager 1 names the Wi-Fi's country only in cmdline.txt."""
    named = re.findall(rb"cfg80211\.ieee80211_regdom=([A-Za-z]{2})(?!\S)", cmdline)
    return str(named[-1].decode().upper()) if named else ""
