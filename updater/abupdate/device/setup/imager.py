"""The files that Raspberry Pi Imager writes. They are read as data, and nothing in them is run."""

import re
import shlex
import tomllib
from collections.abc import Callable, Iterator

from abupdate import parsing

# A setting of setup.txt with its value; or None, with what has been asked for in vain.
Setting = tuple[str | None, str]

_HELPER = re.compile(
    r"""^\s*/usr/lib/raspberrypi-sys-mods/imager_custom ((?:'[^']*'|"[^"]*"|\\.|[^'"\\\n])*)""", re.M
)
_PASSWORD = "a user and a password: only root can log in, with an SSH key"
_KEYBOARD = "the keyboard layout"


def _wifi(name: str, password: str, country: str, hidden: bool) -> Iterator[Setting]:
    # The quotes keep the spaces and the quotes that belong to them.
    yield from (("WifiName", f'"{name}"'), ("WifiPassword", password and f'"{password}"'))
    yield from [("WifiCountry", country)] if country else []
    yield from [("WifiHidden", "yes")] if hidden else []


def _from_script(text: str) -> Iterator[Setting]:
    """Imager calls a helper of Raspberry Pi OS for each setting."""
    if not (calls := [shlex.split(call) for call in _HELPER.findall(text)]):
        raise ValueError("it is not one of Imager's")
    for action, *words in calls:
        options = []
        while words and words[0] in ("-h", "--hidden", "-k", "--key-only", "-p", "--plain", "--pass-auth"):
            options.append(words.pop(0))
        if action in ("set_hostname", "set_timezone"):
            yield action.removeprefix("set_").capitalize(), words[0]
        elif action == "enable_ssh":
            yield from (("SSHKey", key) for word in words for key in word.splitlines() if key.strip())
        elif action == "set_wlan":
            name, password, country = [*words, "", ""][:3]
            yield from _wifi(name, password, country, bool({"-h", "--hidden"} & set(options)))
        else:
            yield None, _KEYBOARD if action == "set_keymap" else "a further setting"
    if "userconf-pi/userconf" in text:
        yield None, _PASSWORD


def _scalar(text: str) -> str:
    """Of YAML. Imager escapes each byte of a name that is not printable."""
    if (text := text.strip()).startswith("'"):
        return text[1:-1].replace("''", "'")
    if not text.startswith('"'):
        return text
    return text[1:-1].encode().decode("unicode_escape").encode("latin-1").decode()


def _values(text: str, key: str) -> list[str]:
    return [_scalar(value) for value in re.findall(rf"^[ -]*{key}: +(\S.*)", text, re.M)]


def _from_user_data(text: str) -> Iterator[Setting]:
    """cloud-init's YAML, in the few shapes that Imager gives it."""
    for key in ("hostname", "timezone"):
        yield from ((key.capitalize(), value) for value in _values(text, key)[:1])
    for items in re.findall(
        r"^[ -]*ssh_authorized_keys: *\n((?: *- +[\"']?(?:ssh|ecdsa|sk)-.*\n?)+)", text, re.M
    ):
        yield from (("SSHKey", _scalar(item.strip()[1:])) for item in items.splitlines())
    for pattern, what in (("passwd", _PASSWORD), ("keyboard", _KEYBOARD), ("rpi", "buses: use config.txt")):
        if re.search(rf"^ *{pattern}:", text, re.M):
            yield None, what


def _from_network_config(text: str) -> Iterator[Setting]:
    if match := re.search(r"^ *access-points: *\n *(\S.*):\s*(?:\{\})?$", text, re.M):
        password, country = ([*_values(text, key), ""][0] for key in ("password", "regulatory-domain"))
        yield from _wifi(_scalar(match[1]), password, country, "true" in _values(text, "hidden"))
    if re.search(r"^ *addresses:", text, re.M):
        yield None, "a static address: put Address= into setup.txt"


def _from_toml(text: str) -> Iterator[Setting]:
    tables = tomllib.loads(text)
    system, locale, wlan = (tables.get(name, {}) for name in ("system", "locale", "wlan"))
    named = {"Hostname": system.get("hostname"), "Timezone": locale.get("timezone")}
    yield from ((name, str(value)) for name, value in named.items() if value)
    yield from (("SSHKey", str(key)) for key in tables.get("ssh", {}).get("authorized_keys", []))
    if wlan.keys() & {"ssid", "ssid_hex"}:
        name = wlan.get("ssid") or bytes.fromhex(wlan["ssid_hex"]).decode()
        yield from _wifi(name, wlan.get("password", ""), wlan.get("country", ""), wlan.get("hidden") is True)
    yield from [(None, _PASSWORD)] if "password" in tables.get("user", {}) else []
    yield from [(None, _KEYBOARD)] if "keymap" in locale else []


_READERS: dict[str, Callable[[str], Iterator[Setting]]] = {
    "firstrun.sh": _from_script,
    "user-data": _from_user_data,
    "network-config": _from_network_config,
    "custom.toml": _from_toml,
    "rpi-preseed.toml": _from_toml,
}
FILES = tuple(_READERS)


def read(name: str, data: bytes) -> list[Setting]:
    try:
        return list(dict.fromkeys(_READERS[name.lower()]("\n".join(parsing.all_lines_on_device(data)))))
    except (ValueError, LookupError, TypeError, AttributeError):
        return [(None, "the whole file, which is not as Imager writes it")]
