"""The verbs for a device's releases."""

import sys
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

from abupdate import process, progress
from abupdate.cli import report
from abupdate.device import attach
from abupdate.device.model import Device
from abupdate.device.outcome import Outcome, Result
from abupdate.device.thisboot import ThisBoot
from abupdate.errors import Code, Error
from abupdate.fleet.step import Request


@contextmanager
def attached(args: Namespace, *, write: bool) -> Iterator[Device]:
    with (
        attach.disk(args.disk, write=write)
        if args.disk
        else attach.running(ThisBoot(), write=write) as device
    ):
        for mistake in device.ignored_settings if write else ():
            progress.warn(mistake)
        try:
            yield device
        finally:
            if write and device.boot:
                from abupdate.fleet import metrics

                metrics.write(device)


def finish(args: Namespace, outcome: Outcome) -> None:
    data = {"result": outcome.result.value, "version": outcome.version, **outcome.figures}
    report.result(data, [outcome.message], as_json=args.json)
    wanted = getattr(args, "reboot", False) and not getattr(args, "dry_run", False)
    if wanted and outcome.result is Result.REBOOT_NEEDED:
        process.run("systemctl", "reboot")


def apply(args: Namespace) -> None:
    from abupdate.fleet import by_hand

    if args.source is None:
        if args.allow_downgrade:
            raise Error(
                "a channel never leads to an older release",
                hint="Name the bundle as SOURCE.",
                code=Code.INVALID_ARGUMENT,
            )
        _follow(args, Request(args.dry_run, args.retry, args.download_only))
        return
    process.lower_priority()
    options = {name: getattr(args, name) for name in ("retry", "allow_downgrade", "dry_run", "download_only")}
    with attached(args, write=not args.dry_run) as device:
        outcome = by_hand.apply(device, args.source, **options)
    finish(args, outcome)


def check(args: Namespace) -> None:
    _follow(args, Request(look=True))


def _follow(args: Namespace, request: Request) -> None:
    from abupdate.fleet.server import Server

    process.lower_priority()
    # Even a look is written down, so that no older index is taken afterwards.
    with attached(args, write=True) as device:
        outcome = Server(device).follow(request).outcome
    finish(args, outcome)


def commit(args: Namespace) -> None:
    from abupdate.device.lifecycle import supervisor
    from abupdate.device.lifecycle.commit import commit

    with attached(args, write=False) as device:
        if device.boot and not args.force:
            supervisor.await_verdict(device.boot)
    with attached(args, write=True) as device:
        outcome = commit(device, force=args.force)
    finish(args, outcome)


def rollback(args: Namespace) -> None:
    from abupdate.device.lifecycle.rollback import rollback

    with attached(args, write=True) as device:
        outcome = rollback(device, args.version, with_data=args.with_data)
    finish(args, outcome)


def run(args: Namespace) -> None:
    from abupdate.disk import mounts
    from abupdate.fleet.by_hand import run_command

    with attached(args, write=True) as device:
        if device.boot:
            mounts.make_private()  # so that the copy is unmounted however this process ends
        outcome = run_command(device, args.command, stdout=sys.stderr.fileno() if args.json else None)
    finish(args, outcome)


def status(args: Namespace) -> None:
    from abupdate.device.status import status

    with attached(args, write=False) as device:
        data = status(device)
    report.result(data, report.table(_status_rows(data)), as_json=args.json)


def history(args: Namespace) -> None:
    with attached(args, write=False) as device:
        transitions = device.state.history
    lines = [f"{t.time}  {t.version:12} {t.event:11} {t.reason or ''}".rstrip() for t in transitions]
    data = {"history": list(map(asdict, transitions))}
    report.result(data, lines or ["Nothing has happened to a release yet."], as_json=args.json)


def _release_text(release: dict[str, Any]) -> str:
    changed = ", locally changed" if release["local"] else ""
    return f"{release['version']} ({release['state']}{changed})"


def _scrub_text(result: dict[str, Any]) -> str:
    if result["errors"]:
        return f"has errors ({result['errors']} found, {result['repaired']} repaired)"
    return "is sound" if result["finished"] else "could not be read to the end"


def _status_rows(data: dict[str, Any]) -> Iterator[tuple[str, object]]:
    yield "Device", f"{data['compatible']}, {data['strategy']} strategy"
    yield "Running", data["running"] and f"{data['running']}, health checks {data['health']}"
    yield "Releases", ", ".join(map(_release_text, data["releases"]))
    yield "Next boot", data["next_boot"] + (", reboot needed" if data["result"] == "reboot-needed" else "")
    if trial := data["trial"]:
        armed = ", armed" if trial["armed"] else ""
        yield "Trial", f"{trial['version']}, try {trial['try']} of {trial['tries']}{armed}"
    if boot_set := data["boot_set"]:
        text = f"{boot_set['id']}, in slot {boot_set['slot']}" if boot_set["id"] else "as it was flashed"
        yield "Boot set", text + (f"; {boot_set['trial']['id']} is being tried" if boot_set["trial"] else "")
        yield "Warning", boot_set["problem"]
    yield "Rollback", f"to {data['rollback_to']}" if data["rollback_to"] else "nothing to roll back to"
    if fallback := data["fallback"]:
        yield "Fallback", f"from {fallback['version']}: {fallback['reason']}"
        yield from (("", line) for line in fallback["log"])
    for rejected in data["rejected"]:
        if not fallback or rejected["id"] != fallback["id"]:
            yield "Rejected", f"{rejected['version']}: {rejected['reason']}"
    yield "Data", "goes back at the next boot" if data["restores_data"] else None
    yield "Data", "is cleared at the next boot, by a factory reset" if data["factory_reset"] else None
    for item in data["set_aside"]:
        yield "Set aside", f"{item['name']}: {report.saved_folders(item)}"
    if scrub := data["scrub"]:
        results = [f"{name} {_scrub_text(result)}" for name, result in scrub["partitions"].items()]
        yield "Scrub", f"{scrub['time'][:10]}: {', '.join(results)}"
    for name, counters in data["disk_errors"].items():
        if counts := [f"{count} {kind}" for kind, count in counters.items() if count]:
            yield "Disk errors", f"{name}: {', '.join(counts)}"
    if last := data["last_check"]:
        yield (
            "Last check",
            f"{time.strftime('%Y-%m-%d %H:%M', time.localtime(last['time']))}: {last['message']}",
        )
    yield from (("Warning", warning) for warning in data["warnings"])
