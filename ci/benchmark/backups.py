"""What restic costs with a device's settings, from Btrfs snapshots into a folder."""

import os
import random
import sqlite3
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from abupdate.device.backup.repository import SETTINGS
from abupdate.disk import btrfs
from abupdate.process import Argument, run
from benchmark import meter, peers
from benchmark.cases import Results
from benchmark.meter import Figures

_ROW = 100  # bytes, about
_DAY = 86400  # a reading each second


def _record(database: Path, rows: int) -> None:
    def readings() -> Iterator[tuple[float, ...]]:
        rng = random.Random(rows)
        return (tuple(round(rng.gauss(20, 5), 2) for _ in range(10)) for _ in range(rows))

    with closing(sqlite3.connect(database)) as connection, connection:
        connection.execute(f"CREATE TABLE IF NOT EXISTS readings ({', '.join('abcdefghij')})")
        connection.executemany(f"INSERT INTO readings VALUES ({', '.join('?' * 10)})", readings())


def _size(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def _cases(top: Path, store: Path, size: int) -> Iterator[tuple[str, Figures]]:
    variables = {
        **SETTINGS,
        "RESTIC_PASSWORD": "none",
        "RESTIC_REPOSITORY": store,
        "RESTIC_CACHE_DIR": top / "cache",
    }

    def restic(*arguments: Argument, folder: Path = top) -> Figures:
        before, settings = _size(store), (f"{name}={value}" for name, value in variables.items())
        seconds, memory = meter.timed("env", "--chdir", folder, *settings, "restic", *arguments)
        return {"seconds": seconds, "memory": memory, "sent": _size(store) - before}

    def back_up() -> Figures:
        btrfs.snapshot(top / "live", top / "snapshot")
        figures = restic("backup", "--no-scan", "--group-by=host", "app", folder=top / "snapshot")
        btrfs.remove(top / "snapshot")
        return figures

    btrfs.create(top / "live")
    for number in range(2000):
        (folder := top / "live/app" / str(number % 100)).mkdir(parents=True, exist_ok=True)
        (folder / str(number)).write_bytes(os.urandom(500))
    _record(database := top / "live/app/readings.db", size // _ROW)
    restic("init")
    yield "the first backup", back_up()
    yield "nothing has changed", back_up()
    _record(database, _DAY)
    yield "a day's readings", back_up()
    figures = restic("restore", "--no-lock", "latest", "--target", top / "restored")
    run("cmp", database, top / "restored/app/readings.db")
    yield "the restore", {name: figures[name] for name in ("seconds", "memory")}


def measure(work: Path) -> Results:
    results: Results = {}
    for title, size in (("100 MB", 10**8), ("1 GB", 10**9)):
        with peers.mounted_btrfs(image := work / "data.img") as (top, _):
            results |= {f"{title}, {case}": figures for case, figures in _cases(top, work / title, size)}
        image.unlink()
    return results
