"""A device's part in running Compose services: python3 -m abupdate.compose prepare SERVICE | check."""

import json
import os
import re
import shutil
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from abupdate import parsing
from abupdate.errors import Code, Error, explain
from abupdate.process import output, run

RELEASE = "usr/lib/compose"  # a folder for each service, with its plan and its mounted files
PLAN = "plan.json"
RUNTIME = "run/compose"
SECRETS = "compose"  # on the state partition
DOTENV = "env"  # in there
# In a plan's texts, this stands for the device's value of a variable.
PLACEHOLDER = re.compile(r"@@device:(\w+)@@")

_STATE = "run/abupdate/state"
_STEADY = 10  # seconds for which a service without a health check has to run
_MOST_RESTARTS = 3
_ASSIGNMENT = re.compile(
    r"^[ \t]*(?:export[ \t]+)?([\w.-]+)[ \t]*[=:][ \t]*"
    r"""(?:'((?:\\'|[^'])*)'|"((?:\\.|[^"\\])*)"|([^\n]*))""",
    re.M | re.S,
)
_EXPANSION = r"\$(\$)|\$([A-Za-z_]\w*)|\$\{(\w+)(?:(:?-)([^}]*))?\}"
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", '"': '"', "\\": "\\", "$": "$"}

Plan = Mapping[str, Any]


def placeholder(name: str) -> str:
    return f"@@device:{name}@@"


def unit_of(service: str) -> str:
    return f"compose-{service}.service"


def read_dotenv(path: Path) -> dict[str, str]:
    """As Compose does, which is too large to ship."""
    values: dict[str, str] = {}

    def expanded(match: re.Match[str]) -> str:
        dollar, bare, braced, operator, default, *escaped = match.groups()
        if dollar or any(escaped):
            return dollar or _ESCAPES.get(escaped[0], match[0])
        value = values.get(bare or braced)
        return (default or "") if value is None or (operator == ":-" and not value) else value

    for match in _ASSIGNMENT.finditer("\n".join(parsing.all_lines(path.read_bytes(), path))):
        name, single, double, plain = match.groups()
        if single is not None:
            values[name] = single.replace("\\'", "'")
        elif double is not None:
            values[name] = re.sub(_EXPANSION + r"|\\(.)", expanded, double)
        else:
            values[name] = re.sub(_EXPANSION, expanded, plain.partition(" #")[0].strip())
    return values


class Secrets:
    """What this device has for one service. Raises if that needs more."""

    def __init__(self, root: Path, service: str, plan: Plan) -> None:
        self.folder = root / _STATE / SECRETS
        shared = read_dotenv(path) if plan["variables"] and (path := self.folder / DOTENV).is_file() else {}
        self.values: dict[str, str] = {}
        missing = [name for name in plan["needed_files"] if not (self.folder / name).is_file()]
        for name, (operator, default) in plan["variables"].items():
            value = shared.get(name)
            if (path := self.folder / name).is_file():
                value = "\n".join(parsing.all_lines(path.read_bytes(), path)).rstrip("\n")
            if value is None or (operator.startswith(":") and not value):
                value = default if operator.endswith("-") else None
            if value is not None:
                self.values[name] = value
            elif operator != "optional":
                missing.append(name)
        if missing:
            raise Error(
                f"the service {service} lacks its secret {', '.join(missing)}",
                hint=f"Give it with 'abupdate provision --file {SECRETS}/{missing[0]}=FILE', "
                f"or write it to /{_STATE}/{SECRETS}/{missing[0]}.",
                code=Code.NOT_FOUND,
            )

    def fill(self, text: str | list[str]) -> str:
        """Podman takes a list as JSON."""
        if isinstance(text, list):
            return json.dumps([self.fill(word) for word in text])
        return PLACEHOLDER.sub(lambda match: self.values[match[1]], text)


def _plans(root: Path) -> dict[str, Plan]:
    return {p.parent.name: json.loads(p.read_bytes()) for p in sorted((root / RELEASE).glob(f"*/{PLAN}"))}


def _write(path: Path, data: bytes, mode: int = 0o600) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    path.chmod(mode)


def _environment(service: str, plan: Plan, secrets: Secrets) -> dict[str, str]:
    found: dict[str, str] = {}
    for path in (secrets.folder / name for name in plan["env_files"]):
        found |= read_dotenv(path) if path.is_file() else {}
    found = {name: value for name, value in found.items() if name not in plan["fixed"]}
    for name, text in plan["environment"].items():
        if name in found:
            continue
        if secrets.values.keys() >= set(PLACEHOLDER.findall(text)):
            found[name] = secrets.fill(text)
        else:
            print(f"The service {service} starts without {name}, for which this device has no value.")
    return found


def prepare(root: Path, service: str) -> None:
    """Makes its folders, and lays out in memory what its unit takes from the device."""
    plan = _plans(root)[service]
    secrets, folder = Secrets(root, service, plan), root / RUNTIME / service
    shutil.rmtree(folder, ignore_errors=True)
    folder.parent.mkdir(0o700, parents=True, exist_ok=True)
    environment = _environment(service, plan, secrets)
    # A line of Podman's file with only a name takes its value from the unit, where it may have several lines.
    long = {name: value for name, value in environment.items() if re.search("[\r\n]", value)}
    lines = (name if name in long else f"{name}={value}" for name, value in environment.items())
    _write(folder / "container.env", "".join(f"{line}\n" for line in lines).encode())
    words = {name: secrets.fill(text) for name, text in plan["words"].items()} | long
    escaped = {name: re.sub(r'["\\`$]', r"\\\g<0>", value) for name, value in words.items()}
    _write(folder / "unit.env", "".join(f'{name}="{value}"\n' for name, value in escaped.items()).encode())
    for number, secret in enumerate(plan["secrets"]):
        name = secret.get("file")
        data = (secrets.folder / name).read_bytes() if name else secrets.fill(secret["text"]).encode()
        _write(path := folder / f"secret-{number}", data, secret["mode"])
        os.chown(path, secret["uid"], secret["gid"])
    with suppress(OSError):  # Debian no longer has /etc/timezone, which many services mount
        zone = os.readlink(root / "etc/localtime").rpartition("zoneinfo/")[2]
        _write(folder / "timezone", f"{zone}\n".encode(), 0o644)
    for name in plan["folders"]:
        if not (path := root / name.lstrip("/")).exists():
            path.mkdir(parents=True, exist_ok=True)


def _observe(plans: Mapping[str, Plan]) -> Iterator[tuple[str, dict[str, str], dict[str, Any]]]:
    """Each service, with the properties of its unit and what Podman knows of its container."""
    names = "Id,SubState,Result,NRestarts,ActiveEnterTimestampMonotonic,ExecMainExitTimestampMonotonic"
    blocks = output("systemctl", "show", f"--property={names}", "--", *map(unit_of, plans)).split("\n\n")
    inspect = ["podman", "container", "inspect", "--", *(plan["container"] for plan in plans.values())]
    containers = {found["Name"]: found for found in json.loads(run(*inspect, check=False).stdout or "[]")}
    for (service, plan), block in zip(plans.items(), blocks, strict=True):
        unit = dict(line.split("=", 1) for line in block.splitlines())
        yield service, unit, containers.get(plan["container"], {})


def _is_ready(service: str, unit: Mapping[str, str], container: Mapping[str, Any]) -> bool:
    """Raises if it will not be."""
    if unit["SubState"] == "failed":
        raise Error(f"the service {service} has failed", code=Code.UNHEALTHY)
    if unit["SubState"] in ("exited", "dead"):
        return unit["Result"] == "success" and unit["ExecMainExitTimestampMonotonic"] != "0"
    if unit["SubState"] != "running" or not container:
        return False
    if (container["Config"].get("Healthcheck") or {}).get("Test", ["NONE"]) == ["NONE"]:
        return time.monotonic() - int(unit["ActiveEnterTimestampMonotonic"]) / 1e6 >= _STEADY
    health = container["State"].get("Health") or {}
    if health.get("Status") == "unhealthy":
        said = " ".join((health.get("Log") or [{}])[-1].get("Output", "").split())[:300]
        raise Error(f"the service {service} is unhealthy{said and ': '}{said}", code=Code.UNHEALTHY)
    return health.get("Status") == "healthy"


def wait(root: Path, services: Sequence[str]) -> None:
    """Until each is healthy, has finished, or has no health check and stays up."""
    plans = {service: plan for service, plan in _plans(root).items() if service in services}
    for service, plan in plans.items():
        Secrets(root, service, plan)
    restarts: dict[str, int] = {}
    before: list[str] = []
    while plans:
        waiting = {name: int(u["NRestarts"]) for name, u, c in _observe(plans) if not _is_ready(name, u, c)}
        if not waiting:
            return
        if list(waiting) != before:
            print(f"Waiting for {', '.join(before := list(waiting))}", flush=True)
        # Many a service crashes until its database is up, so nothing counts while one is on its first start.
        if not all(waiting.values()):
            restarts.clear()
        for service, count in waiting.items():
            if count - restarts.setdefault(service, count) >= _MOST_RESTARTS:
                raise Error(f"the service {service} keeps ending", code=Code.UNHEALTHY)
        time.sleep(2)


def main(arguments: Sequence[str], root: Path = Path("/")) -> None:
    try:
        if arguments[0] == "prepare":
            prepare(root, arguments[1])
            wait(root, _plans(root)[arguments[1]]["awaits"])
        else:
            wait(root, list(_plans(root)))
    except (Error, OSError) as failure:
        error = explain(failure)
        sys.exit(f"{error}. {error.hint if error.code == Code.NOT_FOUND else ''}".strip())


if __name__ == "__main__":
    main(sys.argv[1:])
