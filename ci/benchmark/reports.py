"""`abupdate fleet` and `request` on a folder with 100,000 signed reports, and a ledger of as many keys."""

import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from abupdate.errors import Error
from abupdate.release import report
from abupdate.signing import keys, ssh
from benchmark.meter import Figures, median

DEVICES = 100_000
_OLD, _NEW = report.Release("1.4", "a" * 16), report.Release("1.5", "b" * 16)
_LOG = [
    f"[   3{line}.0] app[452]: cannot open /usr/share/app/part-{line}: No such file" for line in range(10)
]


def _send(folder: Path, number: int, counter: int) -> dict[str, str]:
    """One device in a hundred has fallen back, and sends a log. Returns its record for the ledger."""
    seed, name = hashlib.sha256(str(number).encode()).digest(), f"shop-{number}"
    key = Ed25519PrivateKey.from_private_bytes(seed)
    facts = report.Report(
        counter=counter,
        device_id=name,
        hostname=name,
        board="Raspberry Pi 4 Model B Rev 1.4",
        hardware=seed[:8].hex(),
        compatible="kiosk",
        channel="stable",
        abupdate="0.3.0",
        running=_OLD,
        default=_OLD,
        staged=_NEW if counter % 2 else None,
        fallback=report.Fallback(_NEW.version, _NEW.id, "the check app failed", _LOG)
        if number % 100 == 1
        else None,
        health="passed",
        serial=1_700_000_000,
        free={"esp": 70, "system": 50, "data": 80, "state": 90},
    )
    (folder / report.name_for(keys.public_of(key))).write_bytes(report.encode(facts, key))
    record = {"device_id": name, "hostname": name, "card": seed[:18].hex(), "machine_id": seed[:16].hex()}
    return record | {"ssh_host_key": ssh.public_line(keys.public_of(key))}


def _timed(work: Path, expected: str, *arguments: str) -> Figures:
    command = [sys.executable, "-m", "abupdate", *arguments, "--reports", "reports", "--ledger", "ledger"]
    environment, start = {**os.environ, "XDG_CACHE_HOME": str(work / "cache")}, time.perf_counter()
    with (work / "shown").open("w+") as shown:
        # A child's peak memory starts at its parent's, so this process keeps nothing large.
        with subprocess.Popen(command, cwd=work, env=environment, stdout=shown) as child:
            _, status, used = os.wait4(child.pid, 0)
        seconds = time.perf_counter() - start
        shown.seek(0)
        if status or not re.search(expected, shown.read(200)):
            raise Error(f"abupdate {arguments[0]} has not done its work")
    return {"seconds": seconds, "cpu": used.ru_utime + used.ru_stime, "memory": used.ru_maxrss * 1024}


def _read(work: Path, *options: str) -> Figures:
    return _timed(work, rf'^{DEVICES} devices|"total": {DEVICES},', "fleet", *options)


def _ask(work: Path, count: int) -> Figures:
    names = ",".join(f"shop-{number}" for number in range(count))
    return _timed(work, "^shop-0: waiting", "request", names, "logs", "--to=site", "--key=support.key")


def measure(work: Path, runs: int) -> dict[str, Figures]:
    (folder := work / "reports").mkdir()
    with (work / "ledger").open("w") as ledger:
        ledger.writelines(json.dumps(_send(folder, number, 0)) + "\n" for number in range(DEVICES))
    keys.generate(work / "support.key")
    (work / "site").mkdir()
    (work / "site/stable.index").touch()
    first, later, as_json = [], [], []
    for counter in range(1, runs + 1):
        shutil.rmtree(work / "cache", ignore_errors=True)
        first.append(_read(work))
        for number in range(0, DEVICES, 100):
            _send(folder, number, counter)
        later.append(_read(work))
        as_json.append(_read(work, "--json"))
    return {
        "The first read": median(first),
        "A later one, with 1% changed": median(later),
        "A later one with --json": median(as_json),
        "A request to one device": median([_ask(work, 1) for _ in range(runs)]),
        "A request to 1,000": median([_ask(work, 1000) for _ in range(runs)]),
    }
