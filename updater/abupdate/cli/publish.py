"""The verb that keeps a channel, on a workstation."""

from argparse import Namespace
from dataclasses import asdict

from abupdate.cli import report
from abupdate.progress import format_size
from abupdate.release.channel import Release


def publish(args: Namespace) -> None:
    from abupdate.build.publishing.publish import Request, publish

    names = ("release", "key", "trust", "origin", "withdraw", "rollout", "required", "deltas", "serial")
    request = Request(args.to, args.channel, **{name: getattr(args, name) for name in names})
    index, files = publish(request)
    data = {"result": "done" if files else "nothing-to-do", "files": files, **asdict(index)}
    lines = [f"Wrote {args.to / name}" for name in files] or ["Nothing has changed."]
    report.result(data, [*lines, *map(_row, reversed(index.releases))], as_json=args.json)


def _row(release: Release) -> str:
    reach = "withdrawn" if release.withdrawn else f"{release.rollout:g}% of devices"
    deltas = ", ".join(format_size(delta.size) for delta in release.deltas) or "none"
    if release.required:
        reach += ", required"
    return f"{release.version:12} {reach}; {format_size(release.size)}; deltas: {deltas}"
