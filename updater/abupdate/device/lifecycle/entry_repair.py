"""Boot entries that were edited by hand, or damaged. The installed releases say what they should hold."""

import json
from pathlib import Path

from abupdate import log, progress
from abupdate.boot.deployment import Deployment, DeploymentState
from abupdate.device.record.device import Device
from abupdate.disk.initrd import TREE
from abupdate.disk.layout import MANIFEST, SYSTEM_PARTITIONS
from abupdate.errors import Error


def is_needed(device: Device) -> bool:
    with log.ignoring("looking at the boot entries"):
        return bool(_lost(device) or device.loader.entries.edited() or _retitled(device))
    return False


def repair(device: Device) -> None:
    """Comes before anything asks which release is running. It writes nothing if all is in order."""
    entries = device.loader.entries
    if not is_needed(device):
        return
    damaged = entries.repair()
    entries.normalize(_retitled(device))
    for number in sorted(_lost(device), reverse=True):
        _rebuild(device, number)
    if damaged:
        progress.warn("the boot partition needed a repair")
        device.restore_boot_files(device.default)


def _mounted_partition(device: Device) -> str:
    return device.boot.partition if device.boot else device.default.partition


def _lost(device: Device) -> set[int]:
    """An entry of a later format is left to the updater that wrote it."""
    numbers = device.loader.entries.not_understood(later_formats=False)
    return (
        numbers | {device.boot.number}
        if device.boot and not device.deployment(device.boot.number)
        else numbers
    )


def _retitled(device: Device) -> list[Deployment]:
    """The right values for those whose title is wrong. To systemd-boot, a title is free text."""
    found, edited = [], device.loader.entries.edited()
    for deployment in device.deployments:
        if deployment.partition == _mounted_partition(device) or deployment in edited:
            with log.ignoring("reading a manifest", Error, OSError, ValueError, LookupError, TypeError):
                with (device.strategy.folder(deployment) / MANIFEST).open("rb") as file:
                    head = json.loads(file.readline())
                if (head["compatible"], head["version"]) != (deployment.compatible, deployment.version):
                    release = device.manifest(deployment)  # which is checked against the ID
                    found.append(deployment._replace(compatible=release.compatible, version=release.version))
    return found


def _find(device: Device, number: int) -> tuple[str, Path] | None:
    """A seed also has a copy of the release before its own, so the other partition comes first."""
    mounted = _mounted_partition(device)
    others = [name for name in SYSTEM_PARTITIONS[device.strategy.name] if name != mounted]
    for partition in [mounted] if device.boot and device.boot.number == number else [*others, mounted]:
        with log.ignoring(f"looking at {partition}", Error):
            folder = device.strategy.folder(Deployment(number, "", "", "", partition))
            if (folder / MANIFEST).exists():
                return partition, folder
    return None


def _rebuild(device: Device, number: int) -> None:
    import hashlib

    from abupdate.release import manifest

    if not (found := _find(device, number)):
        if number in device.loader.entries.not_understood():
            device.loader.entries.discard(number)
        return
    partition, folder = found
    with (folder / MANIFEST).open("rb") as file:
        release_id = hashlib.file_digest(file, "sha256").hexdigest()
    release = manifest.load(folder / MANIFEST, release_id)
    deployment = Deployment.of(release, release_id, number=number, partition=partition)
    running = bool(device.boot and device.boot.number == number)
    if running:
        proven = not (device.boot and device.boot.resets_on_failure)
    else:
        # Staging removes every uncommitted deployment, so one that a later one found there was committed.
        proven = any(other.number > number for other in device.deployments)
    on_trial = device.state.trial and device.state.trial.install == number
    rejected = device.state.rejection(release_id) and device.committed  # some release has to be the default
    if proven and not on_trial and not rejected:
        deployment = deployment._replace(state=DeploymentState.COMMITTED)
    device.loader.entries.rebuild(
        deployment, release, folder / TREE, default=running and deployment.committed
    )
    progress.warn(f"the boot entry of release {release.version} could not be read, and was written anew")
