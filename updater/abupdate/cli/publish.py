"""The verb that keeps a channel, on a workstation."""

from argparse import Namespace
from dataclasses import asdict

from abupdate.cli import report
from abupdate.progress import format_size
from abupdate.release.channel import Index, Release


def publish(args: Namespace) -> None:
    from abupdate.build.publishing.publish import Request, publish

    names = (
        "release",
        "key",
        "trust",
        "origin",
        "withdraw",
        "rollout",
        "required",
        "deltas",
        "serial",
        "prune",
    )
    request = Request(args.to, args.channel, **{name: getattr(args, name) for name in names}, look=args.list)
    place, index, files, deleted = publish(request)
    if args.list:
        report.result(asdict(index), _table(index), as_json=args.json)
        return
    lines = [*(f"Wrote {place}/{name}" for name in files), *(f"Deleted {place}/{name}" for name in deleted)]
    data = {
        "result": "done" if lines else "nothing-to-do",
        "files": files,
        "deleted": deleted,
        **asdict(index),
    }
    report.result(data, [*(lines or ["Nothing has changed."]), *_table(index)], as_json=args.json)


def _table(index: Index) -> list[str]:
    versions = {release.id: release.version for release in index.releases}

    def row(release: Release) -> list[str]:
        reach = "withdrawn" if release.withdrawn else f"{release.rollout:g}%"
        deltas = (f"{versions.get(d.base, d.base[:8])} ({format_size(d.size)})" for d in release.deltas)
        reach += ", required" if release.required else ""
        return [release.version, reach, format_size(release.size), ", ".join(deltas) or "none"]

    return report.columns(
        [["VERSION", "DEVICES", "SIZE", "DELTAS FROM"], *map(row, reversed(index.releases))]
    )
