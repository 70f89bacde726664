"""A wireless network, and wpa_supplicant's configuration for it.

Nothing tells whether quotes or stray spaces are part of a name or a password, so each reading is tried.
"""

import hashlib
import itertools
import re
from typing import NamedTuple

from abupdate import parsing


class Network(NamedTuple):
    name: str
    password: str  # empty for an open network
    country: str
    hidden: bool


def _is_key(password: str) -> bool:
    return bool(re.fullmatch("[0-9a-fA-F]{64}", password))


def _readings(text: str) -> list[str]:
    bare = parsing.unquoted(text)
    return list(dict.fromkeys([bare, bare.replace("\N{NO-BREAK SPACE}", " "), text, text.strip() or text]))


def _names(text: str) -> list[bytes]:
    # A name is any bytes, and one that was given in hex need not be UTF-8.
    names = (reading.encode(errors="surrogateescape") for reading in _readings(text))
    return [name for name in names if 0 < len(name) <= 32]


def _passwords(text: str) -> list[str]:
    if not parsing.unquoted(text):
        return [""]
    return [word for word in _readings(text) if 8 <= len(word.encode()) <= 63 or _is_key(word)]


def check_name(text: str) -> str:
    if not _names(text) or not parsing.unquoted(text):
        raise ValueError("the network's name, of 1 to 32 bytes")
    return text


def check_password(text: str) -> str:
    if not _passwords(text):
        raise ValueError("8 to 63 characters long, or empty for an open network")
    return text


def check_country(text: str) -> str:
    if not re.fullmatch("[A-Za-z]{2}", text):
        raise ValueError("a country's two letters, such as DE or US")
    return text.upper().replace("UK", "GB")


def _ways(name: bytes, password: str) -> list[list[str]]:
    if not password:
        return [["key_mgmt=NONE"]]
    if _is_key(password):
        key = password
    else:
        key = hashlib.pbkdf2_hmac("sha1", password.encode(), name, 4096, 32).hex()
    wpa2 = ["key_mgmt=WPA-PSK WPA-PSK-SHA256", f"psk={key}", "ieee80211w=1", "priority=1"]
    # Apart and second, since the Pi's own chip may fail at WPA3 on a network that offers both.
    wpa3 = ["key_mgmt=SAE", f"sae_password={password.encode().hex()}", "ieee80211w=2"]
    return [wpa2] if _is_key(password) else [wpa2, wpa3]


def configuration(*networks: Network) -> bytes:
    """What a person typed appears only in hex."""
    lines = ["ctrl_interface=/run/wpa_supplicant", "p2p_disabled=1", "sae_pwe=2"]
    lines += [f"country={network.country}" for network in networks if network.country][:1]
    for network in networks:
        for name, password in itertools.product(_names(network.name), _passwords(network.password)):
            for way in _ways(name, password):
                lines += ["network={", f"ssid={name.hex()}", f"scan_ssid={int(network.hidden)}", *way, "}"]
    return "\n".join([*lines, ""]).encode()
