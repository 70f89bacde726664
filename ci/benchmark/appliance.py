"""This checkout beside abupdate's first release: how long each takes to build, and to boot into a commit."""

import os
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from abupdate import progress
from abupdate.process import Argument, run
from abupdate.vm import Machine, prepare_disk
from benchmark import meter
from benchmark.meter import Figures
from benchmark.ours import CHECKOUT

FIRST, TODAY = "The first release", "This checkout"
_COMMIT = "60992b0872374ebeb06a4f918e53c58e8c469706"


def compare(
    measure: Callable[[Path, Path, Path, int], Figures], work: Path, key: Path, runs: int
) -> dict[str, Figures]:
    results = {}
    with tempfile.TemporaryDirectory(dir=work) as first:
        archive = run("git", "-c", "safe.directory=*", "-C", CHECKOUT, "archive", _COMMIT).stdout
        run("tar", "--extract", "--directory", first, stdin=archive)
        for name, checkout in ((FIRST, Path(first)), (TODAY, CHECKOUT)):
            progress.say(f"Measuring {name.lower()}")
            with tempfile.TemporaryDirectory(dir=work) as folder:
                results[name] = measure(checkout, Path(folder), key, runs)
    return results


def _seconds(checkout: Path, work: Path, *arguments: Argument, **variables: str) -> float:
    """Of a checkout's command line, in a folder without a project."""
    start = time.perf_counter()
    run("env", "--chdir", work, checkout / "ci/abupdate", *arguments, environment=os.environ | variables)
    return time.perf_counter() - start


def _one_line(work: Path, version: int) -> list[Argument]:
    """The options for a further release."""
    (page := work / "extra/usr/share/hello/index.html").parent.mkdir(parents=True, exist_ok=True)
    page.write_text(f"Hello {version}\n")
    return [f"--version={version}", "--extra-tree", work / "extra", "--no-image"]


def build(checkout: Path, work: Path, key: Path, runs: int) -> Figures:
    def seconds(*arguments: Argument) -> float:
        return _seconds(checkout, work, *arguments, ABUPDATE_CACHE=str(work / "cache"))

    seconds("--version")  # installs the Python libraries
    first = seconds("build", "--key", key)
    bundle = (work / "mkosi.output/appliance_1.abu").stat().st_size
    again = [seconds("build", "--key", key, *_one_line(work, version)) for version in range(2, 2 + runs)]
    return {"first_build": first, "bundle": bundle, "rebuild": statistics.median(again)}


def boot(checkout: Path, work: Path, key: Path, runs: int) -> Figures:
    _seconds(checkout, work, "build", "--key", key)
    _seconds(checkout, work, "build", "--key", key, *_one_line(work, 2))
    with Machine(
        prepare_disk(work / "mkosi.output/appliance_1.img", work / "new.img"), work / "first"
    ) as device:
        device.boot()
        device.apply(work / "mkosi.output/appliance_2.abu")
        device.reboot(settle=False)
        armed = device.export(work / "armed.img")

    def trial(number: int) -> Figures:
        with Machine(armed, work / str(number)) as device:
            start = time.perf_counter()
            device.boot()
            seconds = time.perf_counter() - start
            device.expect_release("2")
        return {"commit": seconds}

    return meter.median([trial(number) for number in range(runs)])
