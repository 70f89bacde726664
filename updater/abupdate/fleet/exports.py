"""The fleet for other programs: JSON, CSV and Prometheus's gauges. Each function gives its text in pieces."""

import csv
import io
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from abupdate import JSON_FORMAT
from abupdate.errors import printable
from abupdate.fleet.overview import Failure, Overview, telling_line
from abupdate.fleet.states import ATTENTION, Device, State, date
from abupdate.release.report import Release, Report

FILES = Path(__file__).with_name("files")

_NOTHING = Report(device_id="", compatible="", running=Release("", ""), default=Release("", ""))
_COLUMNS = """
    device_id hostname state running last_seen attention vote channel compatible board default staged trial
    health waiting error fallback fallback_reason fallback_line serial free disk_errors abupdate fields key
""".split()  # noqa: SIM905
# Where the locale separates by semicolons, a spreadsheet starts a cell after each, even between quotes.
_FORMULA = re.compile(r"""(^|;)(?=[\s"]*[-=+@\uff0d\uff1d\uff0b\uff20])""")
_SERIES = 50  # of releases, since a report can name any


def record(device: Device) -> dict[str, Any]:
    """Every device has the same fields. What is not known is null."""
    s, report = device.sighting, device.sighting.report or _NOTHING
    fell = report.fallback
    return {
        "device_id": device.device_id or None,
        "running": report.running.version or None,
        "state": device.state,
        "last_seen": None if s.seen is None else int(s.seen),
        "attention": [{"state": state, "text": text} for state, text in device.findings],
        "vote": bool(s.enrolled_as),
        "notes": device.notes,
        "hostname": report.hostname or None,
        "board": report.board or None,
        "compatible": report.compatible or None,
        "channel": report.channel or None,
        "default": report.default.version or None,
        "staged": report.staged and report.staged.version,
        "trial": report.trial and report.trial.version,
        "health": report.health or None,
        "waiting": report.waiting or None,
        "booted": report.booted and report.booted.version,
        "live": report.live or None,
        "error": report.error or None,
        "fallback": fell
        and {"version": fell.version, "reason": fell.reason, "line": telling_line(fell.log), "log": fell.log},
        "serial": report.serial or None,
        "free": report.free,
        "disk_errors": report.disk_errors,
        "backed_up": report.backed_up or None,
        "backup_error": report.backup_error or None,
        "abupdate": report.abupdate or None,
        "requests": device.requests,
        "fields": report.fields,
        "key": device.fingerprint or None,
        "object": s.name,
    }


def _failure(failure: Failure) -> dict[str, Any]:
    return {
        "state": failure.state,
        "version": failure.version,
        "reason": failure.reason,
        "lines": [{"line": line, "devices": count} for line, count in failure.lines],
        "devices": [device.device_id for device in failure.devices],
    }


def summary(fleet: Overview, now: float) -> dict[str, Any]:
    return {
        "time": int(now),
        "total": fleet.total,
        "without_vote": fleet.without_vote,
        "attention": fleet.attention,
        "states": fleet.states,
        "releases": fleet.releases,
        "rollouts": list(map(asdict, fleet.rollouts)),
        "failures": list(map(_failure, fleet.failures)),
    }


def as_json(fleet: Overview, now: float) -> Iterator[str]:
    """With a line for each device, so that a large fleet is never in memory twice."""
    head = json.dumps({"format": JSON_FORMAT, **summary(fleet, now)}, indent=2).removesuffix("\n}")
    yield f'{head},\n  "devices": ['
    for number, device in enumerate(fleet.devices):
        yield f"{',' if number else ''}\n    {json.dumps(record(device))}"
    yield "\n  ]\n}\n"


def _cell(value: object) -> str:
    if isinstance(value, Mapping):
        value = ", ".join(f"{name}={text}" for name, text in value.items())
    text = "" if value is None else str(value)
    return _FORMULA.sub(r"\1'", text if text.isprintable() else printable(text))


def as_csv(fleet: Overview, now: float) -> Iterator[str]:
    def line(cells: list[object]) -> str:
        csv.writer(text := io.StringIO()).writerow(map(_cell, cells))
        return text.getvalue()

    titles = list(dict.fromkeys(title for device in fleet.devices for title in device.notes))
    yield "\ufeff" + line([*_COLUMNS, *(f"#{title}" for title in titles)])  # Excel knows UTF-8 by that mark
    for device in fleet.devices:
        values = record(device)
        fell = values["fallback"] or {}
        values |= {
            "last_seen": values["last_seen"] and date(values["last_seen"]),
            "attention": " | ".join(f"{state}: {text}" for state, text in device.findings),
            "vote": "yes" if values["vote"] else "no",
            "fallback": fell.get("version"),
            "fallback_reason": fell.get("reason"),
            "fallback_line": fell.get("line"),
        }
        yield line([*map(values.get, _COLUMNS), *map(device.notes.get, titles)])


def as_gauges(fleet: Overview, now: float) -> Iterator[str]:
    def family(name: str, meaning: str, samples: list[tuple[dict[str, str], float]]) -> Iterator[str]:
        yield f"# HELP abupdate_fleet_{name} {meaning}\n# TYPE abupdate_fleet_{name} gauge\n"
        # Two texts may look the same once they are printable, and a series must not be there twice.
        sums: dict[str, float] = {}
        for labels, value in samples:
            pairs = ",".join(f"{n}={json.dumps(printable(t), ensure_ascii=False)}" for n, t in labels.items())
            sums[pairs] = sums.get(pairs, 0) + value
        yield from (f"abupdate_fleet_{name}{p and f'{{{p}}}'} {value}\n" for p, value in sums.items())

    found = dict.fromkeys(ATTENTION, 0)
    for device in fleet.devices:
        for state in {state for state, _ in device.findings}:
            found[state] += 1
    releases = [
        ({"channel": rollout.channel, "compatible": rollout.compatible, "version": release.version}, release)
        for rollout in fleet.rollouts
        for release in rollout.releases
    ]
    releases = sorted(releases, key=lambda item: -item[1].running - item[1].failed)[:_SERIES]
    yield from family("read_timestamp_seconds", "When the reports were read.", [({}, int(now))])
    yield from family("devices", "The devices of the fleet.", [({}, fleet.total)])
    yield from family("devices_without_vote", "Those whose key is not known.", [({}, fleet.without_vote)])
    meaning = "Devices, by their gravest state."
    yield from family("state", meaning, [({"state": state}, fleet.states.get(state, 0)) for state in State])
    meaning = "Devices, by each reason for which they need attention."
    yield from family("attention", meaning, [({"state": state}, count) for state, count in found.items()])
    stages = ("running", "on_trial", "staged", "failed")
    yield from family(
        "release",
        "Devices, by how far a release has come on them.",
        [({**labels, "stage": stage}, getattr(r, stage)) for labels, r in releases for stage in stages],
    )
    yield from family(
        "release_offered_ratio",
        "The share of devices that a release is offered to.",
        [(labels, 0 if r.withdrawn else r.offered / 100) for labels, r in releases if r.offered is not None],
    )


def alert_rules(fleet: Overview, now: float) -> Iterator[str]:
    yield (FILES / "alerts.yml").read_text()
