"""Replays every crash state of the scenarios named, or of all."""

import argparse
import os
import sys
import tempfile
import traceback
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import shards
from abupdate.signing import keys
from cards import Releases, enter_private_mounts
from crash.scenarios import CASES, record

# Partial states after each flush, at most.
PARTIAL = {"on_esp": 32, "elsewhere": 9}


def replay(strategy, name):
    enter_private_mounts()
    failed = 0
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        sys.stderr = (work / "progress").open("w")
        recording = record(Releases(work, keys.generate(work / "key")), work, strategy, name)
        states = list(recording.log.states(**PARTIAL))
        for state in states:
            try:
                recording.check(state)
            except Exception:
                failed += 1
                print(f"FAILED {strategy} {name} {state}\n{traceback.format_exc(-3)}", flush=True)
    print(
        f"{strategy} {name}: {len(recording.log.parts)} flushes, {len(states)} states, {failed} failed",
        flush=True,
    )
    return len(states), failed


parser = argparse.ArgumentParser("ci/test crash", description=__doc__)
parser.add_argument("names", nargs="*", metavar="NAME")
parser.add_argument(
    "--shard", type=shards.parse, default="1/1", metavar="K/N", help="only the Kth of N parts"
)
parser.add_argument("--collect-only", action="store_true", help="list the scenarios, and replay none")
args = parser.parse_args()
if unknown := set(args.names) - {name for _, name in CASES}:
    parser.error(f"there is no scenario {min(unknown)}")
named = [(strategy, name) for strategy, name in CASES if name in (args.names or [name])]
mine = args.shard.share(dict.fromkeys(named, 1))
cases = [case for case in named if case in mine]
if args.collect_only:
    sys.stdout.writelines(f"{strategy}::{name}\n" for strategy, name in cases)
    sys.exit()

with ProcessPoolExecutor(len(os.sched_getaffinity(0)) + 1) as pool:
    jobs = [pool.submit(replay, *case) for case in cases]
    total, failed = (sum(job.result()[column] for job in jobs) for column in (0, 1))
print(f"{total} crash states, {failed} failed")
sys.exit(bool(failed))
