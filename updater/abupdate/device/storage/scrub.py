"""The monthly scrub, and what `status` says of the card's health."""

import json
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from abupdate import durable, log
from abupdate.device import attach
from abupdate.device.model import Device
from abupdate.device.storage import btrfs, error_counters
from abupdate.device.thisboot import ThisBoot
from abupdate.errors import Error

FORMAT = 1
_FILE = "scrub.json"


def scrub_all(boot: ThisBoot) -> None:
    # An update waits for the system partitions, since it may add and remove devices, but not for the data.
    with attach.running(boot, write=True, wait=True) as device:
        results = scrub_systems(device)
    results |= {name: scrub(mount, repair=True) for name, mount in other_mounts(device)}
    save(device.state_folder, results)


def scrub_systems(device: Device) -> dict[str, Any]:
    """Under the seed strategy, the fallback is a filesystem of its own."""
    results = {}
    for name, deployment in {deployment.partition: deployment for deployment in device.committed}.items():
        try:
            results[name] = scrub(device.strategy.folder(deployment), repair=False)
        except Error as error:
            log.ignored(f"scrubbing {name}", error)
            results[name] = {"finished": False, "errors": 0, "repaired": 0}
    return results


def other_mounts(device: Device) -> Iterator[tuple[str, Path]]:
    if not device.boot or "state" not in device.boot.warnings():
        yield "state", device.state_folder
    if device.data.persistent:
        yield "data", device.data.mount


def scrub(mount: Path, *, repair: bool) -> dict[str, Any]:
    """With `repair`, a bad block is rewritten from its second copy, if it has one."""
    result = btrfs.scrub(mount, repair=repair)
    counts = dict(re.findall(r"(\w+): (\d+)$", result.stdout.decode(errors="replace"), re.M))
    errors = sum(int(counts.get(f"{kind}_errors", 0)) for kind in ("read", "csum", "verify", "super"))
    return {
        "finished": result.returncode in (0, 3),  # 3 is for errors that were not repaired
        "errors": errors,
        "repaired": int(counts.get("corrected_errors", 0)),
    }


def save(state: Path, partitions: dict[str, Any]) -> None:
    when = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
    durable.write(
        state / _FILE, json.dumps({"format": FORMAT, "time": when, "partitions": partitions}).encode()
    )
    durable.sync_filesystem(state)


def last(device: Device) -> dict[str, Any] | None:
    if not (path := device.state_folder / _FILE).exists():
        return None
    with log.ignoring(f"reading {_FILE}", OSError, ValueError, KeyError, TypeError):
        values = json.loads(path.read_bytes())
        if values["format"] == FORMAT:
            return {"time": values["time"], "partitions": dict(values["partitions"])}
    return None


def counters(device: Device) -> dict[str, dict[str, int]]:
    running = device.running
    found = {}
    for name, mount in ((running.partition, device.strategy.folder(running)), *other_mounts(device)):
        with log.ignoring(f"reading the error counters of {name}", OSError):
            found[name] = error_counters.error_counters(mount)
    return found


def doubts_system(device: Device) -> bool:
    """Whether Btrfs has ever met a bad block on the running release's partition."""
    partition = device.running.partition
    scrubbed = (last(device) or {"partitions": {}})["partitions"].get(partition, {})
    return bool(scrubbed.get("errors")) or bool(counters(device).get(partition, {}).get("corruption"))
