"""Reading setup.txt. No mistake quotes its line, since any line may hold a secret."""

import base64
import binascii
import re
import struct
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from abupdate import parsing
from abupdate.device.record import config
from abupdate.device.setup import address as addresses
from abupdate.device.setup import report_login, wifi

_WIFI = ("WifiName", "WifiPassword", "WifiCountry", "WifiHidden")
_STATIC = ("Address", "Gateway", "DNS", "Interface")
_NAMES = ("Hostname", "DeviceID", "SSHKey", "Timezone", "ReportLogin", *_WIFI, *_STATIC)
SYNTAX = f"write Setting=value. The settings are {', '.join(_NAMES)}."
_TYPE_AGAIN = "Type it again, and save the file as UTF-8."
_KNOWN = {name.lower(): name for name in _NAMES}
_KNOWN |= {"ssid": "WifiName", "wifissid": "WifiName", "country": "WifiCountry", "sshkeys": "SSHKey"}
_KNOWN |= {"id": "DeviceID", "ip": "Address", "ipaddress": "Address", "router": "Gateway"}
_SSH_KEY = re.compile(r"((?:ssh|ecdsa|sk)-\S+)\s+([A-Za-z0-9+/]+=*)(\s.*)?")


@dataclass
class Form:
    hostname: str = ""
    device_id: str = ""
    timezone: str = ""
    report_login: str = field(default="", repr=False)
    ssh_keys: list[str] = field(default_factory=list)
    networks: list[wifi.Network] = field(default_factory=list)
    address: addresses.Address | None = None
    mistakes: list[str] = field(default_factory=list)
    rest: list[str] = field(default_factory=list)  # the lines, with those that were taken struck out

    @property
    def has_settings(self) -> bool:
        texts = self.hostname, self.device_id, self.timezone, self.report_login
        return any((*texts, self.ssh_keys, self.networks, self.address))


def _hostname(value: str) -> str:
    label = r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?"
    if not re.fullmatch(rf"(?=.{{1,64}}$){label}(\.{label})*", name := value.lower()):
        raise ValueError("up to 64 letters, digits and hyphens, such as kiosk-12")
    return name


def _device_id(value: str) -> str:
    return config.check_device_id(value or " ")


def _ssh_key(value: str) -> str:
    if match := _SSH_KEY.fullmatch(value):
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
    for part in value.lower().replace(" ", "_").split("/"):
        found = (child for child in path.iterdir() if child.name.lower() == part) if path.is_dir() else ()
        path = next(iter(found), path / "?")
    if (
        not path.is_file()
        or (path.is_symlink() and path.readlink().is_absolute())
        or path.read_bytes()[:4] != b"TZif"
    ):
        raise ValueError("the name of a time zone, such as Europe/Berlin")
    return str(path.relative_to(zones))


def setting_named(text: str) -> str | None:
    return _KNOWN.get(re.sub(r"[\s_-]", "", text.lower()))


def _as_meant(name: str | None, value: str) -> str:
    """Without the quotes and the comment that a line of setup.txt may have."""
    if name in (None, "WifiName", "WifiPassword"):
        return value
    if name != "SSHKey":
        # Before a digit it is a number, as in Kiosk #1. Cutting that off would give every kiosk one name.
        value = re.sub(r"\s[#;](?!\d).*", "", value).strip()
    return parsing.unquoted(value)


def _split(line: str) -> tuple[str | None, str]:
    if line.startswith(("ssh-", "ecdsa-", "sk-")) and " AAAA" in line[:50] and not re.match(r"\S*[=:]", line):
        return "SSHKey", line  # pasted without a name
    key, value = [*re.split("[=:]", line, maxsplit=1), None][:2]
    if key is None or value is None:
        return None, line
    return setting_named(key), value.strip()


def entries(lines: list[str]) -> Iterator[tuple[int, str | None, str]]:
    """The number, the setting and the value of each line that says something."""
    for number, line in enumerate(map(str.strip, lines), 1):
        if line and line[0] not in "#;" and not re.fullmatch(r"\[.*\]", line):
            name, value = _split(line)
            yield number, name, _as_meant(name, value)


def read(data: bytes, zones: Path) -> Form:
    lines = parsing.all_lines_on_device(data)
    form, taken = _fill(entries(lines), zones)
    form.rest = [f"# {taken[n]} has been set." if n in taken else line for n, line in enumerate(lines, 1)]
    return form


def of(settings: Iterable[tuple[str, str]], zones: Path) -> Form:
    """For settings that come from elsewhere than a setup.txt. Their values are literal."""
    form, _ = _fill(((number, *pair) for number, pair in enumerate(settings)), zones)
    form.mistakes = [re.sub(r"^Line \d+: ", "", mistake) for mistake in form.mistakes]
    return form


def _fill(lines: Iterable[tuple[int, str | None, str]], zones: Path) -> tuple[Form, dict[int, str]]:
    """Also returns the setting of each line that has been taken."""
    parsers: dict[str, Callable[[str], str]] = {
        "Hostname": _hostname,
        "DeviceID": _device_id,
        "SSHKey": _ssh_key,
        "Timezone": lambda value: _timezone(value, zones),
        "ReportLogin": lambda value: str(report_login.parse(value)),
        "WifiName": wifi.check_name,
        "WifiPassword": wifi.check_password,
        "WifiCountry": wifi.check_country,
        "WifiHidden": lambda value: "yes" if parsing.boolean(value) else "",
        "Address": addresses.check_address,
        "Gateway": addresses.check_gateway,
        "DNS": addresses.check_dns,
        "Interface": addresses.check_interface,
    }
    form = Form()
    taken: dict[int, tuple[str, str]] = {}
    faulty: set[str] = set()
    for number, name, value in lines:
        if parsing.is_garbled(value):
            form.mistakes.append(f"Line {number}: {name or 'this'} is not UTF-8. {_TYPE_AGAIN}")
            faulty.add(name or "")
            continue
        if not name:
            form.mistakes.append(f"Line {number}: {SYNTAX}")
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
    form.device_id, form.report_login = values.get("DeviceID", ""), values.get("ReportLogin", "")
    form.ssh_keys = [value for name, value in taken.values() if name == "SSHKey"]
    form.networks = [network] if (network := _network(values, faulty, form.mistakes)) else []
    form.address = _address(values, faulty, form.mistakes)
    left = (*(() if form.networks else _WIFI), *(() if form.address else _STATIC))
    return form, {number: name for number, (name, _) in taken.items() if name not in left}


def _address(values: dict[str, str], faulty: set[str], mistakes: list[str]) -> addresses.Address | None:
    """All of its lines count, or none does: half an address would cut the device off."""
    if faulty & set(_STATIC) or not values.keys() & set(_STATIC):
        return None
    address, gateway, dns = (values.get(name, "") for name in ("Address", "Gateway", "DNS"))
    found = addresses.Address(address, gateway, dns, values.get("Interface", "wired"))
    if not found.address:
        mistakes.append("Address is missing.")
    elif found.address == addresses.DHCP and (found.gateway or found.dns):
        mistakes.append("Address=dhcp takes no Gateway and no DNS.")
    elif found.gateway and not addresses.is_reachable(found):
        mistakes.append("Gateway must be in the network of Address.")
    elif found.gateway == found.address.partition("/")[0]:
        mistakes.append("Gateway must be the router's address, and not the device's own.")
    else:
        return found
    return None


def _network(values: dict[str, str], faulty: set[str], mistakes: list[str]) -> wifi.Network | None:
    """All of the Wi-Fi's lines count, or none does."""
    given = {name for name in (*values, *faulty) if name in _WIFI}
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
