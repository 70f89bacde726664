"""The monthly scrub, and what `status` says of the card's health."""

import json
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from abupdate import durable, log
from abupdate.device.record.device import Device
from abupdate.device.storage import error_counters
from abupdate.disk import btrfs
from abupdate.errors import Error

FORMAT = 1
_FILE = "scrub.json"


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
    if device.state_is_persistent:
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


def save(state: Path, partitions: dict[str, Any], deployments: list[int]) -> None:
    """`deployments` are those that only their bundle can repair."""
    when = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
    _write(state, {"format": FORMAT, "time": when, "partitions": partitions, "damaged": deployments})


def _write(state: Path, values: dict[str, Any]) -> None:
    durable.write(state / _FILE, json.dumps(values).encode(), private=True)
    durable.sync_filesystem(state)


def damaged(device: Device) -> list[int]:
    """The numbers of the deployments that the last scrub has left to be repaired."""
    with log.ignoring(f"reading {_FILE}", OSError, ValueError, AttributeError, TypeError):
        if (path := device.state_folder / _FILE).exists():
            return [int(number) for number in json.loads(path.read_bytes()).get("damaged", [])]
    return []


def note_repaired(device: Device, number: int) -> None:
    others = [other for other in damaged(device) if other != number]
    _write(device.state_folder, {"format": FORMAT, **(last(device) or {}), "damaged": others})


def last(device: Device) -> dict[str, Any] | None:
    with log.ignoring(f"reading {_FILE}", OSError, ValueError, KeyError, TypeError):
        if not (path := device.state_folder / _FILE).exists():
            return None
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
