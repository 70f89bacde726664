"""How long the reference appliance takes to build, and to boot into a commit."""

import os
import statistics
import time
from pathlib import Path

from abupdate.process import Argument, run
from abupdate.vm import Machine, prepare_disk
from benchmark import meter
from benchmark.meter import Figures
from benchmark.ours import CHECKOUT


def _seconds(work: Path, *arguments: Argument, **variables: str) -> float:
    """Of this checkout's command line, in a folder without a project."""
    start = time.perf_counter()
    run("env", "--chdir", work, CHECKOUT / "ci/abupdate", *arguments, environment=os.environ | variables)
    return time.perf_counter() - start


def _one_line(work: Path, version: int) -> list[Argument]:
    """The options for a further release."""
    (page := work / "extra/usr/share/hello/index.html").parent.mkdir(parents=True, exist_ok=True)
    page.write_text(f"Hello {version}\n")
    return [f"--version={version}", "--extra-tree", work / "extra", "--no-image"]


def build(work: Path, key: Path, runs: int) -> Figures:
    def seconds(*arguments: Argument) -> float:
        return _seconds(work, *arguments, ABUPDATE_CACHE=str(work / "cache"))

    seconds("--version")  # installs the Python libraries
    first = seconds("build", "--key", key)
    bundle = (work / "mkosi.output/appliance_1.abu").stat().st_size
    again = [seconds("build", "--key", key, *_one_line(work, version)) for version in range(2, 2 + runs)]
    return {"first_build": first, "bundle": bundle, "rebuild": statistics.median(again)}


def boot(work: Path, key: Path, runs: int) -> Figures:
    _seconds(work, "build", "--key", key)
    _seconds(work, "build", "--key", key, *_one_line(work, 2))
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
