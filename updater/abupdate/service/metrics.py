"""The device's status, for node_exporter's textfile collector."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from abupdate import progress
from abupdate.device.record.device import Device
from abupdate.errors import Error, explain
from abupdate.service.status import status

_Samples = list[tuple[dict[str, str], int]]


def _families(data: dict[str, Any]) -> Iterator[tuple[str, str, _Samples]]:
    def plain(value: int) -> _Samples:
        return [({}, int(value))]

    check, scrub = data["last_check"], data["scrub"] or {"partitions": {}}
    labels = {name: data[name] for name in ("running", "default", "next_boot", "compatible", "strategy")}
    yield "info", "The releases and the kind of this device.", [(labels, 1)]
    yield "healthy", "Whether this boot has passed its health checks.", plain(data["health"] == "passed")
    yield "reboot_needed", "Whether another release starts next.", plain(data["result"] == "reboot-needed")
    yield (
        "trial_try",
        "The number of the open trial's try, or 0.",
        plain(data["trial"]["try"] if data["trial"] else 0),
    )
    is_live = bool(data["live"] and data["live"]["possible"])
    yield "staged_is_live", "Whether the staged release can start without a reboot.", plain(is_live)
    yield (
        "booted_info",
        "The release that was booted, before any live update.",
        [({"version": data["booted"]}, 1)],
    )
    yield "fallen_back", "Whether a release was left since the last commit.", plain(bool(data["fallback"]))
    yield "rejected_releases", "Releases that need --retry.", plain(len(data["rejected"]))
    yield "set_aside", "Items that fallbacks have set aside.", plain(len(data["set_aside"]))
    yield "warnings", "Warnings about this boot.", plain(len(data["warnings"]))
    if check:
        yield "last_check_timestamp_seconds", "When the server was last asked.", plain(check["time"])
        yield "last_check_success", "Whether that ended without an error.", plain(check["result"] != "error")
    if backup := data["backup"]:
        yield (
            "backup_timestamp_seconds",
            "When the last good backup was taken, or 0.",
            plain(backup["time"] or 0),
        )
        yield "backup_success", "Whether the last attempt ended without an error.", plain(not backup["error"])
    available = bool(check) and check["result"] == "update-available"
    yield "update_available", "Whether the last check found a release, and left it.", plain(available)
    found = [({"partition": name}, result["errors"]) for name, result in scrub["partitions"].items()]
    yield "scrub_errors", "Errors that the last scrub found.", found
    counters = [
        ({"partition": name, "kind": kind}, count)
        for name, counts in data["disk_errors"].items()
        for kind, count in counts.items()
    ]
    yield "disk_errors", "The error counters of Btrfs.", counters


def _lines(data: dict[str, Any]) -> Iterator[str]:
    for name, meaning, samples in _families(data):
        if samples:
            yield f"# HELP abupdate_{name} {meaning}\n# TYPE abupdate_{name} gauge\n"
        for labels, value in samples:
            pairs = ",".join(f'{label}="{_escaped(text)}"' for label, text in labels.items())
            yield f"abupdate_{name}{f'{{{pairs}}}' if pairs else ''} {value}\n"


def _escaped(text: str) -> str:
    return text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")


def write(device: Device) -> None:
    """It never fails, since the real work is done by now."""
    try:
        if not device.boot or not device.config.metrics_file:
            return
        path, text = device.path(device.config.metrics_file), "".join(_lines(status(device)))
        with suppress(FileNotFoundError):
            if path.read_text(errors="replace") == text:
                return
        path.parent.mkdir(0o755, parents=True, exist_ok=True)
        draft = path.with_name(f".{path.name}.part")
        draft.write_text(text)
        draft.chmod(0o644)
        draft.rename(path)
    except (Error, OSError) as error:
        progress.warn(f"the metrics are not written: {explain(error)}")
