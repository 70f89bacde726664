"""A reverse tunnel from the device's sshd to the maker's SSH host. It grants no login."""

import json
import time
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from abupdate.device.record.this_boot import ThisBoot
from abupdate.disk.layout import HOST_KEY
from abupdate.errors import Code, Error

if TYPE_CHECKING:
    from abupdate.release.request import Tunnel
    from abupdate.service.systemd import Systemd

UNIT = "abupdate-tunnel.service"
_ABOUT, _HOSTS = "tunnel.json", "tunnel-hosts"
_OPTIONS = (
    *("BatchMode=yes", "IdentitiesOnly=yes", "ExitOnForwardFailure=yes", "ConnectTimeout=60"),
    *("StrictHostKeyChecking=yes", "HostKeyAlias=tunnel", "GlobalKnownHostsFile=/dev/null"),
    *("UpdateHostKeys=no", "ServerAliveInterval=60"),
)


def open_to(boot: ThisBoot, systemd: "Systemd", tunnel: "Tunnel", asked_by: str) -> None:
    """In place of any that is open. systemd ends it when its time is over."""
    boot.replace(_HOSTS, f"tunnel {tunnel.host_key}\n")
    about = {"host": tunnel.host, "key": asked_by, "until": time.monotonic() + tunnel.seconds}
    boot.replace(_ABOUT, json.dumps(about))
    command = [
        "ssh",
        "-F",
        "/dev/null",
        "-i",
        str(boot.state / HOST_KEY),
        *(f"-o{option}" for option in _OPTIONS),
    ]
    command += [
        f"-oUserKnownHostsFile={boot.folder / _HOSTS}",
        "-f",
        "-N",
        "-R",
        f"{tunnel.listen}:localhost:22",
    ]
    command += ["-p", str(tunnel.port), "-l", tunnel.user, "--", tunnel.host]
    if why := systemd.run_for(UNIT, tunnel.seconds, command):
        raise Error(f"no tunnel to {tunnel.host}: {why}", code=Code.UNREACHABLE)


def status(boot: ThisBoot) -> dict[str, Any] | None:
    with suppress(OSError, ValueError):
        if boot.invocation(UNIT):
            about = json.loads((boot.folder / _ABOUT).read_bytes())
            return {
                "host": about["host"],
                "key": about["key"],
                "seconds": max(0, int(about["until"] - time.monotonic())),
            }
    return None
