"""What each local change covered when it was made. Without that, a later change below it would go unseen."""

import json
from pathlib import Path
from typing import Any

from abupdate import durable, log
from abupdate.device.record.device import Device

FORMAT = 1
ORIGINS = "origins.json"
SHIPPED = "shipped.json"  # the paths in /etc of the release that has last run


def load(file: Path) -> dict[str, Any]:
    """These files only add detail, so one that cannot be read counts as empty."""
    with log.ignoring(f"reading {file.name}", OSError, ValueError, KeyError, TypeError):
        if file.exists():
            values: dict[str, Any] = json.loads(file.read_bytes())
            if values["format"] == FORMAT and isinstance(values["paths"], dict):
                return values
    return {"format": FORMAT, "paths": {}}


def save(file: Path, values: dict[str, Any]) -> None:
    if values != load(file):
        durable.write(file, json.dumps(values).encode())


def note_release(device: Device) -> None:
    """Runs early in each boot. A change without an origin was made under the release that ran before."""
    running = device.running
    changes = device.data.etc_changes(running.number)
    record = load(changes / ORIGINS)
    if record.get("install") == running.number:
        return
    from abupdate.device.etc import layers  # only now, since most boots need not

    known, paths = record["paths"], {}
    earlier = device.deployment(record.get("install", 0))
    for cover in layers.covers(changes / "upper", device.tree(running) / "etc"):
        if (name := str(cover.path)) in known:
            paths[name] = known[name]
        elif earlier:
            paths[name] = layers.fingerprint(device.tree(earlier) / "etc", cover)
    shipped = layers.listing(device.tree(running) / "etc")
    save(changes / SHIPPED, {"format": FORMAT, "install": running.number, "paths": shipped})
    save(changes / ORIGINS, {**record, "install": running.number, "paths": paths})
