"""How a device talks to its server."""

import os
import re
from dataclasses import replace
from pathlib import Path

from abupdate import log, parsing
from abupdate.device.record.device import Device
from abupdate.errors import Code, Error
from abupdate.net.settings import HttpSettings
from abupdate.sources import clock

_HURRIED = 20  # seconds


def http_settings(device: Device) -> HttpSettings:
    config = device.config
    own = plain_settings(device)
    return replace(own, home=config.server, authorization=_authorization(device), limit=config.download_limit)


def hurried(http: HttpSettings) -> HttpSettings:
    return replace(http, patient=False, timeout=min(http.timeout, _HURRIED))


def plain_settings(device: Device) -> HttpSettings:
    """Without the token, which is for the device's server alone."""
    config = device.config

    def path(name: str) -> Path | None:
        return device.path(name) if name else None

    return HttpSettings(
        ca_file=path(config.ca_file),
        client_certificate=path(config.client_certificate),
        client_key=path(config.client_key),
        timeout=config.network_timeout,
        rate=config.rate_limit,
        move_clock=clock.mover(device),
    )


def _authorization(device: Device) -> str:
    config = device.config
    if not config.token_file:
        return ""
    try:
        lines = parsing.all_lines_on_device(device.path(config.token_file).read_bytes())
        words = " ".join(lines).replace("\0", "").split()  # zeros: see parsing.stored_lines
    except OSError as error:
        raise Error(
            f"cannot read the token: {error.strerror}",
            hint="Check the path in TokenFile=.",
            code=Code.BAD_SETTING,
        ) from None
    if len(words) != 1 or not re.fullmatch(r"[!-~]{1,16384}", token := parsing.unquoted(words[0])):
        raise Error(
            f"{config.token_file} does not hold a token",
            hint="Put the token alone in it.",
            code=Code.BAD_SETTING,
        )
    return f"{config.token_kind or ('TargetToken' if config.hawkbit else 'Bearer')} {token}"


def adopt_proxies(root: Path) -> None:
    """In /etc/environment, a login reads the lines that start with `export`, and systemd does not."""
    file = root / "etc/environment"
    with log.ignoring(f"reading {file}", OSError, ValueError):
        for _, line in parsing.stored_lines(file.read_bytes() if file.exists() else b""):
            if parsing.is_garbled(line):
                continue
            if match := re.fullmatch(r"export\s+((?i:https?_proxy|no_proxy))\s*=\s*(.*)", line):
                value = parsing.unquoted(match[2])
                is_reference = re.fullmatch(r"\$(\w+|\{\w+\})", value)  # a password may hold a $ too
                os.environ.setdefault(match[1], os.path.expandvars(value) if is_reference else value)
