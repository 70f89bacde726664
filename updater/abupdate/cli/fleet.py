"""The verb that shows the fleet, on a workstation."""

import os
import sys
import time
from argparse import Namespace
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from abupdate import durable, progress
from abupdate.cli import report
from abupdate.errors import Code, Error, printable
from abupdate.factory import sheet
from abupdate.fleet import enrol, exports, page, place, requests, roll, states
from abupdate.fleet.memory import Memory, uncollected
from abupdate.fleet.overview import Overview, overview
from abupdate.fleet.states import Circumstances, Device, State, span
from abupdate.fleet.survey import Inputs, survey
from abupdate.host import caller

_FEW = 10  # of each kind, without --all
_IN_DETAIL = 3  # so few devices of a search are shown with all that is known
# For each option: what writes its file, how that starts, and whether it names devices.
_OUTPUTS: dict[str, tuple[Callable[[Overview, float], Iterator[str]], str, bool]] = {
    "html": (page.as_page, "<!doctype html>\n<!-- Written by abupdate fleet", True),
    "csv": (exports.as_csv, "device_id,hostname,state,", True),
    "prometheus": (exports.as_gauges, "# HELP abupdate_fleet_", False),
    "alert_rules": (exports.alert_rules, "# Prometheus alert rules for the gauges", False),
}


def fleet(args: Namespace) -> None:
    outputs = _outputs(args)
    inputs = Inputs.of(args)
    changes_keys = args.accept or args.retire or args.accept_all
    if changes_keys and inputs.accepted and not inputs.accepted.exists():
        roll.amend(inputs.accepted, accept={}, retire={})
    notes: dict[str, dict[str, str]] = {}
    for path in inputs.sheets:
        for device_id, own in sheet.notes(path).items():
            notes.setdefault(device_id, {}).update(own)

    devices, circumstances = _assessed(args, inputs, notes)
    if changes_keys:
        _change_keys(args, inputs, devices)
        del devices  # a large fleet must not be in memory twice
        devices, circumstances = _assessed(args, inputs, notes)
    with uncollected():
        whole, now = overview(_chosen(args, devices), circumstances.channels), circumstances.now
    for option, path in outputs.items():
        _write(option, path, whole, now)
    if args.json:
        sys.stdout.writelines(exports.as_json(whole, now))
    elif Path("-") not in outputs.values():
        report.result({}, _lines(args, whole, now), as_json=False)


def _assessed(
    args: Namespace, inputs: Inputs, notes: dict[str, dict[str, str]]
) -> tuple[list[Device], Circumstances]:
    sightings = survey(inputs, channel_place=args.to)
    circumstances = Circumstances(
        now=time.time(),
        silent_after=args.silent_after,
        stuck_after=args.stuck_after,
        # After the reports, so that none of them can have seen a later index.
        channels=place.channels(args.to, args.channel) if args.to else {},
        notes=notes,
    )
    with uncollected():
        devices = states.assess(sightings, circumstances)
    files = requests.files_in(args.to) if args.to else {}
    for device in devices:
        if files or (device.sighting.report and device.sighting.report.answers):
            device.requests = list(requests.listed(device.sighting.key, device.sighting.report, files))
    return devices, circumstances


def _chosen(args: Namespace, devices: Sequence[Device]) -> list[Device]:
    """A device that has never reported may belong to any channel."""
    if args.channel:
        devices = [d for d in devices if not d.sighting.report or d.sighting.report.channel == args.channel]
    return states.search(devices, args.search)


def _outputs(args: Namespace) -> dict[str, Path]:
    """Checked before the reports are read, which may take a minute."""
    outputs: dict[str, Path] = {option: path for option in _OUTPUTS if (path := getattr(args, option))}
    targets = [path if path == Path("-") else path.resolve() for path in outputs.values()]
    if len({*targets, *[Path("-")] * args.json}) < len(targets) + args.json:
        hint = "Give each a file of its own."
        raise Error("two outputs would go to the same place", hint=hint, code=Code.INVALID_ARGUMENT)
    for option, path in ((option, path) for option, path in outputs.items() if path != Path("-")):
        _, start, names_devices = _OUTPUTS[option]
        if names_devices:
            place.check_is_outside(str(path.absolute()), args.to)
        if path.is_file():
            with path.open(encoding="utf-8-sig", errors="replace") as file:
                found = file.read(len(start))
            # To `provision`, --csv is the sheet to read, and that may be the only copy of the secrets.
            if found not in ("", start):
                hint = "Name another file, or delete it first. To read a sheet, use --sheet."
                problem = f"{path} exists, and is not what --{option.replace('_', '-')} writes"
                raise Error(problem, hint=hint, code=Code.ALREADY_EXISTS)
    return outputs


def _write(option: str, path: Path, whole: Overview, now: float) -> None:
    render, _, names_devices = _OUTPUTS[option]
    pieces = (piece.encode() for piece in render(whole, now))
    if path == Path("-"):
        sys.stdout.buffer.writelines(pieces)
        return
    with durable.replacing(path) as file:
        if path.exists() or names_devices:
            os.fchmod(file.fileno(), path.stat().st_mode & 0o777 if path.exists() else 0o600)
        file.writelines(pieces)
    caller.give(path.resolve())


def _change_keys(args: Namespace, inputs: Inputs, devices: Sequence[Device]) -> None:
    change = enrol.change(devices, inputs.roll().retired, args.accept, args.retire)
    # Whoever accepts a device by name says that what it reports today is right.
    doubted = [d.sighting.name for d in devices if d.sighting.key in change.accept and d.sighting.doubt]
    if args.accept_all:
        offered = [
            d for d in enrol.beyond_doubt(_chosen(args, devices)) if d.sighting.key not in change.retire
        ]
        if offered and not args.yes:
            progress.say("\n".join(map(printable, _table(offered, time.time()))))
            if not report.can_ask():
                hint = "Run it on a terminal, or add --yes."
                raise Error("accepting them has to be confirmed", hint=hint, code=Code.NOT_CONFIRMED)
            if not report.ask(
                f"Anyone with the reports' login can add a device. Are all {len(offered)} yours?"
            ):
                raise Error("no device was accepted", code=Code.NOT_CONFIRMED)
        change.accept |= {device.sighting.key: device.device_id for device in offered}
    path = inputs.accepted or roll.DEFAULT_FILE
    if change.accept or change.retire:
        roll.amend(path, accept=change.accept, retire=change.retire)
        caller.give(path.resolve())
    Memory(place.identity(inputs.reports)).save(forget=doubted)
    for verb, keys in (("Accepted", change.accept), ("Retired", change.retire)):
        if keys:
            progress.say(printable(f"{verb} in {path}: {report.some(list(keys.values()))}"))
    if not change.accept and not change.retire:
        progress.say("No device was left to accept.")


def _short(text: str, length: int = 40) -> str:
    """One long cell would widen its column for all."""
    text = printable(" ".join(text.split()))
    return text if len(text) <= length else f"{text[: length - 3]}..."


def _count(number: int) -> str:
    return f"{number} device{'' if number == 1 else 's'}"


def _ago(device: Device, now: float) -> str:
    return "never" if device.sighting.seen is None else f"{span(now - device.sighting.seen)} ago"


def _table(devices: Sequence[Device], now: float) -> list[str]:
    def row(device: Device) -> list[str]:
        last = device.sighting.report
        why = device.findings[0][1] if device.findings else last.waiting if last else ""
        others = ", ".join(state for state, _ in device.findings[1:])
        return [
            _short(device.label),
            _short(", ".join(device.notes.values())),
            device.state,
            _short(last.running.version, 24) if last else "",
            _ago(device, now),
            why + (others and f" (also {others})"),
        ]

    rows = [["DEVICE", "NOTES", "STATE", "RUNNING", "LAST SEEN", "WHY"], *map(row, devices)]
    filled = [at for at in range(len(rows[0])) if any(cells[at] for cells in rows[1:])]
    return report.columns([[cells[at] for at in filled] for cells in rows])


def _request(request: Mapping[str, str]) -> str:
    return ": ".join(
        filter(None, (f"{request['kind']}, by {request['key']}", request["state"], request["message"]))
    )


def _details(device: Device, now: float) -> list[str]:
    values = exports.record(device)
    rows = [
        ("Device", device.label),
        *((_short(title, 11) or "Note", text) for title, text in device.notes.items()),
        *(("State", f"{state}: {text}") for state, text in device.findings),
        ("State", None if device.findings else device.state),
        ("Last seen", _ago(device, now)),
        *((name.title(), values[name]) for name in ("running", "staged", "trial", "waiting", "health")),
        *((name.title(), values[name]) for name in ("channel", "hostname", "board")),
        ("Free", ", ".join(f"{name} {share}%" for name, share in values["free"].items()) or None),
        *(("Field", f"{name}={text}") for name, text in values["fields"].items()),
        *(("Request", _request(request)) for request in device.requests),
        ("Key", values["key"] and f"{values['key']}, {'with' if values['vote'] else 'without'} a vote"),
        *(("" if at else "Log", line) for at, line in enumerate((values["fallback"] or {}).get("log", ()))),
    ]
    return report.table(rows)


def _releases(whole: Overview, most: int | None) -> list[str]:
    rows = [["CHANNEL", "RELEASE", "RUNNING", "ON TRIAL", "STAGED", "FAILED", "OFFERED"]]
    for rollout in whole.rollouts[:most]:
        for r in rollout.releases[:most]:
            counts = map(str, (r.running, r.on_trial, r.staged, r.failed))
            offer = "withdrawn" if r.withdrawn else "" if r.offered is None else f"{r.offered:g}%"
            rows.append([_short(rollout.channel or rollout.compatible), _short(r.version), *counts, offer])
    has_offers = any(cells[-1] for cells in rows[1:])
    lines = report.columns([cells if has_offers else cells[:-1] for cells in rows])
    return [*lines, *_more(sum(len(rollout.releases) for rollout in whole.rollouts) - len(rows) + 1)]


def _more(left: int) -> list[str]:
    return [f"... and {left} more; --all lists them."] if left > 0 else []


def _failures(whole: Overview, most: int | None) -> Iterator[str]:
    for failure in whole.failures[:most]:
        what = {
            State.FELL_BACK: "fell back from",
            State.SILENT_IN_TRIAL: "went silent with",
            State.UNHEALTHY: "became unhealthy with",
            State.UPDATE_FAILED: "could not update from",
        }[failure.state]
        yield ""
        yield f"{_count(len(failure.devices))} {what} {_short(failure.version)}: {failure.reason}"
        for line, count in failure.lines:
            yield f"  | {line}" + (f" ({count} of them)" if count < len(failure.devices) else "")
        yield f"  {report.some([_short(device.label) for device in failure.devices])}"
    yield from _more(len(whole.failures) - len(whole.failures[:most]))


def _lines(args: Namespace, whole: Overview, now: float) -> Iterator[str]:
    if not whole.devices:
        yield "No device matches." if args.search or args.channel else f"No report lies in {args.reports}."
        return
    if args.search and len(whole.devices) <= _IN_DETAIL:
        for at, device in enumerate(whole.devices):
            yield from [""] * bool(at) + _details(device, now)
        return
    most = None if args.all else _FEW
    needs = f"{whole.attention} need{'s' if whole.attention == 1 else ''} attention"
    yield f"{_count(whole.total)}; {needs if whole.attention else 'none needs attention'}."
    yield ", ".join(f"{count} {state}" for state, count in whole.states.items())
    if whole.rollouts:
        yield from ["", *_releases(whole, most)]
    yield from _failures(whole, most)
    listed = [device for device in whole.devices if device.findings or args.all or args.search]
    # Some of each state, so that a hundred silent devices do not hide one that is low on space.
    shown = [d for at, d in enumerate(listed) if not most or at < most or listed[at - most].state != d.state]
    if shown:
        yield from ["", *_table(shown, now), *_more(len(listed) - len(shown))]
    asked = [f"{d.label}: {_request(d.requests[-1])}" for d in whole.devices if d.requests]
    asked.sort(key=lambda line: ": done" in line)
    if asked:
        yield from ["", "Each device's last request:", *asked[:most], *_more(len(asked) - len(asked[:most]))]
    if whole.without_vote:
        yield ""
        yield f"No vote in rollouts: {_count(whole.without_vote)}. Name the ledger, or use --accept-all."
