"""The networks in a wpa_supplicant.conf. It is never used as it is, since it can name code to load."""

from abupdate import parsing
from abupdate.device.setup.found import Found
from abupdate.device.setup.wifi import Network


def _value(text: str) -> str:
    """Without its comment, which can only start after the last quote."""
    quoted, quote, rest = text.rpartition('"') if text.startswith('"') else ("", "", text)
    return f"{quoted}{quote}{rest.partition('#')[0]}".strip()


def _string(value: str) -> str:
    """It is in quotes, or else in hex."""
    if (text := parsing.unquoted(value)) != value:
        return text
    return bytes.fromhex(value.removeprefix("hex:")).decode(errors="surrogateescape")


def _network(block: dict[str, str], country: str) -> Network:
    if "psk" in block:
        password = parsing.unquoted(block["psk"])  # in hex it is the key, which counts as a password
    elif "sae_password" in block:
        password = _string(block["sae_password"])
    elif block.get("key_mgmt", "").upper() == "NONE" and "wep_key0" not in block:
        password = ""
    else:
        raise ValueError("neither open nor WPA with a password")
    return Network(_string(block["ssid"]), password, country, block.get("scan_ssid") == "1")


def read(text: str, found: Found) -> None:
    blocks: list[dict[str, str]] = []
    country = ""
    for line in text.split("\n"):
        name, _, value = (part.strip() for part in line.partition("="))
        if (name := name.lower()) == "network":
            blocks.append({})
        elif name == "country":
            country = parsing.unquoted(_value(value))
        elif blocks:
            blocks[-1][name] = _value(value)
    if not blocks:
        found.unused.append("wpa_supplicant.conf, in which no network could be read")
    for number, block in enumerate(blocks, 1):
        try:
            if block.get("disabled") != "1":
                found.networks.append(_network(block, country))
        except (ValueError, KeyError):
            found.unused.append(
                f'network {number} of wpa_supplicant.conf: write ssid="...", and psk="..." or key_mgmt=NONE'
            )
