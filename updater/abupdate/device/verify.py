"""Checking an installed release and its boot files against its manifest."""

from typing import NamedTuple

from abupdate import log
from abupdate.boot.deployment import Deployment
from abupdate.device.model import Device
from abupdate.device.outcome import Outcome, Result
from abupdate.device.storage import error_counters
from abupdate.errors import Code, Error
from abupdate.release.manifest import Manifest
from abupdate.tree import inspection, listing
from abupdate.tree.inspection import Damage


class Finding(NamedTuple):
    where: str  # release, boot or manifest
    path: str
    what: list[str]


def damage_of(device: Device, deployment: Deployment, entries: list[listing.Entry]) -> list[Damage]:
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
    lacking = device.loader.damaged_files(deployment, release)
    return found + [Finding("boot", f"/{name}", ["content"]) for name in lacking]


def require_intact(device: Device, deployment: Deployment) -> Outcome:
    version = deployment.version
    if found := verify(device, deployment):
        is_running = deployment == device.running
        raise Error(
            f"release {version} is damaged",
            hint="Mend it with --repair and its bundle." if is_running else "The next update replaces it.",
            details={"damaged": [finding._asdict() for finding in found]},
            code=Code.DAMAGED_RELEASE,
        )
    return Outcome(Result.NOTHING_TO_DO, version, f"Release {version} is intact.")
