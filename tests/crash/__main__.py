"""ci/test crash [NAME...]: replays every crash state of these scenarios, or of all."""

import os
import sys
import tempfile
import traceback
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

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


if unknown := set(sys.argv[1:]) - {name for _, name in CASES}:
    sys.exit(f"there is no scenario {min(unknown)}")
with ProcessPoolExecutor(len(os.sched_getaffinity(0)) + 1) as pool:
    jobs = [
        pool.submit(replay, strategy, name) for strategy, name in CASES if name in (sys.argv[1:] or [name])
    ]
    total, failed = map(sum, zip(*(job.result() for job in jobs), strict=True))
print(f"{total} crash states, {failed} failed")
sys.exit(bool(failed))
