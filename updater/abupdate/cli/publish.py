"""The verb that keeps a channel, on a workstation."""

from argparse import Namespace
from dataclasses import asdict, fields
from typing import Any

from abupdate import progress
from abupdate.cli import report
from abupdate.progress import format_size
from abupdate.release.channel import Index, Release


def publish(args: Namespace) -> None:
    from abupdate.publish.publish import Request, publish

    def confirm(names: list[str]) -> None:
        if not args.yes:
            progress.say("\n".join(["No index names these files:", *(f"  {name}" for name in names)]))
            report.confirm("deleting them", "Delete them?")

    shares = args.rollout or []
    share, steps = (shares[0], []) if len(shares) == 1 else (None, shares)
    values = {**vars(args), "list_only": args.list, "rollout": share, "steps": steps}
    request = Request(**{field.name: values[field.name] for field in fields(Request)})
    place, index, files, deleted, devices, updates = publish(request, confirm)
    if args.list:
        report.result(asdict(index), _table(index), as_json=args.json)
        return
    live = [{"from": update.old, "to": update.new, **update.switch.as_json()} for update in updates]
    data = {"files": files, "deleted": deleted, "devices": devices, "live": live, **asdict(index)}
    switches = [f"The update from {old} to {new} {switch}." for old, new, switch in updates]
    if args.dry_run:
        lines = [*map(_change, devices), *switches, *(f"Would delete {place}/{name}" for name in deleted)]
        lines += ["The channel would list these. Nothing has been changed.", *_table(index)]
        report.result({"result": "nothing-to-do", **data}, lines, as_json=args.json)
        return
    lines = [*(f"Wrote {place}/{name}" for name in files), *(f"Deleted {place}/{name}" for name in deleted)]
    if steps:
        lines += ["The rollout has begun. It moves on only when 'abupdate rollout' runs."]
    data = {"result": "done" if lines else "nothing-to-do", **data}
    report.result(data, [*(lines or ["Nothing has changed."]), *switches, *_table(index)], as_json=args.json)


def _change(devices: dict[str, Any]) -> str:
    def text(offers: list[dict[str, Any]]) -> str:
        shares = (o["version"] + (f" for {o['rollout']:g}%" if o["rollout"] < 100 else "") for o in offers)
        return ", else ".join(shares) or "no update"

    now, before = text(devices["offered"]), text(devices["before"])
    effects = f" Each {', '.join(devices['effects'])}." if devices["effects"] else ""
    change = ", as before." if now == before else f" (before: {before})."
    return f"Devices on {devices['running']} would get {now}{change}{effects}{_urgency(devices)}"


def _urgency(devices: dict[str, Any]) -> str:
    if not (share := devices["urgent"]):
        return ""
    if why := devices["ignores_urgent"]:
        reason = "their abupdate is older than 0.3.0" if why == "old-updater" else "they have AllowUrgent=no"
        return f" They ignore --urgent: {reason}."
    return " It is urgent." if share >= 100 else f" It is urgent for {share:g}% of them."


def _table(index: Index) -> list[str]:
    versions = {release.id: release.version for release in index.releases}

    def row(release: Release) -> list[str]:
        named = f" and {len(release.first)} named" if release.first else ""
        reach = "withdrawn" if release.withdrawn else f"{release.rollout:g}%{named}"
        reach = "recalled" if release.recall else reach
        deltas = (f"{versions.get(d.base, d.base[:8])} ({format_size(d.size)})" for d in release.deltas)
        reach += ", required" if release.required else ""
        reach += ", urgent" if release.urgent else ""
        reach += ", flashed" if release.flashed else ""
        reach += ", with notes" if release.notes else ""
        return [release.version, reach, format_size(release.size), ", ".join(deltas) or "none"]

    return report.columns(
        [["VERSION", "DEVICES", "SIZE", "DELTAS FROM"], *map(row, reversed(index.releases))]
    )
