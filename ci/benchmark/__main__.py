"""Measures abupdate beside ostree, casync, xdelta3 and btrfs send, and prints Markdown."""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from abupdate.errors import Error, explain
from abupdate.host import cache, tools
from abupdate.progress import format_size
from abupdate.signing import keys
from benchmark import cases, hashes, peers, report, trees
from benchmark.ours import Updater

PARTS = {
    "debian": "today's security update of plain Debian, without and with the kernel",
    "appliance": "the same update of the reference appliance, and a change to one line of its app",
    "limits": "abupdate alone, with ten times the files and with a file of 2 GB",
    "hashes": "the speed of the candidate hashes",
}

Pair = tuple[str, Path, Path, bool]  # a title, two trees, and whether the peers run too


def _arguments() -> argparse.Namespace:
    epilog = "parts:\n" + "\n".join(f"  {name:11}{summary}" for name, summary in PARTS.items())
    parser = argparse.ArgumentParser(
        prog="ci/bench", description=__doc__, epilog=epilog, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument(
        "what", nargs="*", metavar="PART | OLD NEW", help="parts, or any two trees; default: all parts"
    )
    parser.add_argument(
        "--suite", default=tools.SUITE, choices=[tools.SUITE, "bookworm"], help="of the part 'debian'"
    )
    parser.add_argument(
        "--runs", type=int, default=3, metavar="N", help="take the median of so many; default: 3"
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures to this file")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="also draw them, in SVG")
    parser.add_argument("--pairs", help=argparse.SUPPRESS)  # for the second half, in the tool tree
    args = parser.parse_args()
    args.what = args.what or list(PARTS)
    if not set(args.what) <= set(PARTS) and (len(args.what) != 2 or not all(map(os.path.isdir, args.what))):
        parser.error(f"give two folders, or some of: {', '.join(PARTS)}")
    if args.runs < 1:
        parser.error("--runs must be at least 1")
    return args


def _pairs(args: argparse.Namespace, work: Path, key: Path) -> Iterator[Pair]:
    if not set(args.what) <= set(PARTS):
        old, new = (Path(name).resolve() for name in args.what)
        if old.is_relative_to("/usr") or new.is_relative_to("/usr"):
            raise Error("the tool tree hides /usr", hint="Copy the trees elsewhere.")
        yield f"{old.name} to {new.name}", old, new, True
        return
    if "debian" in args.what:
        old, new = (trees.debian(args.suite, security=security) for security in (False, True))
        yield (
            f"Debian {args.suite}, without the kernel",
            old,
            trees.with_kernel_of(old, new, work / "held"),
            True,
        )
        yield f"Debian {args.suite}, with the kernel", old, new, True
    if "appliance" in args.what:
        old, new = (trees.appliance(key, security=security) for security in (False, True))
        yield "The appliance, security update", old, new, True
        yield "The appliance, one line", new, trees.appliance(key, security=True, extra="ci/releases/2"), True
    if "limits" in args.what:
        for title, make in (("Ten times the files", trees.many_files), ("A file of 2 GB", trees.large_file)):
            old, new = (
                make(work / f"{make.__name__}-{changed}", changed=changed) for changed in (False, True)
            )
            yield title, old, new, False


def _measure(args: argparse.Namespace, work: Path, key: Path) -> None:
    updater, results, charted = Updater(work, key), {}, {}
    for title, old, new, with_peers in json.loads(args.pairs):
        with tempfile.TemporaryDirectory(dir=work) as folder:
            results[title] = cases.measure(
                updater, Path(old), Path(new), Path(folder), runs=args.runs, with_peers=with_peers
            )
        print(f"## {title}", "", *report.table(results[title]), "", sep="\n", flush=True)
        if with_peers:
            charted[title] = results[title]
        _save(args, results, charted)  # a later part may fail, after an hour
    if "hashes" in args.what:
        results["Hashes"] = {"bytes_a_second": (speeds := hashes.measure())}
        print(
            "## Hashes",
            "",
            *(f"- {name}: {format_size(round(speed))}/s" for name, speed in speeds.items()),
            sep="\n",
        )
        _save(args, results, charted)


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
            pairs = json.dumps(list(_pairs(args, work, key)), default=str)
            command = tools.ensure(more=peers.PACKAGES).command(
                "python3", "-m", "benchmark", "--pairs", pairs, *sys.argv[1:]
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
