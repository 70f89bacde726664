"""`abupdate fleet` on a folder with 100,000 signed reports, and a ledger of as many keys."""

import hashlib
import json
import os
import shutil
import sys
import time
from pathlib import Path

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from abupdate.process import run
from abupdate.release import report
from abupdate.signing import keys, ssh
from benchmark.meter import Figures, median

DEVICES = 100_000
_OLD, _NEW = report.Release("1.4", "a" * 16), report.Release("1.5", "b" * 16)
_LOG = [f"[   3{line}.0] app[452]: cannot open /usr/share/app/part-{line}: No such file" for line in range(10)]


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
        fallback=report.Fallback(_NEW.version, _NEW.id, "the check app failed", _LOG) if number % 100 == 1 else None,
        health="passed",
        serial=1_700_000_000,
        free={"esp": 70, "system": 50, "data": 80, "state": 90},
    )
    (folder / report.name_for(keys.public_of(key))).write_bytes(report.encode(facts, key))
    record = {"device_id": name, "hostname": name, "card": seed[:18].hex(), "machine_id": seed[:16].hex()}
    return record | {"ssh_host_key": ssh.public_line(keys.public_of(key))}


def _read(work: Path, *options: str) -> Figures:
    command = [sys.executable, "-m", "abupdate", "fleet", "--reports", "reports", "--ledger", "ledger"]
    start = time.perf_counter()
    shown = run(
        *("env", f"--chdir={work}", f"XDG_CACHE_HOME={work}/cache"),
        *("time", "--format=%U %S %M", "--output=used", *command, *options),
        environment=os.environ,
    ).stdout
    seconds = time.perf_counter() - start
    total = json.loads(shown)["total"] if "--json" in options else int(shown.split()[0])
    assert total == DEVICES
    user, system, memory = map(float, (work / "used").read_text().split())
    return {"seconds": seconds, "cpu": user + system, "memory": memory * 1024}


def measure(work: Path, runs: int) -> dict[str, Figures]:
    (folder := work / "reports").mkdir()
    with (work / "ledger").open("w") as ledger:
        ledger.writelines(json.dumps(_send(folder, number, 0)) + "\n" for number in range(DEVICES))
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
    }
