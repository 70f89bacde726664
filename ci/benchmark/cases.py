"""The measurements of one pair of trees. They run in the benchmark's tool tree."""

import tempfile
from pathlib import Path

from abupdate import progress
from benchmark import meter, peers, trees
from benchmark.meter import Figures
from benchmark.ours import Updater

Results = dict[str, Figures]  # by tool

DELTA, RANGE = "abupdate, delta", "abupdate, by Range"


def measure(updater: Updater, old: Path, new: Path, work: Path, *, runs: int, others: list[str]) -> Results:
    old, new = (
        trees.as_release(tree, work / name, updater.key) for name, tree in (("old", old), ("new", new))
    )
    card, full, delta = work / "card.img", work / "2.abu", work / "1-2.abu"
    updater.flash(old, updater.bundle(old, "1", work / "1.abu"), card)
    release = updater.bundle(new, "2", full)

    progress.say("Measuring abupdate")
    making, _ = meter.timed(updater.program, "delta", work / "1.abu", full, "-o", delta, "--key", updater.key)
    results = {}
    for name, bundle in ((DELTA, delta), (RANGE, full)):
        applied = meter.median([updater.apply(card, bundle, None if run else release) for run in range(runs)])
        results[name] = {**applied, "extract_memory": updater.extract(bundle, old)["memory"]}
    results[DELTA] |= {"making": making, **updater.status(card)}
    results["The whole release"] = {
        "download": full.stat().st_size,
        "written": sum(e.size for e in release.entries),
    }

    for name in others:
        progress.say(f"Measuring {name}")
        with tempfile.TemporaryDirectory(dir=work) as folder:
            results[name] = peers.ALL[name](old, new, Path(folder), runs)
    return results
