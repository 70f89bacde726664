"""Which keys have a vote: those in the factory's ledgers, and those that the maker has accepted."""

import binascii
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from abupdate import durable, parsing
from abupdate.errors import Code, Error
from abupdate.signing import ssh

DEFAULT_FILE = Path("fleet-keys.txt")

_HEADER = (
    "# Whose reports count in rollouts, beside the ledgers' devices. 'abupdate fleet' writes this file.\n"
)
_LINE = re.compile(r"(accept|retire)\s+(\S+)\s+(ssh-ed25519\s+\S+)", re.I)
_KEY_START = b"\0\0\0\x0bssh-ed25519\0\0\0\x20"
_SPACE = re.compile(r"\s*")

Keys = dict[bytes, str]  # the device ID of each raw public key


@dataclass
class Roll:
    enrolled: Keys = field(default_factory=dict)
    retired: Keys = field(default_factory=dict)


def _key(line: str) -> bytes:
    kind, encoded = line.split()[:2]
    blob = binascii.a2b_base64(encoded, strict_mode=True)
    if kind.lower() != "ssh-ed25519" or blob[:-32] != _KEY_START:
        raise ValueError
    return blob[-32:]


def _provisioned(path: Path) -> Iterator[tuple[bytes, str, bool]]:
    """Each key and ID, and whether it replaces the earlier. `provision --json` gives a record many lines."""
    text, decoder, at = "\n".join(parsing.all_lines(path.read_bytes(), path)), json.JSONDecoder(), 0
    while (space := _SPACE.match(text, at)) and (at := space.end()) < len(text):
        try:
            record, end = decoder.raw_decode(text, at)
            if record.get("result") != "error":  # a station's log has the cards that failed too
                if not record["device_id"].strip():
                    raise ValueError
                yield _key(record["ssh_host_key"]), record["device_id"], bool(record.get("replaces"))
        except (ValueError, KeyError, AttributeError, RecursionError):
            number = text.count("\n", 0, at) + 1
            raise Error(
                f"{path}, line {number}: this is no record of a provisioned card",
                hint="--ledger takes SHEET.csv.provisioned, or what 'provision --json' prints. "
                "For the sheet itself, use --sheet.",
                code=Code.INVALID_ARGUMENT,
            ) from None
        at = end


def _entries(lines: Sequence[str], path: Path) -> Iterator[tuple[int, str, bytes, str]]:
    """The number, the verb, the key and the device ID of each line."""
    for number, line in parsing.without_comments(lines):
        try:
            if not (match := _LINE.fullmatch(line)):
                raise ValueError
            yield number, match[1].lower(), _key(match[3]), parsing.unquoted(match[2])
        except ValueError:
            raise Error(
                f"{path}, line {number}: this is no accepted or retired key",
                hint="Write accept or retire, the ID and the key, as in: accept pole-7 ssh-ed25519 AAAA...",
                code=Code.INVALID_ARGUMENT,
            ) from None


def read(ledgers: Iterable[Path], accepted: Path | None) -> Roll:
    """A retired key has no vote, whatever else names it. Otherwise the last ID that a key is given holds."""
    roll = Roll()
    for path in ledgers:
        for key, device_id, replaces in _provisioned(path):
            if replaces and key not in roll.enrolled:
                roll.retired.update(
                    {old: known for old, known in roll.enrolled.items() if known == device_id}
                )
            roll.enrolled[key] = device_id
    if (path := accepted or DEFAULT_FILE).exists() or accepted:
        for _, verb, key, device_id in _entries(parsing.all_lines(path.read_bytes(), path), path):
            (roll.enrolled if verb == "accept" else roll.retired)[key] = device_id
    for key in roll.retired:
        roll.enrolled.pop(key, None)
    return roll


def amend(path: Path, *, accept: Keys, retire: Keys) -> None:
    """Replaces the lines of these keys, and keeps all others, with their comments."""
    with durable.replacing(path) as file:  # before the reading, so that two commands take turns
        lines = parsing.all_lines(path.read_bytes() if path.exists() else _HEADER.encode(), path)
        outdated = {number for number, _, key, _ in _entries(lines, path) if key in accept or key in retire}
        kept = "\n".join(line for number, line in enumerate(lines, 1) if number not in outdated).rstrip()
        added = [
            f"{verb} {device_id} {ssh.public_line(key)}"
            for verb, keys in (("accept", accept), ("retire", retire))
            for key, device_id in sorted(keys.items(), key=lambda item: item[1])
        ]
        file.write("".join(f"{line}\n" for line in [kept, *added] if line).encode())
