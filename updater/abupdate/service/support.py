"""One archive with what it takes to see why a device is unwell, and without its secrets."""

import io
import json
import tarfile
import time
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from abupdate import log, parsing
from abupdate.device.lifecycle import journal
from abupdate.device.record import config
from abupdate.device.record.device import Device
from abupdate.errors import Error, explain
from abupdate.process import run
from abupdate.release.request import MAX_ANSWER
from abupdate.service import status
from abupdate.service.redaction import Redactor

_LINES, _LONGEST_LINE = 10_000, 2000  # of each journal, and in characters
_TIMEOUT = 300


def _printed(*command: str) -> str:
    """A part that cannot be had says why, and spoils no other."""
    try:
        result = run(*command, check=False, timeout=_TIMEOUT, secret=True)
    except Error as error:
        return str(error)
    return (result.stdout + result.stderr).decode(errors="replace")


def _journals(device: Device) -> Iterator[tuple[str, str]]:
    """A card in a reader has no boot of its own, so its last one stands for it."""
    read = ["journalctl", "--quiet", "--no-hostname", "--output=short-iso", f"--lines={_LINES}"]
    read += [] if device.boot else [f"--directory={device.data.mount / journal.FOLDER}"]
    yield "journal.txt", _printed(*read, "--boot=0")
    yield "kernel-errors.txt", _printed(*read, "--boot=0", "--priority=warning", "_TRANSPORT=kernel")
    if boot := device.state.failed_boot:
        yield "journal-of-failed-boot.txt", _printed(*read, f"_BOOT_ID={boot}")


def _texts(device: Device) -> Iterator[tuple[str, str]]:
    for name, path in (("release.conf", config.RELEASE_FILE), ("local.conf", config.LOCAL_FILE)):
        with log.ignoring(f"reading /{path}"):
            yield name, "\n".join(parsing.all_lines_on_device(device.path(f"/{path}").read_bytes()))
    if device.boot:
        yield "failed-units.txt", _printed("systemctl", "--failed", "--plain", "--full")
    yield from _journals(device)


def _cleaned(value: Any, redactor: Redactor) -> Any:
    if isinstance(value, dict):
        return {name: _cleaned(item, redactor) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_cleaned(item, redactor) for item in value]
    return redactor.text(value) if isinstance(value, str) else value


def _records(device: Device, redactor: Redactor) -> dict[str, str]:
    try:
        now = status.status(device)
    except (Error, OSError) as error:
        now = explain(error).as_json()
    values = {"status.json": now, "history.json": list(map(asdict, device.state.history))}
    return {name: json.dumps(_cleaned(value, redactor), indent=1) for name, value in values.items()}


def _packed(files: dict[str, str]) -> bytes:
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w:gz", compresslevel=6) as archive:
        for name, text in files.items():
            member, content = (
                tarfile.TarInfo(f"support/{name}"),
                f"{text.rstrip()}\n".encode(errors="replace"),
            )
            member.size, member.mode, member.mtime = len(content), 0o600, int(time.time())
            archive.addfile(member, io.BytesIO(content))
    return data.getvalue()


def archive(device: Device) -> bytes:
    """If it would be too large, the journals lose their oldest lines."""
    redactor, lines = Redactor(device), _LINES
    records = _records(device, redactor)
    texts = {name: redactor.lines(text.split("\n")) for name, text in _texts(device)}
    while True:
        ends = {
            name: "\n".join(line[:_LONGEST_LINE] for line in text[-lines:]) for name, text in texts.items()
        }
        if len(data := _packed(records | ends)) <= MAX_ANSWER or lines == 1:
            return data
        lines //= 2
