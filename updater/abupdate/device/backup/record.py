"""What a device remembers of its backups, and of a restore that is due. `status` reads this."""

import json
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from abupdate import durable
from abupdate.device.record.device import Device
from abupdate.disk.layout import BACKUP_RESTORE
from abupdate.disk.reserve import Reserve

FOLDER = "backup"  # on the data partition
_TOO_OLD = "too-old"  # in there; the script must-restore reads it too


@dataclass
class Record:
    series: str = ""  # names the backups of this data. A factory reset begins another
    time: int | None = None  # of the last good one
    since: int | None = None  # the first attempt
    error: str = ""  # of the last attempt


def folder(device: Device) -> Path:
    return device.data.mount / FOLDER


def load(device: Device) -> Record:
    with suppress(OSError, ValueError, TypeError, AttributeError):
        values = json.loads((folder(device) / "record.json").read_bytes())
        return Record(**{name: values[name] for name in asdict(Record()) if name in values})
    return Record()


def _write(device: Device, name: str, text: str) -> None:
    def write() -> None:
        folder(device).mkdir(0o700, exist_ok=True)
        durable.write(folder(device) / name, text.encode(), private=True)

    device.data.reserve.lend(write)


def save(device: Device, record: Record) -> None:
    if record != load(device):
        _write(device, "record.json", json.dumps({"format": 1, **asdict(record)}))


def overdue_at(device: Device, record: Record) -> int | None:
    """One backup may be missed."""
    return (last := record.time or record.since) and last + 2 * device.config.backup_interval + 3600


@dataclass
class Request:
    """It lies on the state partition. While it does, no boot starts the application."""

    snapshot: str = ""  # the latest, if it is empty
    record: int = 0  # the number under which the initrd is handed the data


def request(device: Device) -> Request | None:
    if not (path := device.state_folder / BACKUP_RESTORE).exists():
        return None
    with suppress(ValueError, KeyError, TypeError):
        values = json.loads(path.read_bytes())
        return Request(str(values["snapshot"]), int(values["record"]))
    return Request()


def set_request(device: Device, wanted: Request | None) -> None:
    path = device.state_folder / BACKUP_RESTORE
    if wanted:
        data = json.dumps({"format": 1, **asdict(wanted)}).encode()
        Reserve(device.state_folder).lend(lambda: durable.write(path, data, private=True))
    else:
        path.unlink(missing_ok=True)
    durable.sync_filesystem(device.state_folder)


def bar(device: Device, version: str, numbers: list[int]) -> None:
    """These deployments are older than the release that wrote the restored data, and never run on it."""
    _write(device, _TOO_OLD, f"{version}\n{' '.join(map(str, numbers))}\n")


def least_version(device: Device) -> str:
    """Empty, unless the running release is too old for the data."""
    with suppress(OSError, ValueError):
        version, *numbers = (folder(device) / _TOO_OLD).read_text().split()
        return version if str(device.running.number) in numbers else ""
    return ""
