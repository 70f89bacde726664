"""The verbs for a device's releases."""

import json
import os
import re
import sys
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from typing import Any

from abupdate.cli import report as output
from abupdate.device.record.outcome import Outcome, Result
from abupdate.device.record.this_boot import ThisBoot
from abupdate.errors import Code, Error
from abupdate.progress import format_size
from abupdate.service import operations
from abupdate.service.access import Access


def access(args: Namespace) -> Access:
    return Access(getattr(args, "disk", None) or ThisBoot())


def _lines(notes: str) -> list[str]:
    """With plain spaces, since a terminal would get any other as an escape."""
    return [re.sub(r"\s", " ", line) for line in notes.expandtabs().splitlines()]


def finish(args: Namespace, outcome: Outcome) -> None:
    notes = ["", *_lines(outcome.notes)] if outcome.notes else []
    output.result(outcome.as_json(), [outcome.message, *notes], as_json=args.json)
    wanted = getattr(args, "reboot", False) and not getattr(args, "dry_run", False)
    if wanted and outcome.result is Result.REBOOT_NEEDED:
        operations.reboot(access(args))


def apply(args: Namespace) -> None:
    asker = access(args)

    from abupdate.service.policy import Request
    from abupdate.sources.source import Goal

    goal = Goal.CHECK if args.dry_run else Goal.DOWNLOAD if args.download_only else Goal.INSTALL
    request = Request(goal, args.retry, args.allow_downgrade)
    if args.source is not None:
        outcome = operations.apply(asker, args.source, request)
    elif args.allow_downgrade:
        hint = "Name the bundle as SOURCE."
        raise Error("a channel never leads to an older release", hint=hint, code=Code.INVALID_ARGUMENT)
    else:
        outcome = operations.follow(asker, request)
    if args.activate and goal is Goal.INSTALL and outcome.result is Result.REBOOT_NEEDED:
        activate(args)
    else:
        finish(args, outcome)


def activate(args: Namespace) -> None:
    args.reboot = True
    finish(args, operations.activate(access(args)))


def check(args: Namespace) -> None:
    from abupdate.service.policy import Request
    from abupdate.sources.source import Goal

    finish(args, operations.follow(access(args), Request(Goal.CHECK)))


def cancel(args: Namespace) -> None:
    finish(args, operations.cancel(access(args)))


def hold(args: Namespace) -> None:
    finish(args, operations.hold(access(args), args.time))


def report(args: Namespace) -> None:
    if args.dry_run:
        facts = operations.preview_report(access(args))
        lines = json.dumps(facts, indent=2, ensure_ascii=False).split("\n")
        output.result({"result": "nothing-to-do", "report": facts}, lines, as_json=args.json)
    else:
        finish(args, operations.send_report(access(args)))


def commit(args: Namespace) -> None:
    finish(args, operations.commit(access(args), force=args.force))


def reject(args: Namespace) -> None:
    finish(args, operations.reject(access(args)))


def rollback(args: Namespace) -> None:
    asker = access(args)
    finish(args, operations.rollback(asker, args.version, with_data=args.with_data, keep_data=args.keep_data))


def run(args: Namespace) -> None:
    from abupdate.disk import mounts

    if not args.disk and access(args).boot:
        mounts.make_private()  # so that the copy is unmounted however this process ends
    finish(
        args, operations.run(access(args), args.command, stdout=sys.stderr.fileno() if args.json else None)
    )


def _read(args: Namespace, operation: Callable[[Access], dict[str, Any]]) -> dict[str, Any]:
    if os.geteuid() and not args.disk and ThisBoot().folder.is_dir():
        from abupdate.api import client

        return client.get(f"/{operation.__name__}")
    return operation(access(args))


def status(args: Namespace) -> None:
    data = _read(args, operations.status)
    output.result(data, output.table(_status_rows(data)), as_json=args.json)


def history(args: Namespace) -> None:
    data = _read(args, operations.history)
    lines = [
        f"{t['time']}  {t['version']:12} {t['event']:11} {t['reason'] or ''}".rstrip()
        for t in data["history"]
    ]
    output.result(data, lines or ["Nothing has happened to a release yet."], as_json=args.json)


def _release_text(release: dict[str, Any]) -> str:
    changed = ", locally changed" if release["local"] else ""
    return f"{release['version']} ({release['state']}{changed})"


def _scrub_text(result: dict[str, Any]) -> str:
    if result["errors"]:
        return f"has errors ({result['errors']} found, {result['repaired']} repaired)"
    return "is sound" if result["finished"] else "could not be read to the end"


def _status_rows(data: dict[str, Any]) -> Iterator[tuple[str, object]]:
    yield "Device", f"{data['compatible']}, {data['strategy']} strategy"
    yield "Device ID", data.get("device_id")
    yield "Running", data["running"] and f"{data['running']}, health checks {data['health']}"
    if data.get("booted", data["running"]) != data["running"]:
        yield "Booted", f"{data['booted']}, and updated live since"
    yield "Warning", "this is a development build; do not ship it" if data.get("development") else None
    yield "Releases", ", ".join(map(_release_text, data["releases"]))
    yield "Next boot", data["next_boot"] + (", reboot needed" if data["result"] == "reboot-needed" else "")
    if trial := data["trial"]:
        armed = ", armed" if trial["armed"] else ""
        yield "Trial", f"{trial['version']}, try {trial['try']} of {trial['tries']}{armed}"
    if (live := data.get("live")) and live["possible"]:
        yield "Live", f"yes: 'abupdate activate' restarts {', '.join(live['units']) or 'nothing'}"
    elif live:
        yield "Live", f"no, since {live['obstacle']}"
    if (recall := data.get("recall")) and recall["to"]:
        kept = "as that release left it" if recall["with_data"] else "of today"
        yield "Recall", f"from {data['default']} to {recall['to']}, with the data {kept}"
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
        yield "Set aside", f"{item['name']}: {output.saved_folders(item)}"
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
    if offer := data.get("offer"):
        yield "On offer", offer["version"]
        yield from (("", line) for line in _lines(offer["notes"] or ""))
    if sent := data.get("report"):
        when = sent["time"] and time.strftime("last sent %Y-%m-%d %H:%M", time.localtime(sent["time"]))
        yield "Reports", f"fail: {sent['error']}" if sent["error"] else when
    if backup := data.get("backup"):
        age = backup["time"] and f"the last is {max(0, int(time.time()) - backup['time']) // 3600} h old"
        yield "Backup", "waits to be restored" if backup["restore_pending"] else age or "none yet"
        yield "", backup["error"] and f"The last attempt failed: {backup['error']}"
    if tunnel := data.get("tunnel"):
        yield (
            "Tunnel",
            f"open to {tunnel['host']} for {tunnel['seconds']} s more, for the key {tunnel['key']}",
        )
    if doing := data["operation"]:
        share = (
            f", {doing['done'] * 100 // doing['total']}% of {format_size(doing['total'])}"
            if doing["total"]
            else ""
        )
        yield "Under way", f"{doing['name']}, started by {doing['started_by']}: {doing['phase']}{share}"
    yield "Waiting", None if last and data["waiting"] == last["message"] else data["waiting"]
    yield "Reboots", f"are held back for {data['reboot_hold']} s" if data["reboot_hold"] else None
    if pushed := data["pushed"]:
        yield "Pushed", f"{output.some(pushed)}, until the next boot"
    yield from (("Warning", warning) for warning in data["warnings"])
