"""What a command costs: time, memory, and the bytes that reach a disk."""

import resource
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from abupdate.process import Argument, run

Figures = dict[str, float]


def timed(*command: Argument) -> tuple[float, int]:
    """Seconds, and the peak resident memory of the largest process."""
    with tempfile.NamedTemporaryFile("r") as report:
        start = time.perf_counter()
        # Through GNU time, since a child of this process would start with all of its memory.
        run("time", "--format=%M", f"--output={report.name}", *command)
        return time.perf_counter() - start, int(report.read()) * 1024


def cpu_of_children() -> float:
    """The seconds that all programs which have ended have used so far."""
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    return used.ru_utime + used.ru_stime


def traffic(device: Path) -> tuple[int, int]:
    """The bytes read from and written to a block device so far."""
    fields = Path("/sys/class/block", device.resolve().name, "stat").read_text().split()
    return int(fields[2]) * 512, int(fields[6]) * 512


@contextmanager
def copy_of(image: Path) -> Iterator[Path]:
    """So that each run starts from the same disk."""
    copy = image.with_suffix(".copy")
    run("cp", "--sparse=always", image, copy)
    run("sync", copy)
    try:
        yield copy
    finally:
        copy.unlink()


def median(runs: list[Figures]) -> Figures:
    return {name: sorted(run[name] for run in runs)[len(runs) // 2] for name in runs[0]}
