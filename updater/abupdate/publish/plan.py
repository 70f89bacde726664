"""A rollout's plan: an index for each share and one that withdraws the release, all signed in advance.

It lies beside the channel's index, sealed to the key of a scheduled job. That job can only choose among them.
"""

import base64
import json
import zlib
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import NamedTuple

from abupdate.errors import Code, Error
from abupdate.publish.folder import Folder
from abupdate.release import manifest
from abupdate.signing import keys, sealing

FORMAT = 1
SUFFIX = ".rollout"
HOLD = 2 * 86400  # time for a check, a nightly reboot, and a daily report after that
TOLERANCE = 3.0  # per cent

# Also signed, for a fleet so small that a step reaches too few devices to judge by.
_FURTHER_SHARES = (1, 2, 3, 5, 7, 10, 15, 20, 25, 30, 40, 50)


class Terms(NamedTuple):
    steps: Sequence[float]  # rising; 0 is for the devices that are named to go first
    hold: int = HOLD  # seconds
    tolerance: float = TOLERANCE

    @property
    def shares(self) -> list[float]:
        lowest = next(step for step in self.steps if step)
        return sorted({*self.steps, *(share for share in _FURTHER_SHARES if lowest < share < self.steps[-1])})


class Content(NamedTuple):
    """What only the job can read."""

    terms: Terms
    indexes: list[bytes]  # for each of the terms' shares
    halt: bytes


@dataclass
class Plan:
    version: str
    steps: Sequence[float]
    serial: int  # the halt's, which is the highest
    job_key: str  # its fingerprint
    sealed: str
    began: float  # by the folder's clock
    share: float
    since: float  # when that share was put in place
    paused: bool = False

    def content(self, key: keys.PrivateKey) -> Content:
        if keys.fingerprint(keys.public_of(key)) != self.job_key:
            hint = "Give the private half of the key that 'publish' had as --job-key."
            raise Error(f"the plan is sealed to the key {self.job_key}", hint=hint, code=Code.BAD_KEY)
        try:
            terms, indexes, halt = json.loads(
                zlib.decompress(sealing.unseal(base64.b64decode(self.sealed), key))
            )
        except (ValueError, TypeError, zlib.error):
            raise _damaged("the plan") from None
        return Content(Terms(*terms), [index.encode() for index in indexes], halt.encode())


def seal(content: Content, job_key: bytes) -> str:
    values = [content.terms, [index.decode() for index in content.indexes], content.halt.decode()]
    return base64.b64encode(sealing.seal(zlib.compress(json.dumps(values).encode()), job_key)).decode()


def _damaged(name: str) -> Error:
    hint = "Delete it, and publish the release again with its steps."
    return Error(f"{name} is damaged", hint=hint, code=Code.BAD_INDEX)


def load(folder: Folder, channel: str) -> Plan | None:
    if (data := folder.get(channel + SUFFIX)) is None:
        return None
    name = f"{folder.name}/{channel}{SUFFIX}"
    try:
        values = json.loads(data)
        manifest.check_format(name, values["format"], FORMAT)
        texts = {field: str(values[field]) for field in ("version", "job_key", "sealed")}
        return Plan(
            **texts,
            steps=list(map(float, values["steps"])),
            serial=int(values["serial"]),
            began=float(values["began"]),
            share=float(values["share"]),
            since=float(values["since"]),
            paused=values["paused"] is True,
        )
    except (ValueError, KeyError, TypeError, OverflowError):
        raise _damaged(name) from None


def save(folder: Folder, channel: str, plan: Plan) -> None:
    folder.put(channel + SUFFIX, json.dumps({"format": FORMAT, **asdict(plan)}).encode() + b"\n")
