"""A channel's index: the signed list of the releases that it offers."""

import hashlib
import json
import re
from collections.abc import Collection, Iterable
from dataclasses import asdict, dataclass, field
from typing import Any

from abupdate.errors import Code, Error
from abupdate.release import manifest
from abupdate.release.header import file_name
from abupdate.release.version import check_name
from abupdate.signing import keys
from abupdate.tree import listing

FORMAT = 1
SUFFIX = ".index"
MAX_SIZE = 1024**2
MOST_NOTES = 4000  # characters

_CONTEXT = b"abupdate channel index\0"
_FIRST_LINE = re.compile(rb"abupdate-channel (\d{1,9})\n")
_SIGNATURES = re.compile(rb"(?:[0-9a-f]{64} [0-9a-f]{128}\n){0,16}")


@dataclass
class Delta:
    base: str  # the ID of the release that it starts from
    file: str
    size: int


@dataclass
class Recall:
    serial: int  # of the index that first had it, which tells one recall of a release from the next
    with_data: bool  # as for a rollback: the declared folders go back too


@dataclass
class Release:
    version: str
    id: str
    file: str
    size: int
    deltas: list[Delta] = field(default_factory=list)
    rollout: float = 100.0  # per cent of the devices
    required: bool = False
    withdrawn: bool = False
    # Only for the publisher. None where an older abupdate has written the index.
    flashed: bool | None = None
    traits: dict[str, Any] | None = None
    urgent: bool = False  # no hook, hold, download limit or Automatic= holds it back
    first: list[str] | None = None  # the `ticket` of each device that gets it whatever its share is
    recall: Recall | None = None  # only with `withdrawn`, which is all that an older abupdate sees
    notes: str | None = None  # their SHA-256. Every device fetches the index often, and the notes once
    live: bool | None = None  # only for the publisher: it declares live paths

    def ticket(self, device_id: str) -> str:
        """An index is public, so it does not name devices."""
        return self._lot(device_id)[-8:].hex()

    def _lot(self, device_id: str) -> bytes:
        return hashlib.sha256(f"{self.id} {device_id}".encode()).digest()

    def reaches(self, device_id: str) -> bool:
        """Each release draws its own lots, so that it is not always the same devices that go first."""
        if self.rollout >= 100 or not device_id:
            return self.rollout >= 100
        is_drawn = int.from_bytes(self._lot(device_id)[:6]) < self.rollout / 100 * 2**48
        return is_drawn or bool(self.first and self.ticket(device_id) in self.first)


@dataclass
class Index:
    channel: str
    compatible: str
    serial: int = 0  # rises with every change
    releases: list[Release] = field(default_factory=list)  # the oldest first


def notes_file(digest: str) -> str:
    return f"notes_{digest[:24]}.txt"


def encode(index: Index, signers: Iterable[keys.Signer]) -> bytes:
    def stored(items: list[tuple[str, Any]]) -> dict[str, Any]:
        return {name: v for name, v in items if v is not None and (name, v) != ("urgent", False)}

    body = json.dumps(asdict(index, dict_factory=stored), separators=(",", ":")).encode() + b"\n"
    lines = [f"{key.hex()} {mark.hex()}\n" for key, mark in keys.sign(body, signers, _CONTEXT).items()]
    return f"abupdate-channel {FORMAT}\n{''.join(lines)}".encode() + body


def signers_of(data: bytes) -> set[bytes]:
    """Of an index that `decode` has accepted."""
    return {bytes.fromhex(line[:64].decode()) for line in data.splitlines()[1:-1]}


def decode(name: str, data: bytes, trusted: Collection[bytes] | None, channel: str) -> Index:
    """`data` is the file `name`, which has to be the index of `channel`.

    With `trusted` None, any signer will do: that is for a workstation that only looks.
    """
    if not (first := _FIRST_LINE.match(data)):
        hint = "Check Channel=. A captive portal, or a tool that changes line ends, may be in the way."
        raise Error(f"{name} is not a channel's index", hint=hint, code=Code.BAD_INDEX)
    manifest.check_format(name, int(first[1]), FORMAT)
    lines = _SIGNATURES.match(data, first.end())
    assert lines
    words = [bytes.fromhex(word) for word in lines[0].decode().split()]
    signatures, body = dict(zip(words[::2], words[1::2], strict=True)), data[lines.end() :]
    if not keys.all_valid(body, signatures, _CONTEXT):
        raise Error(
            f"{name} is damaged: a signature does not match", hint="Upload it again.", code=Code.BAD_INDEX
        )
    if trusted is not None:
        keys.check_trusted(name, signatures, trusted, hint="Publish it again, with a trusted key as well.")
    with manifest.decoding(name):
        values = json.loads(body)
        index = Index(
            check_name("channel", values["channel"]),
            check_name("compatible name", values["compatible"]),
            listing.number(values["serial"], 2**53),
            [_release(release) for release in values["releases"]],
        )
    if index.channel != channel:
        hint = "An index cannot be copied or renamed; promote the release with 'abupdate publish'."
        raise Error(
            f"{name} is the index of the channel {index.channel}, not of {channel}",
            hint=hint,
            code=Code.BAD_INDEX,
        )
    return index


def _release(values: dict[str, Any]) -> Release:
    def stored(part: dict[str, Any]) -> tuple[str, int]:
        return file_name(part["file"]), listing.number(part["size"], 2**48)

    return Release(
        check_name("version", values["version"]),
        listing.hashes(values["id"]).hex(),
        *stored(values),
        [Delta(listing.hashes(delta["base"]).hex(), *stored(delta)) for delta in values["deltas"]],
        float(values["rollout"]),
        bool(values["required"]),
        bool(values["withdrawn"]),
        values.get("flashed"),
        values.get("traits"),
        values.get("urgent") is True,
        list(map(str, values.get("first") or ())) or None,
        Recall(listing.number(recall["serial"], 2**53), recall["with_data"] is True)
        if (recall := values.get("recall"))
        else None,
        listing.hashes(notes).hex() if (notes := values.get("notes")) else None,
        values.get("live") is True or None,
    )
