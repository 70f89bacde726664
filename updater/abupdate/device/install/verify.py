"""Checking an installed release and its boot files against its manifest."""

from collections.abc import Sequence
from typing import NamedTuple

from abupdate import log
from abupdate.boot import boot_set
from abupdate.boot.deployment import Deployment
from abupdate.boot.slots import Slot
from abupdate.device.lifecycle import boot_sets
from abupdate.device.record.device import Device
from abupdate.device.record.outcome import Outcome, Result
from abupdate.device.storage import error_counters
from abupdate.errors import Code, Error
from abupdate.release.manifest import Manifest
from abupdate.tree import inspection, listing
from abupdate.tree.inspection import Damage


class Finding(NamedTuple):
    where: str  # release, boot, firmware or manifest
    path: str
    what: list[str]


def damage_of(device: Device, deployment: Deployment, entries: Sequence[listing.Entry]) -> list[Damage]:
    return inspection.inspect(device.tree(deployment), entries, error_counters.probe)


def intact_manifest(device: Device, deployment: Deployment) -> Manifest | None:
    with log.ignoring("reading a manifest"):
        return device.manifest(deployment)
    return None


def named(device: Device, version: str | None) -> Deployment:
    installed = [device.running, *device.deployments]
    if found := [deployment for deployment in installed if version in (None, deployment.version)]:
        return found[0]
    versions = ", ".join(dict.fromkeys(deployment.version for deployment in installed))
    raise Error(
        f"no installed release has the version {version!r}",
        hint=f"There is: {versions}.",
        code=Code.NOT_FOUND,
    )


def verify(device: Device, deployment: Deployment) -> list[Finding]:
    if not (release := intact_manifest(device, deployment)):
        return [Finding("manifest", "manifest", ["content"])]
    found = [
        Finding("release", listing.shown(damage.path), damage.what)
        for damage in damage_of(device, deployment, release.entries)
    ]
    lacking = device.loader.entries.damaged_files(deployment, release)
    found += [Finding("boot", f"/{name}", ["content"]) for name in lacking]
    # The set is compared with the release's copy, so that has to be sound.
    if any(finding.path.startswith(f"/{boot_set.FOLDER}") for finding in found):
        return found
    return found + boot_set_damage(device, deployment)


def boot_set_damage(device: Device, deployment: Deployment) -> list[Finding]:
    """Nothing, unless the deployment's set is the active one, or the one that it is to be tried with."""
    slots, trial = device.loader.slots, boot_sets.trial_of(device, deployment)
    if not (files := boot_sets.of(device, deployment)):
        return []
    slot = Slot(trial.slot, trial.id) if trial else slots.active()
    damaged = slots.damaged(files, slot.name) if files.id == slot.id else {}
    return [
        Finding("boot" if partition == "esp" else partition, f"/{name}", ["content"])
        for partition, names in damaged.items()
        for name in names
    ]


def require_intact(device: Device, deployment: Deployment) -> Outcome:
    version = deployment.version
    if found := verify(device, deployment):
        is_running = deployment == device.running
        raise Error(
            f"release {version} is damaged",
            hint="Run 'abupdate verify --repair BUNDLE'." if is_running else "The next update replaces it.",
            details={"damaged": [finding._asdict() for finding in found]},
            code=Code.DAMAGED_RELEASE,
        )
    return Outcome(Result.NOTHING_TO_DO, version, f"Release {version} is intact.")
