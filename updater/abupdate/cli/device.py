"""The verbs for a device's releases."""

import os
import sys
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

from abupdate import process
from abupdate.cli import report
from abupdate.device.record.device import Device
from abupdate.device.record.outcome import Outcome, Result
from abupdate.device.record.this_boot import ThisBoot
from abupdate.errors import Code, Error
from abupdate.fleet import verbs
from abupdate.fleet.step import Request


def _target(args: Namespace) -> verbs.Target:
    return args.disk or ThisBoot()


def attached(args: Namespace, *, write: bool) -> AbstractContextManager[Device]:
    return verbs.attached(_target(args), write=write)


def finish(args: Namespace, outcome: Outcome) -> None:
    report.result(outcome.as_json(), [outcome.message], as_json=args.json)
    wanted = getattr(args, "reboot", False) and not getattr(args, "dry_run", False)
    if wanted and outcome.result is Result.REBOOT_NEEDED:
        process.run("systemctl", "reboot")


def apply(args: Namespace) -> None:
    if args.source is None:
        if args.allow_downgrade:
            raise Error(
                "a channel never leads to an older release",
                hint="Name the bundle as SOURCE.",
                code=Code.INVALID_ARGUMENT,
            )
        finish(args, verbs.follow(_target(args), Request(args.dry_run, args.retry, args.download_only)))
        return
    options = {name: getattr(args, name) for name in ("retry", "allow_downgrade", "dry_run", "download_only")}
    finish(args, verbs.apply(_target(args), args.source, **options))


def check(args: Namespace) -> None:
    finish(args, verbs.follow(_target(args), Request(look=True)))


def commit(args: Namespace) -> None:
    finish(args, verbs.commit(_target(args), force=args.force))


def rollback(args: Namespace) -> None:
    finish(args, verbs.rollback(_target(args), args.version, with_data=args.with_data))


def run(args: Namespace) -> None:
    from abupdate.disk import mounts
    from abupdate.fleet.by_hand import run_command

    with attached(args, write=True) as device:
        if device.boot:
            mounts.make_private()  # so that the copy is unmounted however this process ends
        outcome = run_command(device, args.command, stdout=sys.stderr.fileno() if args.json else None)
    finish(args, outcome)


def _read(args: Namespace, verb: Callable[[verbs.Target], dict[str, Any]]) -> dict[str, Any]:
    if os.geteuid() and not args.disk and ThisBoot().folder.is_dir():
        from abupdate.api import client

        return client.get(f"/{verb.__name__}")
    return verb(_target(args))


def status(args: Namespace) -> None:
    data = _read(args, verbs.status)
    report.result(data, report.table(_status_rows(data)), as_json=args.json)


def history(args: Namespace) -> None:
    data = _read(args, verbs.history)
    lines = [
        f"{t['time']}  {t['version']:12} {t['event']:11} {t['reason'] or ''}".rstrip()
        for t in data["history"]
    ]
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
    yield "Warning", "this is a development build; do not ship it" if data.get("development") else None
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
    yield "Reboots", f"are held back for {data['reboot_hold']} s" if data["reboot_hold"] else None
    if pushed := data["pushed"]:
        yield "Pushed", f"{report.some(pushed)}, until the next boot"
    yield from (("Warning", warning) for warning in data["warnings"])
