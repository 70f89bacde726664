"""What a device says in its report. Each change costs a request, so nothing in it may flap."""

import hashlib
import json
import os
import re
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path

from abupdate import __version__, durable, log
from abupdate.boot.deployment import Deployment
from abupdate.device.lifecycle import journal
from abupdate.device.record.device import Device
from abupdate.device.record.this_boot import Condition
from abupdate.device.storage import scrub
from abupdate.disk import initrd
from abupdate.errors import Code, Error, printable
from abupdate.release.report import (
    ID_DIGITS,
    MAX_ITEMS,
    MAX_SIZE,
    MAX_TEXT,
    Answer,
    Fallback,
    Release,
    Report,
)
from abupdate.service import locks, policy, status
from abupdate.service.redaction import Redactor
from abupdate.sources import channel

_FIELDS = "report-fields.json"  # on the data partition
_FIELD_NAME = re.compile(r"[A-Za-z][\w.-]{0,39}", re.A)
_LONGEST_FIELD = 100
_LATEST_REJECTIONS = 5
_LATEST_ANSWERS = 4  # as many as can wait
_FREE_STEPS = (0, 2, 5, 10, 15, 25, 50, 75)  # per cent
_FREE_MARGIN = 5
_BOARD = Path("sys/firmware/devicetree/base")


def _checked_fields(fields: object) -> dict[str, str]:
    if not isinstance(fields, dict) or len(fields) > MAX_ITEMS:
        raise Error(f"a report takes at most {MAX_ITEMS} fields", code=Code.INVALID_ARGUMENT)
    for name, value in fields.items():
        if not _FIELD_NAME.fullmatch(name):
            hint = "Use up to 40 letters, digits and . _ -, starting with a letter."
            raise Error(f"a field cannot be named {name[:40]!r}", hint=hint, code=Code.INVALID_ARGUMENT)
        if not isinstance(value, str) or len(value) > _LONGEST_FIELD:
            message = f"the field {name} must be a string of at most {_LONGEST_FIELD} characters"
            raise Error(message, code=Code.INVALID_ARGUMENT)
    return dict(sorted(fields.items()))


def _fields(device: Device) -> dict[str, str]:
    if (path := device.data.mount / _FIELDS).exists():
        with log.ignoring("reading the application's fields", Error, OSError, ValueError):
            return _checked_fields(json.loads(path.read_bytes()))
    return {}


def set_fields(device: Device, fields: object) -> None:
    if (checked := _checked_fields(fields)) != _fields(device):
        durable.write(device.data.mount / _FIELDS, json.dumps(checked).encode(), private=True)


def _first_line(*paths: Path) -> str:
    for path in paths:
        with suppress(OSError):
            lines = (line.strip("\0 \t\r") for line in path.read_text(errors="replace").split("\n"))
            if found := next((line for line in lines if line and line[0] != "#"), ""):
                return found
    return ""


def free_step(share: float, before: int | None) -> int:
    """It falls at once, and rises only once it is well past the next step."""

    def step(value: float) -> int:
        return max(step for step in _FREE_STEPS if step <= max(0, value))

    return step(share) if before is None or share < before else max(before, step(share - _FREE_MARGIN))


def _free(device: Device, before: dict[str, int]) -> dict[str, int]:
    found = {}
    for name, mount in (("system", device.strategy.folder(device.running)), *scrub.other_mounts(device)):
        with log.ignoring(f"reading the free space of {name}", OSError, ZeroDivisionError):
            usage = os.statvfs(mount)
            # Mounted read-only, Btrfs may leave out of the available blocks all that it has yet to allocate.
            free = usage.f_bfree if usage.f_flag & os.ST_RDONLY else usage.f_bavail
            found[name] = free_step(100 * free / usage.f_blocks, before.get(name))
    return found


def _disk_errors(device: Device) -> int:
    """Only its first digit, since a failing card counts on and on."""
    digits = str(min(10**9, sum(sum(counts.values()) for counts in scrub.counters(device).values())))
    return int(digits[0].ljust(len(digits), "0"))


def _steady(text: str, *earlier: str) -> str:
    """An earlier text stands if this one differs only in figures, such as the bytes that are free."""

    def gist(words: str) -> str:
        return re.sub(r"([Rr]elease \S+)|\d[\d.:]*", r"\1", words)

    return next((old for old in earlier if gist(old) == gist(text)), text)


def _release(deployment: Deployment) -> Release:
    return Release(deployment.version, deployment.id[:ID_DIGITS])


def _has_begun(device: Device) -> bool:
    trial, pending = device.state.trial, device.pending
    if not trial or not pending or pending.committed:
        return False
    is_next = device.boot and device.boot.heads_for_trial and device.armed == pending
    return bool(is_next or pending == device.running or trial.tries > 1 or trial.boot or trial.failure)


def _progress(device: Device, last: Report) -> tuple[str, str]:
    """Why the update waits, and why it fails. While no attempt has an answer, the last ones stand."""
    if not (boot := device.boot):
        return "", ""
    attempts = boot.attempts
    is_same = last.running == _release(device.running)
    if is_same and ((not attempts and device.config.server) or locks.for_updates(boot).is_held()):
        return last.waiting, last.error
    if attempts and attempts.failures and not attempts.error:  # an outage, which may pass
        return (last.waiting, last.error) if is_same else ("", "")
    return boot.waiting or "", attempts.error if attempts else ""


def _asks_every(device: Device) -> int:
    interval = device.config.check_interval * device.takes_requests
    return min(interval, policy.WHILE_EXPECTING) if device.boot and device.boot.expects_requests else interval


def _clipped(text: str, length: int) -> str:
    text = printable(text[: 2 * MAX_TEXT].replace("\t", " "))
    return text if len(text) <= length else f"{text[: length - 3]}..."


def gather(device: Device, last: Report | None) -> Report:
    """With the counter of the `last` one. `decode` accepts it, whatever the device has logged."""
    boot, state, redactor, running = device.boot, device.state, Redactor(device), _release(device.running)
    old = last or Report(device_id="", compatible="", running=running, default=running)
    board, hardware = old.board, old.hardware  # a workstation cannot tell
    if boot:
        board, serial = (_first_line(boot.root / _BOARD / name) for name in ("model", "serial-number"))
        hardware = serial.strip("0") and hashlib.sha256(serial.encode()).hexdigest()[:16]
    name = channel.name_of(device.config.channel)
    hostname = _first_line(device.state_folder / initrd.HOSTNAME, device.path("/etc/hostname"))
    waiting, error = map(redactor.text, _progress(device, old))
    problems = [redactor.text(warning) for warning in status.warnings(device)[:MAX_ITEMS]]
    fields = {name: redactor.text(value) for name, value in _fields(device).items()}
    fell, pending = state.fallback, device.pending
    reason, lines = (redactor.text(fell.reason), redactor.lines(fell.log)) if fell else ("", [])
    lines = journal.last_of_each(lines, MAX_ITEMS)
    is_on_trial, switch = _has_begun(device), status.switch(device)
    backup_error = redactor.text((backup := status.backup(device) or {}).get("error") or "")
    plain = Report(
        counter=old.counter,
        device_id=_clipped(device.id, MAX_TEXT),
        hostname=_clipped(hostname, 64),
        board=_clipped(board, 64),
        hardware=hardware,
        compatible=device.running.compatible,
        channel=_clipped(name, 100),
        abupdate=__version__,
        running=running,
        default=_release(device.default),
        staged=_release(device.staged) if device.staged else None,
        trial=_release(pending) if pending and is_on_trial else None,
        booted=booted if (booted := _release(status.booted(device))) != running else None,
        rejected=[failure.id[:ID_DIGITS] for failure in state.rejected[-_LATEST_REJECTIONS:]],
        health=boot.health if boot else "",
        serial=state.channels.get(name, 0),
        free=_free(device, old.free),
        disk_errors=_disk_errors(device),
        asks_every=_asks_every(device),
        held_back=bool(boot and boot.has(Condition.HELD_BACK)),
        backed_up=backup.get("time") or 0,
        backup_overdue=backup.get("overdue_at") or 0,
    )

    def with_texts(length: int) -> Report:
        def clip(text: str) -> str:
            return _clipped(text, length)

        return replace(
            plain,
            fallback=Fallback(fell.version, fell.id[:ID_DIGITS], clip(reason), [*map(clip, lines)])
            if fell
            else None,
            problems=[clip(_steady(clip(problem), *old.problems)) for problem in problems],
            waiting=""
            if is_on_trial and boot and boot.heads_for_trial
            else clip(_steady(clip(waiting), old.waiting)),
            live=clip(str(switch)) if switch and switch.is_declared else "",
            answers=[
                Answer(a.id, a.kind, a.result, clip(a.message)) for a in state.answers[-_LATEST_ANSWERS:]
            ],
            backup_error=clip(_steady(clip(backup_error), old.backup_error)),
            error=clip(_steady(clip(error), old.error)),
            fields={name: clip(value) for name, value in fields.items()},
        )

    # The signature needs room too. The shortest texts fit whatever they hold.
    return next(r for r in map(with_texts, (MAX_TEXT, 150, 75, 30)) if _size(r) < MAX_SIZE - 1024)


def _size(report: Report) -> int:
    return len(json.dumps(asdict(report), ensure_ascii=False).encode())
