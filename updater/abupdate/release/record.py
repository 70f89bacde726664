"""What a release says of itself: its updater's codecs, its profiles, and what its maker has given up."""

import json
from pathlib import Path
from typing import NamedTuple

from abupdate import log
from abupdate.errors import Code, Error

FILE = "usr/lib/abupdate/release.json"
FORMAT = 1
UPDATER = b"usr/bin/abupdate"  # a release that has this and no record has abupdate 0.2.0 or older


class Record(NamedTuple):
    abupdate: str = ""
    codecs: tuple[str, ...] = ()
    profiles: tuple[str, ...] = ()
    development_key: str = ""  # its fingerprint, in a development release
    gives_up: tuple[str, ...] = ()  # each is key:FINGERPRINT, profile:NAME or channel:HASH

    def encode(self) -> bytes:
        return json.dumps({"format": FORMAT, **self._asdict()}, indent=1).encode() + b"\n"


def decode(data: bytes) -> Record:
    try:
        fields = json.loads(data)
        values = {name: fields.get(name, empty) for name, empty in Record()._asdict().items()}
        for name, empty in Record()._asdict().items():
            if isinstance(values[name], str) != isinstance(empty, str):
                raise TypeError(f"{name} has the wrong type")
            if isinstance(empty, tuple):
                values[name] = tuple(map(str, values[name]))
    except (ValueError, TypeError, AttributeError) as error:
        raise Error(
            f"the release's /{FILE} cannot be read: {error}", hint="Correct it.", code=Code.BAD_RELEASE
        ) from None
    return Record(**values)


def of(tree: Path) -> Record | None:
    """None for a tree that has none, as a release of an older abupdate."""
    return decode((tree / FILE).read_bytes()) if (tree / FILE).is_file() else None


def is_development(tree: Path) -> bool:
    with log.ignoring("reading the release's record"):
        return bool((record := of(tree)) and record.development_key)
    return False
