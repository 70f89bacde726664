"""The device's own restic repository."""

import json
import os
import shlex
import signal
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote, urlsplit

from abupdate import log, parsing
from abupdate.device.backup import record
from abupdate.device.record.device import Device
from abupdate.device.setup import identity, report_login
from abupdate.disk import layout, mounts
from abupdate.errors import Code, Error, printable
from abupdate.process import BASE_ENVIRONMENT, Argument, run

_NO_REPOSITORY, _WRONG_PASSWORD = 10, 12  # restic's exit statuses
_PROXIES = ("http_proxy", "https_proxy", "no_proxy")
SETTINGS = {
    # So that it fits beside an application in 512 MB.
    "GOMAXPROCS": "1",
    "GOGC": "20",
    "GOMEMLIMIT": "128MiB",
    "RESTIC_PACK_SIZE": "4",
    "RESTIC_READ_CONCURRENCY": "1",
    # Each Btrfs snapshot is another device, which would make every folder's listing new.
    "RESTIC_FEATURES": "device-id-for-hardlinks",
}


class Missing(Error):
    code = Code.NOT_FOUND


class Backup(NamedTuple):
    id: str
    number: int  # rises with each backup in the repository, whatever the device's clock says
    series: str
    version: str  # of the release that ran
    time: str
    is_whole: bool  # restic also keeps one for which it could not read every file


def _backup(snapshot: dict[str, Any]) -> Backup:
    tags = dict(tag.partition("=")[::2] for tag in snapshot.get("tags") or ())
    is_whole = str(snapshot.get("summary", {}).get("total_files_processed")) == tags["files"]
    return Backup(
        snapshot["id"], int(tags["number"]), snapshot["hostname"], tags["release"], snapshot["time"], is_whole
    )


class Repository:
    def __init__(
        self, options: list[Argument], environment: dict[str, str], must_wait: Callable[[], bool]
    ) -> None:
        self._options, self._environment, self._must_wait = options, environment, must_wait

    def restic(self, *arguments: Argument, folder: Path | None = None) -> bytes:
        """It stands still while it `must_wait`."""
        log.program(command := ["restic", *self._options, *arguments])
        with tempfile.TemporaryFile(dir=self._environment["TMPDIR"]) as errors:
            child = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=errors,
                cwd=folder,
                env={**BASE_ENVIRONMENT, **self._environment},
            )
            try:
                while child.returncode is None:
                    with suppress(subprocess.TimeoutExpired):
                        printed, _ = child.communicate(timeout=1)
                    child.send_signal(signal.SIGSTOP if self._must_wait() else signal.SIGCONT)
            finally:
                child.send_signal(signal.SIGINT)  # it then removes its lock
                child.send_signal(signal.SIGCONT)
                with suppress(subprocess.TimeoutExpired):
                    child.wait(3)
                child.kill()
            errors.seek(max(0, errors.seek(0, os.SEEK_END) - 2000))
            said = [
                line.strip() for line in errors.read().decode(errors="replace").splitlines() if line.strip()
            ]
        if child.returncode == _NO_REPOSITORY:
            raise Missing("this device has no repository yet")
        if child.returncode == _WRONG_PASSWORD:
            hint = "Provision the card from the folder of keys that its first card was provisioned from."
            raise Error("the repository has another password than this card", hint=hint, code=Code.BAD_KEY)
        if child.returncode:
            fatal = next((line for line in said if line.startswith("Fatal")), "; ".join(said[-2:]))
            cause = printable(fatal.removeprefix("Fatal: "))[:250] or f"exit {child.returncode}"
            raise Error(
                f"restic failed: {cause}", hint="Check BackupTo=, and the login.", code=Code.PROGRAM_FAILED
            )
        return printed

    def backups(self) -> list[Backup]:
        """The oldest first. Snapshots that somebody else has made are left out."""
        found = []
        for snapshot in json.loads(self.restic("snapshots", "--no-lock", "--json")):
            with suppress(KeyError, ValueError):
                found.append(_backup(snapshot))
        return sorted(found, key=lambda backup: (backup.number, backup.time))


def nowhere() -> Error:
    hint = "Build with the profile backup, and set BackupTo=."
    return Error("this device has nowhere to keep backups", hint=hint, code=Code.NO_SERVER)


def _secret(device: Device, name: str) -> list[str]:
    if not (path := device.state_folder / name).exists():
        hint = "'abupdate provision' gives a card that."
        raise Error(f"this card has no {name}", hint=hint, code=Code.BAD_SETTING)
    return parsing.all_lines_on_device(path.read_bytes())


def _login(device: Device, kind: str) -> report_login.Login:
    login = report_login.in_lines(_secret(device, layout.BACKUP_LOGIN), layout.BACKUP_LOGIN)
    if login.kind != kind:
        raise Error(f"BackupTo= needs a login that starts with {kind}:", code=Code.BAD_SETTING)
    return login


def _sftp_command(device: Device, url: str) -> str:
    """It logs in with its host key, so that a new card has a new login."""
    place, key = urlsplit(url), device.state_folder / layout.HOST_KEY
    identity.host_key(device.state_folder, create=True)
    options = ("BatchMode=yes", "StrictHostKeyChecking=yes", "IdentitiesOnly=yes", "ServerAliveInterval=60")
    command = [
        "ssh",
        "-i",
        str(key),
        *(f"-o{option}" for option in options),
        "-l",
        place.username or device.id,
    ]
    return shlex.join([*command, "-p", str(place.port or 22), "-s", "--", place.hostname or "", "sftp"])


@contextmanager
def opened(device: Device, must_wait: Callable[[], bool] = lambda: False) -> Iterator[Repository]:
    config, boot = device.config, device.boot
    assert boot
    if not config.backup_to:
        raise nowhere()
    device.data.require()
    kind, _, place = config.backup_to.rstrip("/").partition(":")
    environment = {
        name: os.environ[name] for name in (*_PROXIES, *map(str.upper, _PROXIES)) if name in os.environ
    }
    environment |= {**SETTINGS, "RESTIC_PASSWORD": "".join(_secret(device, layout.BACKUP_PASSWORD)).strip()}
    options: list[Argument] = ["--cache-dir", record.folder(device) / "cache"]
    options += ["--cacert", device.path(config.ca_file)] if config.ca_file else []
    options += [
        f"--limit-upload={config.backup_rate_limit >> 10}",
        f"--limit-download={config.rate_limit >> 10}",
    ]
    with ExitStack() as stack:
        # In memory, since each pack would otherwise be written to the card first.
        environment["TMPDIR"] = stack.enter_context(tempfile.TemporaryDirectory(dir=boot.folder))
        address = f"{kind}:{place}/{device.id}"
        if kind == "s3":
            login = _login(device, "s3")
            environment |= {"AWS_ACCESS_KEY_ID": login.user, "AWS_SECRET_ACCESS_KEY": login.secret}
        elif kind == "rest":
            login, address = _login(device, "basic"), f"rest:{place}/{quote(device.id)}/"
            environment |= {"RESTIC_REST_USERNAME": login.user, "RESTIC_REST_PASSWORD": login.secret}
        elif kind == "sftp":
            options += ["--option", f'"sftp.command={_sftp_command(device, address)}"']
        else:
            address = str(stack.enter_context(_usb_disk(boot.folder / "backup-disk", place)) / device.id)
            options = options[:2]  # no limit: it is no link
        options += [] if kind == "usb" else ["--option", f"{kind}.connections=2"]
        yield Repository(options, {**environment, "RESTIC_REPOSITORY": address}, must_wait)


@contextmanager
def _usb_disk(folder: Path, label: str) -> Iterator[Path]:
    mounts.make_private()  # so that it is unmounted however this process ends
    folder.mkdir(0o700, exist_ok=True)
    if run(
        "mount", "--no-mtab", "-o", "nodev,noexec,nosuid", "--label", label, folder, check=False
    ).returncode:
        raise Error(
            f"no disk with the label {label} can be mounted", hint="Plug it in.", code=Code.UNREACHABLE
        )
    try:
        yield folder
    finally:
        run("umount", "--no-mtab", folder)
