"""The deployments whose files are in use after live updates. Deleting one would empty it under its users."""

import json
from collections.abc import Collection
from dataclasses import asdict, dataclass, field

from abupdate.boot.deployment import Deployment
from abupdate.device.record.this_boot import ThisBoot

_FILE = "in-use.json"
_Release = list[str]  # a deployment's number, version and ID


@dataclass
class InUse:
    booted: _Release = field(default_factory=list)  # empty before the first live update of a boot
    mounts: dict[str, _Release] = field(default_factory=dict)  # by path
    # What was at each path before it was first replaced under a unit, by its name and its invocation's ID.
    users: dict[str, dict[str, _Release]] = field(default_factory=dict)


def _user(boot: ThisBoot, unit: str) -> str:
    return (invocation := boot.invocation(unit)) and f"{unit} {invocation}"


def _stored(deployment: Deployment) -> _Release:
    return [str(deployment.number), deployment.version, deployment.id]


def load(boot: ThisBoot) -> InUse:
    if not (boot.folder / _FILE).exists():
        return InUse()
    found = InUse(**json.loads((boot.folder / _FILE).read_bytes()))
    found.users = {user: held for user, held in found.users.items() if user == _user(boot, user.split()[0])}
    return found


def note_switch(
    boot: ThisBoot, old: Deployment, new: Deployment, paths: Collection[str], staying: Collection[str]
) -> None:
    """`paths` are about to come from `new`, under the units that are `staying` up."""
    record = load(boot)
    record.booted = record.booted or _stored(old)
    for path in paths:
        for user in filter(None, (_user(boot, unit) for unit in staying)):
            record.users.setdefault(user, {}).setdefault(path, record.mounts.get(path, record.booted))
        record.mounts[path] = _stored(new)
    boot.replace(_FILE, json.dumps(asdict(record)))


def deployments(boot: ThisBoot | None) -> list[Deployment]:
    """The one that was booted comes first. They may have lost their boot entries."""
    if not boot or not (record := load(boot)).booted:
        return []
    held = (release for paths in (record.mounts, *record.users.values()) for release in paths.values())
    found = dict.fromkeys(map(tuple, (record.booted, *held)))
    return [Deployment(int(number), "", version, id_, boot.partition) for number, version, id_ in found]
