"""The verbs that answer an auditor, on a workstation."""

from argparse import Namespace
from pathlib import Path

from abupdate import progress
from abupdate.cli import report
from abupdate.errors import Code, Error
from abupdate.release.bundle import open_bundle

_OUTDATED = 3  # the exit status


def outdated(args: Namespace) -> None:
    from abupdate.build.compliance.outdated import check
    from abupdate.build.project import lock
    from abupdate.host.archive import Archive

    locks = {name: part for name, part in lock.load_all(Path()).items() if args.compatible in ("", name)}
    if not locks:
        raise Error(
            f"there is no {lock.FILE}" + (f" for {args.compatible}" if args.compatible else " here"),
            hint="Run this in a project that has been built.",
            code=Code.NOT_FOUND,
        )
    results = [check(Archive(args.apt_sources), part) for part in locks.values()]
    newer = sorted({item for found, _ in results for item in found if item.security or not args.security})
    unknown = sorted({name for _, names in results for name in names})
    rows = [(item.name, item.locked, item.newest, "security" if item.security else "") for item in newer]
    lines = report.columns([("PACKAGE", "LOCKED", "NEWEST", ""), *rows]) if rows else []
    lines += [f"Not in Debian's archives, so not checked: {', '.join(unknown)}"] if unknown else []
    lines.append(
        "To take the newer versions, build with --refresh." if newer else "No locked package is outdated."
    )
    data = {
        "result": "update-available" if newer else "nothing-to-do",
        "packages": [item._asdict() for item in newer],
        "unchecked": unknown,
    }
    report.result(data, lines, as_json=args.json)
    if newer:
        raise SystemExit(_OUTDATED)


def sources(args: Namespace) -> None:
    from abupdate.build.compliance.sources import gather
    from abupdate.build.project import lock
    from abupdate.host import caller
    from abupdate.host.archive import Archive

    with open_bundle(args.source, None) as bundle:
        archive = None if args.licences_only else Archive(args.apt_sources)
        found = gather(bundle, args.folder, archive, lock.load(Path(), bundle.header.compatible))
    if args.folder.exists():
        caller.give(args.folder, *args.folder.rglob("*"))
    if found.without_licence:
        progress.warn(f"the release has no licence text for: {report.some(found.without_licence)}")
    if found.not_gathered and archive:
        progress.warn(
            f"sources from PyPI, npm and containers are not gathered: {report.some(found.not_gathered)}"
        )
    if found.missing:
        raise Error(
            f"no archive has {len(found.missing)} of the source packages: {report.some(found.missing)}",
            hint=f"All others are in {args.folder}. Run this beside the release's {lock.FILE}.",
            details=found._asdict(),
            code=Code.NOT_FOUND,
        )
    line = (
        f"Wrote {found.licences} licence texts and {len(found.sources)} source packages into {args.folder}."
    )
    report.result({"result": "done", **found._asdict()}, [line], as_json=args.json)
