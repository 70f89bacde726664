"""cloud-init's user-data and network-config, as far as setup.txt has a setting for them."""

import json
import re
from contextlib import suppress
from typing import Any

import yaml

from abupdate.device.setup.found import KEYBOARD, PASSWORD, Found
from abupdate.device.setup.wifi import Network

_QUOTED = re.compile(r'(\s*(?:- +|[\w-]+: +)?)"(.*)"(:?\s*)')
_REPAIRS = 20
_PASSWORDS = {"passwd", "password", "chpasswd", "hashed_passwd", "plain_text_passwd"}
_UNUSED = {
    "keyboard": KEYBOARD,
    "rpi": "buses: use config.txt",
    "write_files": "write_files: put the files into the project",
}


def _load(text: str, name: str, found: Found) -> tuple[dict[str, Any], bool]:
    """Also returns whether every line could be read. All values are strings, so the country NO stays one.

    Imager puts a key between quotes without escaping it. So a line that YAML refuses is quoted properly,
    and if that does not help, it is left out.
    """
    lines, quoted, is_whole = text.split("\n"), set[int](), True
    for _ in range(_REPAIRS):
        try:
            document = yaml.load(text := "\n".join(lines), yaml.BaseLoader)
        except yaml.reader.ReaderError as error:
            at = text.count("\n", 0, error.position)
        except yaml.MarkedYAMLError as error:
            # The context is where a quote or a bracket was opened; for a block it is only the block's start.
            is_block = "block" in (error.context or "")
            mark = error.problem_mark if is_block else error.context_mark or error.problem_mark
            at = text.count("\n", 0, mark.index) if mark else 0
        else:
            if document and not isinstance(document, dict):
                break
            return document or {}, is_whole
        if at not in quoted and (match := _QUOTED.fullmatch(lines[at])):
            lines[at] = f"{match[1]}{json.dumps(match[2], ensure_ascii=False)}{match[3]}"
            quoted.add(at)
        else:
            lines[at], is_whole = "", False
            found.unused.append(f"line {at + 1} of {name}, which is not YAML")
    raise ValueError("it is not YAML")


def _mapping(node: object) -> dict[str, Any]:
    return node if isinstance(node, dict) else {}


def _items(node: object) -> list[Any]:
    return node if isinstance(node, list) else [node] if node else []


def read_user_data(text: str, found: Found) -> None:
    top, _ = _load(text, "user-data", found)
    for name, key in (("Hostname", "hostname"), ("Timezone", "timezone")):
        if value := top.get(key):
            found.settings.append((name, str(value)))
    for user in map(_mapping, [top, top.get("user"), *_items(top.get("users"))]):
        for item in _items(user.get("ssh_authorized_keys") or user.get("ssh-authorized-keys")):
            # Imager 1 writes no quotes, so a colon in the comment makes a mapping of the key.
            found.add_key(str(next(iter(_mapping(item)), item)))
        if user.keys() & _PASSWORDS:
            found.unused.append(PASSWORD)
    found.unused += [what for key, what in _UNUSED.items() if key in top]


def _name(text: str) -> str:
    """Imager 2 escapes each byte of a name's UTF-8, where YAML means a character by such an escape."""
    with suppress(UnicodeError):
        return text.encode("latin-1").decode()
    return text


def read_network_config(text: str, found: Found) -> None:
    top, is_whole = _load(text, "network-config", found)
    top = _mapping(top.get("network", top))
    wired, wireless = (list(map(_mapping, _mapping(top.get(key)).values())) for key in ("ethernets", "wifis"))
    for interface in wireless:
        for name, point in _mapping(interface.get("access-points")).items():
            options = _mapping(point)
            auth = _mapping(options.get("auth"))
            password = str(options.get("password") or auth.get("password") or "")
            kind = auth.get("key-management")
            if kind not in (None, "none", "psk", "psk-sha256", "sae"):
                found.unused.append("a Wi-Fi network that needs a user name")
            elif not password and kind != "none" and (kind or not is_whole):
                found.unused.append("a Wi-Fi network whose password could not be read")
            else:
                hidden = str(options.get("hidden")).lower() in ("true", "yes", "on")
                country = str(interface.get("regulatory-domain", ""))
                found.networks.append(
                    Network(_name(name) if "\\x" in text else name, password, country, hidden)
                )
    if "config" in top or any("addresses" in interface for interface in (*wired, *wireless)):
        found.unused.append("a static address: put Address= into setup.txt")
