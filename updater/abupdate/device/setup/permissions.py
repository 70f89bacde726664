"""Who may ask what of this device, as its release says."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from abupdate import parsing
from abupdate.device.setup import identity, report_login, secrets
from abupdate.device.setup.secrets import Secret
from abupdate.disk import layout
from abupdate.errors import Code, Error
from abupdate.release import live
from abupdate.release.request import Kind
from abupdate.signing import keys

FILE, KEYS = layout.REQUESTS, "usr/lib/abupdate/request-keys"
RELEASE = "release"  # stands for the keys that may sign releases

# With these, systemd, sshd or wpa_supplicant can be made to run anything.
_GIVES_ROOT = re.compile(rf"credentials(/.*)?|[^/]*\.authorized_keys|{re.escape(identity.WIFI)}")
_LOGINS = (report_login.FILE, layout.BACKUP_PASSWORD)


class Permission(NamedTuple):
    key: bytes | None  # None for the release's keys
    kind: Kind
    secret: Secret | None = None  # without its data
    units: tuple[str, ...] = ()


def _permission(tree: Path, line: str) -> Permission:
    """Raises ValueError."""
    name, word, *rest = [*map(parsing.unquoted, line.replace(",", " ").split()), ""]
    if (word := word.lower().replace("secrets", Kind.SECRET)) not in list(Kind):
        raise ValueError("write a key's name, and then logs, shell or secret")
    file = tree / KEYS / f"{name.removesuffix('.pub')}.pub"
    if name.lower() != RELEASE and ("/" in name or not file.is_file()):
        raise ValueError(f"there is no key /{KEYS}/{file.name[:60]}")
    key, kind, rest = None if name.lower() == RELEASE else keys.load_public(file), Kind(word), rest[:-1]
    if bool(rest) != (kind is Kind.SECRET):
        raise ValueError("a path and its units follow secret, and nothing follows logs or shell")
    if not rest:
        return Permission(key, kind)
    secret, units = (
        Secret.at(rest[0], b""),
        tuple(unit if "." in unit else f"{unit}.service" for unit in rest[1:]),
    )
    top, gives_root = secret.path.parts[0], _GIVES_ROOT.fullmatch(str(secret.path))
    if gives_root and key:
        raise ValueError(f"{secret.path} can give root, so only the key {RELEASE} may write it")
    if not gives_root and top.removesuffix(".pub") in secrets.OWN and str(secret.path) not in _LOGINS:
        raise ValueError(f"abupdate uses the name {top}")
    if bad := [unit for unit in units if not live.UNIT.fullmatch(unit)]:
        raise ValueError(f"{bad[0][:60]!r} is not a unit of the application's")
    return Permission(key, kind, secret, units)


def read(tree: Path) -> list[Permission]:
    found = []
    for number, line in parsing.lines(
        (tree / FILE).read_bytes() if (tree / FILE).exists() else b"", f"/{FILE}"
    ):
        try:
            found.append(_permission(tree, line))
        except (Error, ValueError) as error:
            hint = "A line is, for example: support secret app/token:app app.service"
            raise Error(f"/{FILE}, line {number}: {error}", hint=hint, code=Code.BAD_RELEASE) from None
    return found


def of_key(permissions: list[Permission], signer: bytes, release_keys: Collection[bytes]) -> list[Permission]:
    return [one for one in permissions if signer in ([one.key] if one.key else release_keys)]
