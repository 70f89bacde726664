"""Reading setup.txt. No mistake quotes its line, since any line may hold a secret."""

import base64
import binascii
import re
import struct
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from abupdate import parsing
from abupdate.device.setup import wifi

_NAMES = ("Hostname", "SSHKey", "Timezone", "WifiName", "WifiPassword", "WifiCountry", "WifiHidden")
_KNOWN = {name.lower(): name for name in _NAMES}
_KNOWN |= {"ssid": "WifiName", "wifissid": "WifiName", "country": "WifiCountry", "sshkeys": "SSHKey"}
_SSH_KEY = re.compile(r"((?:ssh|ecdsa|sk)-\S+)\s+([A-Za-z0-9+/]+=*)(\s.*)?")


@dataclass
class Form:
    hostname: str = ""
    timezone: str = ""
    ssh_keys: list[str] = field(default_factory=list)
    network: wifi.Network | None = None
    mistakes: list[str] = field(default_factory=list)
    rest: list[str] = field(default_factory=list)  # the lines, with those that were taken struck out


def _plain(value: str) -> str:
    return parsing.unquoted(re.sub(r"\s[#;].*", "", value).strip())


def _hostname(value: str) -> str:
    label = r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?"
    if not re.fullmatch(rf"(?=.{{1,64}}$){label}(\.{label})*", name := _plain(value).lower()):
        raise ValueError("up to 64 letters, digits and hyphens, such as kiosk-12")
    return name


def _ssh_key(value: str) -> str:
    if match := _SSH_KEY.fullmatch(parsing.unquoted(value)):
        try:
            blob = base64.b64decode(match[2])
            parts: list[bytes] = []
            while blob:
                [size] = struct.unpack_from(">I", blob)
                parts += struct.unpack_from(f"{size}s", blob, 4)
                blob = blob[4 + size :]
            if len(parts) > 1 and parts[0] == match[1].encode():
                return " ".join(match[0].split())
        except (binascii.Error, struct.error):
            pass
    raise ValueError("the whole of a .pub file, on one line, such as ssh-ed25519 AAAA...")


def _timezone(value: str, zones: Path) -> str:
    path = zones
    for part in _plain(value).lower().replace(" ", "_").split("/"):
        found = (child for child in path.iterdir() if child.name.lower() == part) if path.is_dir() else ()
        path = next(iter(found), path / "?")
    if (
        not path.is_file()
        or (path.is_symlink() and path.readlink().is_absolute())
        or path.read_bytes()[:4] != b"TZif"
    ):
        raise ValueError("the name of a time zone, such as Europe/Berlin")
    return str(path.relative_to(zones))


def _split(line: str) -> tuple[str | None, str]:
    if line.startswith(("ssh-", "ecdsa-", "sk-")) and " AAAA" in line[:50] and not re.match(r"\S*[=:]", line):
        return "SSHKey", line  # pasted without a name
    key, value = [*re.split("[=:]", line, maxsplit=1), None][:2]
    if key is None or value is None:
        return None, ""
    return _KNOWN.get(re.sub(r"[\s_-]", "", key.lower())), value.strip()


def read(data: bytes, zones: Path) -> Form:
    parsers: dict[str, Callable[[str], str]] = {
        "Hostname": _hostname,
        "SSHKey": _ssh_key,
        "Timezone": lambda value: _timezone(value, zones),
        "WifiName": wifi.check_name,
        "WifiPassword": wifi.check_password,
        "WifiCountry": lambda value: wifi.check_country(_plain(value)),
        "WifiHidden": lambda value: "yes" if parsing.boolean(_plain(value)) else "",
    }
    form = Form(rest=parsing.all_lines(data))
    taken: dict[int, tuple[str, str]] = {}
    faulty: set[str] = set()
    for number, line in enumerate(map(str.strip, form.rest), 1):
        if not line or line[0] in "#;" or re.fullmatch(r"\[.*\]", line):
            continue
        name, value = _split(line)
        if not name:
            form.mistakes.append(f"Line {number}: write Setting=value. The settings are {', '.join(_NAMES)}.")
            continue
        try:
            if name != "SSHKey" and name in dict(taken.values()):
                raise ValueError("given only once")
            taken[number] = name, parsers[name](value)
        except ValueError as error:
            form.mistakes.append(f"Line {number}: {name} must be {error}.")
            faulty.add(name)

    values = dict(taken.values())
    form.hostname, form.timezone = values.get("Hostname", ""), values.get("Timezone", "")
    form.ssh_keys = [value for name, value in taken.values() if name == "SSHKey"]
    form.network = _network(values, faulty, form.mistakes)
    for number, (name, _) in taken.items():
        if form.network or not name.startswith("Wifi"):
            form.rest[number - 1] = f"# {name} has been set."
    return form


def _network(values: dict[str, str], faulty: set[str], mistakes: list[str]) -> wifi.Network | None:
    """All of the Wi-Fi's lines count, or none does."""
    given = {name for name in (*values, *faulty) if name.startswith("Wifi")}
    if not given:
        return None
    if "WifiName" not in given:
        mistakes.append("WifiName is missing.")
    elif "WifiPassword" not in given:
        mistakes.append("WifiPassword is missing. For an open network, write WifiPassword= and no more.")
    elif not given & faulty:
        country, hidden = values.get("WifiCountry", ""), bool(values.get("WifiHidden"))
        return wifi.Network(values["WifiName"], values["WifiPassword"], country, hidden)
    return None
