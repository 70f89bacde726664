"""Leaving requests for devices, and reading what has come of them."""

import base64
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, NamedTuple

from abupdate.device.setup import report_login
from abupdate.device.setup.secrets import Secret
from abupdate.errors import Code, Error
from abupdate.factory import sheet
from abupdate.fleet import place as places
from abupdate.fleet.roll import Roll
from abupdate.fleet.states import span
from abupdate.publish.remote import folder_at
from abupdate.release import report as reports
from abupdate.release import request as formats
from abupdate.release.report import Answer, Report
from abupdate.release.request import Kind, Request
from abupdate.signing import keys

_JITTER = 1.2
_SILENT_AFTER = 36 * 3600


class Heard(NamedTuple):
    report: Report
    time: float

    def answer_to(self, request_id: str) -> Answer | None:
        return next((answer for answer in self.report.answers if answer.id == request_id), None)

    def last_counter(self, signer: bytes) -> int:
        own = (answer.id.partition("-") for answer in self.report.answers)
        return max(
            (int(n) for key, _, n in own if key == keys.fingerprint(signer) and n.isdecimal()), default=0
        )


def keys_of(roll: Roll, names: Iterable[str]) -> dict[str, bytes]:
    """Anyone with the reports' login can claim an ID, so only a key with a vote is sent anything."""
    by_id: dict[str, list[bytes]] = {}
    for key, device_id in roll.enrolled.items():
        by_id.setdefault(device_id, []).append(key)
    for name in (names := list(names)):
        if len(found := by_id.get(name, [])) != 1:
            hint = "Name its ledger with --sheet or --ledger, or settle that with 'abupdate fleet --accept'."
            raise Error(
                f"{len(found) or 'no'} keys are known for {name[:60]!r}", hint=hint, code=Code.NOT_FOUND
            )
    return {name: by_id[name][0] for name in names}


def secrets_for(
    names: Sequence[str], files: Sequence[tuple[str, Path]], columns: Sequence[str], sheets: Sequence[Path]
) -> Iterator[dict[str, Any]]:
    """The content of each device's request: the `files` for all, and the `columns` of its own row."""
    common = [Secret.at(where, file.read_bytes()) for where, file in files]
    rows = {name: row for path in (sheets if columns else ()) for name, row in sheet.read(path).items()}
    for name in names:
        cells = rows[name].secrets() if name in rows else []
        if login := name in rows and dict(rows[name].settings).get("ReportLogin"):
            cells.append(Secret.at(report_login.FILE, login.encode()))
        own = {secret.path: secret for secret in common}
        for path in (Secret.at(column, b"").path for column in columns):
            if not (cell := next((cell for cell in cells if cell.path == path), None)):
                hint = f"Give --sheet, with a column text:{path}."
                raise Error(f"no sheet has {path} for {name}", hint=hint, code=Code.INVALID_ARGUMENT)
            own[path] = cell
        yield {"files": {str(path): base64.b64encode(secret.data).decode() for path, secret in own.items()}}


def hear(place: str | None, channel_place: str, devices: Iterable[bytes]) -> dict[bytes, Heard]:
    """These devices' reports, and no others."""
    found: dict[bytes, Heard] = {}
    if place:
        with closing(places.at(place, channel_place)) as store:
            listed = store.list()
            names = [name for name in map(reports.name_for, devices) if name in listed]
            for name, data in store.read(names, reports.MAX_SIZE + 1):
                with suppress(ValueError):
                    key, report = reports.decode(name, data)
                    found[key] = Heard(report, listed[name].time)
    return found


def expectation(heard: Heard | None) -> str:
    if not heard:
        return "no report says when it asks next"
    if (quiet := time.time() - heard.time) > _SILENT_AFTER:
        return f"it has been silent for {span(quiet)}"
    if not heard.report.asks_every:
        return f"its release {heard.report.running.version} takes no requests"
    return f"it is expected within {span(max(60, heard.report.asks_every * _JITTER))}"


def _unanswered(data: bytes | None, device: bytes, heard: Heard | None) -> list[Request]:
    """A device takes a key's requests in order, so an answer also settles the earlier ones."""
    with suppress(Error):
        found = formats.decode(data, device) if data else []
        return [one for one in found if not heard or one.counter > heard.last_counter(one.signer)]
    return []


def leave(
    to: str,
    key: keys.Signer,
    kind: Kind,
    contents: Mapping[bytes, Mapping[str, Any]],
    heard: Mapping[bytes, Heard],
) -> dict[bytes, Request]:
    """For all of these devices, or for none."""
    signer, files, left = keys.public_of(key), {}, {}
    with (folder := folder_at(to)).opened(write=True):
        if not any(name.endswith(".index") for name in folder.names()):
            raise Error(f"{folder.name} has no channel", hint="Check --to.", code=Code.NOT_FOUND)
        for device, content in contents.items():
            own = heard.get(device)
            waiting = _unanswered(folder.get(name := formats.name_for(device)), device, own)
            # The time serves where no report tells of the last counter.
            counters = [
                own.last_counter(signer) if own else 0,
                *(r.counter for r in waiting if r.signer == signer),
            ]
            counter = max(time.time_ns() // 10**6, max(counters) + 1)
            # Each secret has to arrive, but of the others only the last.
            waiting = [r for r in waiting if kind is Kind.SECRET or (r.signer, r.kind) != (signer, kind)]
            left[device] = formats.make(key, device, counter, kind, content)
            files[name] = formats.encode([*waiting, left[device]])
            if len(waiting) >= formats.MAX_REQUESTS or len(files[name]) > formats.MAX_SIZE:
                raise Error(
                    f"a device has room for {formats.MAX_REQUESTS} requests, with 128 KiB of secrets in all",
                    hint="Add --reports, which clears the answered ones, or take some back with 'cancel'.",
                    code=Code.NO_SPACE,
                )
        for name, data in files.items():
            folder.put(name, data)
    return left


def cancel(
    to: str, signer: bytes, devices: Iterable[bytes], heard: Mapping[bytes, Heard]
) -> dict[bytes, int]:
    """Returns how many of this key's were still waiting."""
    counts = {}
    with (folder := folder_at(to)).opened(write=True):
        for device in devices:
            data = folder.get(name := formats.name_for(device))
            waiting = _unanswered(data, device, heard.get(device))
            others = [request for request in waiting if request.signer != signer]
            counts[device] = len(waiting) - len(others)
            if others:
                folder.put(name, formats.encode(others))
            elif data is not None:
                folder.delete([name])
    return counts


def logs(place: str, channel_place: str, device: bytes, key: keys.PrivateKey) -> tuple[str, bytes]:
    """The last that the device has sent to this key, with its request's ID."""
    with closing(places.at(place, channel_place)) as store:
        name = formats.answer_name(device, keys.public_of(key))
        for _, data in store.read([name] * (name in store.list()), formats.MAX_ANSWER + 4096):
            try:
                return formats.decode_answer(data, device, key)
            except ValueError as error:
                hint = "Ask again. If that stays so, somebody else has the reports' login."
                raise Error(f"the answer is refused: {error}", hint=hint, code=Code.BAD_ANSWER) from None
    raise Error(
        "the device has sent no logs to this key", hint="Ask for them with 'logs'.", code=Code.NOT_FOUND
    )


def files_in(to: str) -> dict[str, bytes]:
    with closing(places.opened(to)) as store:
        return dict(
            store.read([name for name in store.list() if name.endswith(formats.SUFFIX)], formats.MAX_SIZE)
        )


def listed(device: bytes, report: Report | None, files: Mapping[str, bytes]) -> Iterator[dict[str, str]]:
    """What it has answered of late, and what still waits for it."""
    answers: Sequence[Answer] = report.answers if report else ()
    waiting = (
        _unanswered(files.get(formats.name_for(device)), device, Heard(report, 0) if report else None)
        if files
        else ()
    )
    for one in (*answers, *(Answer(request.id, request.kind, "waiting", "") for request in waiting)):
        yield {"kind": one.kind, "key": one.id.partition("-")[0], "state": one.result, "message": one.message}
