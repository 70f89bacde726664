"""Measures abupdate beside other updaters and differs, and prints Markdown."""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from abupdate.errors import Error, explain
from abupdate.host import cache, tools
from abupdate.progress import format_size
from abupdate.signing import keys
from benchmark import (
    appliance,
    apps,
    backups,
    cases,
    hashes,
    live,
    peers,
    report,
    reports,
    rollouts,
    trees,
    verbs,
)
from benchmark.ours import Updater

PARTS = {
    "held": "today's security update of plain Debian, with the kernel held back",
    "debian": "the same with the kernel",
    "appliance": "the same update of the reference appliance",
    "line": "a change to one line of its app",
    **{kind: f"two real updates of {what}" for kind, what in apps.KINDS.items()},
    "limits": "abupdate alone, with ten times the files and with a file of 2 GB",
    "paths": "abupdate alone, with 450,000 paths that all change; one run",
    "holes": "abupdate alone, with a new file that has holes, and one that has none",
    "hashes": "the speed of the candidate hashes",
    "backups": "a backup and a restore of 100 MB and of 1 GB, and a day's changes",
    "build": "the first build and a rebuild",
    "boot": "the time from a reset to a commit in QEMU",
    "verbs": "each verb and route in QEMU, on a new card and on a large one; build, publish and provision",
    "downtime": "how long the Python and the container template are down for a changed line, in QEMU",
    "reports": "abupdate fleet and request, on a folder with 100,000 reports",
    "rollouts": "simulated fleets under the default plan, and under a fixed schedule",
}
# These make tool trees, so they cannot run in one.
_OUTSIDE = {"build": appliance.build, "boot": appliance.boot}
_ALONE: dict[str, dict[str, Callable[..., Path]]] = {
    "limits": {"Ten times the files": trees.many_files, "A file of 2 GB": trees.large_file},
    "paths": {"450,000 paths, all changed": partial(trees.many_files, count=428_000, every=1)},
    "holes": {
        "A new file with holes": partial(trees.new_file, holes=True),
        "A new file without holes": partial(trees.new_file, holes=False),
    },
}

Pair = tuple[str, Path, Path, list[str]]  # a title, two trees, and the peers to run


def _arguments() -> argparse.Namespace:
    epilog = "parts:\n" + "\n".join(f"  {name:11}{summary}" for name, summary in PARTS.items())
    parser = argparse.ArgumentParser(
        prog="ci/bench", description=__doc__, epilog=epilog, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument(
        "what", nargs="*", metavar="PART | OLD NEW", help="parts, or any two trees; default: all parts"
    )
    parser.add_argument(
        "--suite", default=tools.SUITE, choices=[tools.SUITE, "bookworm"], help="of 'held' and 'debian'"
    )
    parser.add_argument(
        "--runs", type=int, default=3, metavar="N", help="take the median of so many; default: 3"
    )
    parser.add_argument(
        "--peer", action="append", choices=peers.ALL, help="run only this one; may be repeated"
    )
    parser.add_argument(
        "--against", type=Path, metavar="DIR", help="in a guest, also run the updater of this checkout"
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures to this file")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="also draw them, in SVG")
    for option in ("--pairs", "--results"):  # for the second half, in the tool tree
        parser.add_argument(option, help=argparse.SUPPRESS)
    args = parser.parse_args()
    args.what = args.what or list(PARTS)
    if not set(args.what) <= set(PARTS) and (len(args.what) != 2 or not all(map(os.path.isdir, args.what))):
        parser.error(f"give two folders, or some of: {', '.join(PARTS)}")
    if args.against and not (args.against / "updater/abupdate").is_dir():
        parser.error(f"{args.against} is not a checkout of abupdate")
    if args.runs < 1:
        parser.error("--runs must be at least 1")
    return args


def _pairs(args: argparse.Namespace, work: Path, key: Path) -> Iterator[Pair]:
    if not set(args.what) <= set(PARTS):
        old, new = (Path(name).resolve() for name in args.what)
        if old.is_relative_to("/usr") or new.is_relative_to("/usr"):
            raise Error("the tool tree hides /usr", hint="Copy the trees elsewhere.")
        yield f"{old.name} to {new.name}", old, new, list(peers.ALL)
        return
    for part in args.what:
        if part in ("held", "debian"):
            old, new = (trees.debian(args.suite, security=security) for security in (False, True))
            new = trees.with_kernel_of(old, new, work / "held") if part == "held" else new
            title = f"Debian {args.suite}, {'without' if part == 'held' else 'with'} the kernel"
            yield title, old, new, peers.FOR_SYSTEMS
        elif part == "appliance":
            old, new = (trees.appliance(key, security=security) for security in (False, True))
            yield "The appliance, security update", old, new, peers.FOR_SYSTEMS
        elif part == "line":
            old, new = (trees.appliance(key, security=True, extra=extra) for extra in ("", "ci/releases/2"))
            yield "The appliance, one line", old, new, peers.FOR_SYSTEMS
        elif part in apps.KINDS:
            yield from ((*pair, peers.FOR_APPS) for pair in apps.pairs(part))
        for title, make in _ALONE.get(part, {}).items():
            old, new = (make(work / f"{title} {changed}", changed=changed) for changed in (False, True))
            yield title, old, new, []


def _measure(args: argparse.Namespace, work: Path, key: Path) -> None:
    updater, results, charted = Updater(work, key), json.loads(args.results), {}
    for title, old, new, others in json.loads(args.pairs):
        names = [name for name in others if not args.peer or name in args.peer]
        runs = 1 if title in _ALONE["paths"] else args.runs  # a run takes minutes, and memory hardly varies
        with tempfile.TemporaryDirectory(dir=work) as folder:
            results[title] = cases.measure(
                updater, Path(old), Path(new), Path(folder), runs=runs, others=names
            )
        _show(title, results[title])
        if others == peers.FOR_SYSTEMS:
            charted[title] = results[title]
        _save(args, results, charted)  # a later part may fail, after an hour
    if "backups" in args.what:
        with tempfile.TemporaryDirectory(dir=work) as folder:
            results["Backups"] = backups.measure(Path(folder))
        _show("Backups", results["Backups"])
        _save(args, results, charted)
    if "hashes" in args.what:
        results["Hashes"] = {"bytes_a_second": (speeds := hashes.measure())}
        print(
            "## Hashes",
            "",
            *(f"- {name}: {format_size(round(speed))}/s" for name, speed in speeds.items()),
            sep="\n",
        )
        _save(args, results, charted)


def _show(title: str, results: cases.Results) -> None:
    print(f"## {title}", "", *report.table(results), "", sep="\n", flush=True)


def _save(args: argparse.Namespace, results: object, charted: dict[str, cases.Results]) -> None:
    if args.json:
        args.json.write_text(json.dumps(results, indent=1) + "\n")
    if args.chart:
        args.chart.write_text(report.chart(charted))


def main() -> None:
    args = _arguments()
    work, key = cache.folder("bench", "work"), cache.folder("bench") / "key"
    if args.pairs:
        return _measure(args, work, key)
    with cache.locked("bench"):
        if not key.exists():
            keys.generate(key)
        shutil.rmtree(work)
        work.mkdir()
        try:
            results = {}
            for part in filter(args.what.__contains__, _OUTSIDE):
                with tempfile.TemporaryDirectory(dir=work) as folder:
                    results[part] = {"The appliance": _OUTSIDE[part](Path(folder), key, args.runs)}
                _show(part.title(), results[part])
                _save(args, results, {})
            if "verbs" in args.what:
                with tempfile.TemporaryDirectory(dir=work) as folder:
                    timed = verbs.measure(Path(folder), key, args.runs, args.against)
                print("## Verbs", "", *verbs.table(timed), "", sep="\n", flush=True)
                results |= timed
                _save(args, results, {})
            if "downtime" in args.what:
                with tempfile.TemporaryDirectory(dir=work) as folder:
                    results["downtime"] = {
                        name: live.measure(Path(folder), name, args.runs) for name in live.PAGES
                    }
                _show("Downtime", results["downtime"])
                _save(args, results, {})
            if "reports" in args.what:
                with tempfile.TemporaryDirectory(dir=work) as folder:
                    results["reports"] = reports.measure(Path(folder), args.runs)
                _show("Reports", results["reports"])
                _save(args, results, {})
            if "rollouts" in args.what:
                print("## Rollouts", "", *rollouts.measure(), "", sep="\n", flush=True)
            if not (found := list(_pairs(args, work, key))) and not {"hashes", "backups"} & set(args.what):
                return None
            pairs = json.dumps(found, default=str)
            peers.install_hdiffpatch()
            command = tools.ensure(more=[*peers.PACKAGES, *["restic"] * ("backups" in args.what)]).command(
                "python3",
                "-m",
                "benchmark",
                "--pairs",
                pairs,
                "--results",
                json.dumps(results),
                *sys.argv[1:],
            )
            sys.exit(subprocess.run(command).returncode)
        finally:
            shutil.rmtree(work)


try:
    main()
except KeyboardInterrupt:
    sys.exit("bench: interrupted")
except (Error, OSError) as error:
    sys.exit(f"bench: {explain(error)}\n{explain(error).hint}")
