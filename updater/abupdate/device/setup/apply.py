"""Carrying out setup.txt, and then clearing it from the card."""

import os
import re
from pathlib import Path

from abupdate import durable, progress
from abupdate.device import attach
from abupdate.device.setup import form as forms
from abupdate.device.setup import wifi
from abupdate.device.setup.form import Form
from abupdate.device.thisboot import ThisBoot
from abupdate.disk.fat import Fat
from abupdate.errors import Code, Error
from abupdate.process import run

_FILE = re.compile(r"setup(\.txt)*", re.IGNORECASE)
_NOT_TEXT = re.compile(r"setup(\.txt)*\.(rtf|docx?|odt|pages)", re.IGNORECASE)
_ERRORS = "setup-errors.txt"
_ZONES = "usr/share/zoneinfo"
_LARGEST = 64 * 1024
_HEADING = (
    "Correct these mistakes, and start the device again. All else has been set.\n"
    "Lines that could not be used are still in the file, passwords included.\n"
)


def set_up_if_allowed(boot: ThisBoot) -> None:
    with attach.running(boot, write=False) as device:
        if device.config.setup_file:
            try:
                set_up(boot, boot.root)
            finally:
                run("hostname", "--file", boot.root / "etc/hostname")


def set_up(boot: ThisBoot, root: Path) -> None:
    """The file is cleared last, so after a power cut the next boot does it all again."""
    if lost := sorted(boot.warnings().keys() & {"data", "state"}):
        raise Error(
            f"the set-up waits, since the {lost[0]} partition could not keep it", code=Code.DATA_UNAVAILABLE
        )
    fat = Fat(boot.partitions / "firmware", "firmware")
    names = fat.names("")
    mistakes = [
        f"{name}: Save it as plain text, named setup.txt." for name in filter(_NOT_TEXT.fullmatch, names)
    ]
    rests: dict[str, bytes] = {}
    for name in sorted(filter(_FILE.fullmatch, names)):
        if len(data := fat.read(name, secret=True)) > _LARGEST:
            mistakes.append(f"{name}: It is too large to be a set-up file.")
            continue
        # Zeros are what a power cut leaves of a file that was being shredded.
        form = forms.read(b"" if data.startswith(bytes(4)) else data, root / _ZONES)
        mistakes += [f"{name}: {mistake}" for mistake in form.mistakes]
        if _carry_out(form, boot.state, root) or not form.mistakes:
            rests[name] = _for_notepad(form.rest) if form.mistakes else b""

    report = _for_notepad([*_HEADING.split("\n"), *mistakes, ""]) if mistakes else b""
    if report != (fat.read(_ERRORS) if _ERRORS in names else b""):
        rests = {_ERRORS: report, **rests}
    if rests:
        fat.check()
    for name, rest in rests.items():
        if name in names:
            fat.shred(name)
        if rest:
            fat.create(name, rest)
    if mistakes:
        boot.warn("setup", text := f"the set-up file has mistakes; see {_ERRORS} on the firmware partition")
        progress.warn(text)


def _for_notepad(lines: list[str]) -> bytes:
    return "\r\n".join(lines).encode("utf-8-sig")


def _carry_out(form: Form, state: Path, root: Path) -> bool:
    """Returns whether it held anything to do."""
    if form.hostname:
        durable.write(root / "etc/hostname", f"{form.hostname}\n".encode())
    if form.timezone:
        (link := root / "etc/.localtime").unlink(missing_ok=True)
        link.symlink_to(f"../{_ZONES}/{form.timezone}")
        durable.rename(link, root / "etc/localtime")
    if form.ssh_keys:
        file = state / "root.authorized_keys"
        keys = dict.fromkeys([*(file.read_text().splitlines() if file.exists() else []), *form.ssh_keys])
        _write_secret(file, "\n".join([*keys, ""]).encode())
    if form.network:
        _write_secret(state / "wifi.conf", wifi.configuration(form.network))
    return any((form.hostname, form.timezone, form.ssh_keys, form.network))


def _write_secret(path: Path, data: bytes) -> None:
    with durable.replacing(path) as file:
        os.fchmod(file.fileno(), 0o600)
        file.write(data)
    durable.sync_filesystem(path)
