"""A device's report: a line of JSON, signed with its SSH host key. It seldom changes."""

import hashlib
import json
import re
from dataclasses import asdict, dataclass, field
from typing import Any

from abupdate.signing import keys, ssh

FORMAT = 1
SUFFIX = ".report"
NAME = re.compile(r"[0-9a-f]{32}\.report")
MAX_SIZE = 16 * 1024
MAX_TEXT = 300  # characters
MAX_ITEMS = 16  # in a list or a table
ID_DIGITS = 16  # of a release's ID

_NAMESPACE = b"abupdate-report"
_FIRST_LINE = f"abupdate-report {FORMAT}\n".encode()


@dataclass(frozen=True, slots=True)
class Release:
    version: str
    id: str  # its first ID_DIGITS


@dataclass(frozen=True, slots=True)
class Fallback(Release):
    reason: str
    log: list[str]


@dataclass(frozen=True, slots=True)
class Answer:
    id: str  # the request's
    kind: str
    result: str  # begun, done, refused or failed
    message: str


@dataclass(frozen=True, slots=True, kw_only=True)
class Report:
    counter: int = 0  # rises whenever anything else changes
    device_id: str
    hostname: str = ""
    board: str = ""  # its model
    hardware: str = ""  # a hash that differs between two boards, even with copies of one card
    compatible: str
    channel: str = ""  # its name
    abupdate: str = ""  # the updater's version
    running: Release
    default: Release
    staged: Release | None = None
    trial: Release | None = None  # from just before the reboot into it, until it is committed or rejected
    booted: Release | None = None  # only if a live update has replaced it since
    live: str = ""  # whether the staged release is live, and if not, why; empty if none declares live paths
    rejected: list[str] = field(default_factory=list)  # the IDs of the latest
    fallback: Fallback | None = None
    health: str = ""  # as `status` has it; empty with --disk
    problems: list[str] = field(default_factory=list)  # why it is unhealthy, and `status`'s warnings
    waiting: str = ""  # why an update waits
    error: str = ""  # why the last attempt to update has failed
    serial: int = 0  # of the last index that it has seen
    free: dict[str, int] = field(default_factory=dict)  # per cent of each partition, in coarse steps
    disk_errors: int = 0
    backed_up: int = 0  # when the last good backup was taken, by the device's clock
    backup_overdue: int = 0  # from when on the next one is
    backup_error: str = ""
    held_back: bool = False  # the application waits for a restore, so `health` says nothing of the release
    asks_every: int = 0  # seconds between its looks for requests; 0 if it takes none
    answers: list[Answer] = field(default_factory=list)  # to the last requests
    fields: dict[str, str] = field(default_factory=dict)  # the application's


def name_for(public: bytes) -> str:
    return hashlib.sha256(public).hexdigest()[:32] + SUFFIX


def encode(report: Report, key: keys.Signer) -> bytes:
    values = {name: value for name, value in asdict(report).items() if value}
    body = _FIRST_LINE + json.dumps(values, separators=(",", ":"), ensure_ascii=False).encode() + b"\n"
    return body + ssh.sign(body, key, _NAMESPACE)


def decode(name: str, data: bytes) -> tuple[bytes, Report]:
    """Returns the signer's raw public key too. Raises ValueError, whose text holds nothing from `data`."""
    if len(data) > MAX_SIZE:
        raise ValueError("it is too large")
    if not data.startswith(_FIRST_LINE):
        is_newer = re.match(rb"abupdate-report \d+\n", data)
        raise ValueError("it needs a newer abupdate" if is_newer else "it is no report")
    end = data.find(b"\n", len(_FIRST_LINE)) + 1
    public = ssh.signer_of(data[:end], data[end:], _NAMESPACE)
    if name != name_for(public):
        raise ValueError("it is signed by another key than its name says")
    try:
        return public, from_values(json.loads(data[len(_FIRST_LINE) : end]))
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise ValueError("its content is not valid") from None


def _text(value: object) -> str:
    if not isinstance(value, str) or len(value) > MAX_TEXT:
        raise ValueError
    value.encode()  # half of a surrogate pair could not be written anywhere
    return value


def _number(value: object) -> int:
    if type(value) is not int or not 0 <= value < 2**53:
        raise ValueError
    return value


def _few(items: Any, kind: type) -> Any:
    if not isinstance(items, kind) or len(items) > MAX_ITEMS:  # type: ignore[arg-type]
        raise ValueError
    return items


def _release(values: dict[str, Any]) -> Release:
    return Release(_text(values["version"]), _text(values["id"]))


def _texts(items: object) -> list[str]:
    return list(map(_text, _few(items, list)))


def _fallback(values: dict[str, Any]) -> Fallback:
    return Fallback(
        _text(values["version"]), _text(values["id"]), _text(values["reason"]), _texts(values["log"])
    )


def from_values(values: dict[str, Any]) -> Report:
    """Fields that a later abupdate has added are left out."""
    get = values.get
    return Report(
        counter=_number(get("counter", 0)),
        device_id=_text(get("device_id", "")),
        hostname=_text(get("hostname", "")),
        board=_text(get("board", "")),
        hardware=_text(get("hardware", "")),
        compatible=_text(values["compatible"]),
        channel=_text(get("channel", "")),
        abupdate=_text(get("abupdate", "")),
        running=_release(values["running"]),
        default=_release(values["default"]),
        staged=_release(values["staged"]) if get("staged") else None,
        trial=_release(values["trial"]) if get("trial") else None,
        booted=_release(values["booted"]) if get("booted") else None,
        live=_text(get("live", "")),
        rejected=_texts(get("rejected", [])),
        fallback=_fallback(values["fallback"]) if get("fallback") else None,
        health=_text(get("health", "")),
        problems=_texts(get("problems", [])),
        waiting=_text(get("waiting", "")),
        error=_text(get("error", "")),
        serial=_number(get("serial", 0)),
        free={_text(name): _number(share) for name, share in _few(get("free", {}), dict).items()},
        disk_errors=_number(get("disk_errors", 0)),
        backed_up=_number(get("backed_up", 0)),
        backup_overdue=_number(get("backup_overdue", 0)),
        backup_error=_text(get("backup_error", "")),
        held_back=get("held_back") is True,
        asks_every=_number(get("asks_every", 0)),
        answers=[
            Answer(*(_text(one[name]) for name in Answer.__slots__)) for one in _few(get("answers", []), list)
        ],
        fields={_text(name): _text(text) for name, text in _few(get("fields", {}), dict).items()},
    )
