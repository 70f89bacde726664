"""Whether the staged release can have its trial without a reboot, and mounting its paths for that."""

import hashlib
import os
from collections.abc import Collection, Iterator
from pathlib import Path

from abupdate.boot.deployment import Deployment
from abupdate.device.lifecycle import trial
from abupdate.device.record import in_use
from abupdate.device.record.device import Device
from abupdate.device.record.this_boot import Condition, ThisBoot
from abupdate.device.storage import scrub
from abupdate.disk import initrd
from abupdate.disk.layout import MANIFEST
from abupdate.errors import Code, Error, explain
from abupdate.process import run
from abupdate.release import live
from abupdate.release.live import Switch

_CONDITIONS = {
    Condition.NO_DATA: "the data partition cannot be used",
    Condition.NO_STATE: "the state partition cannot be used",
    Condition.NOT_LIVE: "the data could not be saved while the system runs",
    Condition.PROVISIONAL_DATA: "the declared folders are not on the card",
    Condition.READ_ONLY: "a partition has turned read-only",
    Condition.RETRY_DUE: "it has failed to boot before",
    Condition.STUCK_ONE_SHOT: "the boot loader mishandles its one-shot",
    Condition.TRIAL_AGAIN: "it has yet to boot on the active boot set",
}


def _lines(device: Device, deployment: Deployment) -> Iterator[bytes]:
    hasher = hashlib.sha256()
    with (device.strategy.folder(deployment) / MANIFEST).open("rb") as file:
        for line in file:
            hasher.update(line)
            yield line
    if hasher.hexdigest() != deployment.id:
        raise Error(f"the manifest of release {deployment.version} is damaged", code=Code.DAMAGED_RELEASE)


def _doubts(device: Device, boot: ThisBoot, staged: Deployment, switch: Switch) -> Iterator[str]:
    from abupdate.device.etc.changes import Etc
    from abupdate.device.userdata import live as data

    if device.strategy.overwrites(staged):
        yield "the seed strategy's second partition is in use until then"
    yield from (text for condition, text in _CONDITIONS.items() if boot.has(condition))
    if device.running != device.default or device.armed != staged or boot.resets_on_failure:
        yield "its trial is not the next thing to happen"
    if trial.is_recall(device):
        yield "a recall goes back to an earlier release"
    if device.state.boot_sets.trial:
        yield "its boot set has to be tried"
    if staged.id == device.running.id or scrub.doubts_system(device):
        yield "the running release may be damaged"
    if boot.health != "passed":
        yield "this boot has not passed its health checks"
    if boot.pushed.exists():
        yield "files have been pushed"
    if device.data.etc_trials() or (boot.folder / initrd.READ_ONLY_FOLDERS).exists():
        yield "the data of an earlier trial is not settled"
    if in_etc := [f"/{path}" for path in switch.mounts if live.is_within(path, "etc")]:
        for change in Etc(device).changes():
            if any(live.is_within(change.path, path) or live.is_within(path, change.path) for path in in_etc):
                yield f"{change.path} has a local change"
    yield data.obstacle(device.data.records, device.tree(staged))


def examine(device: Device) -> Switch | None:
    """None unless a running device has a staged release. It changes nothing."""
    if not (boot := device.boot) or not (staged := device.staged):
        return None
    try:
        switch = live.compare(_lines(device, device.running), _lines(device, staged))
        doubt = "" if switch.obstacle else next(filter(None, _doubts(device, boot, staged, switch)), "")
    except (Error, OSError) as error:
        return Switch(str(explain(error)))
    except (ValueError, LookupError, TypeError, AttributeError, StopIteration):
        return Switch("a manifest is damaged")
    return Switch(doubt) if doubt else switch


def _bind(source: Path, target: Path, *, replacing: bool) -> None:
    if replacing:  # lazily, since a container that stays up goes on using the old one
        run("umount", "--no-mtab", "--lazy", target)
    run("mount", "--no-mtab", "--bind", source, target)


def mount(device: Device, old: Deployment, paths: Collection[str], staying: Collection[str]) -> None:
    """From the running deployment, over what was booted. Each mount replaces the last, so none pile up."""
    assert device.boot
    boot, tree, before = device.boot, device.tree(device.running), in_use.load(device.boot)
    in_use.note_switch(boot, old, device.running, paths, staying)
    for path in paths:
        _bind(tree / path, boot.root / path, replacing=path in before.mounts)
    # A copy, which keeps no deployment in use.
    source, copy = tree / live.OS_RELEASE, boot.folder / "os-release"
    if source.is_file() and not source.is_symlink():
        is_mounted = copy.exists()
        copy.write_bytes(source.read_bytes())
        os.chmod(copy, 0o644)
        if not is_mounted:
            _bind(copy, boot.root / live.OS_RELEASE, replacing=False)


def require_intact(device: Device) -> None:
    """After a live update, most of the running system's files are still those of earlier deployments."""
    from abupdate.device.storage import error_counters
    from abupdate.tree import inspection, listing

    for used in (used for used in in_use.deployments(device.boot) if used.number != device.running.number):
        if found := inspection.inspect(
            device.tree(used), device.manifest(used).entries, error_counters.probe
        ):
            damaged = [{"where": "in-use", "path": listing.shown(d.path), "what": d.what} for d in found]
            raise Error(
                f"release {used.version} is damaged, and the running system still uses its files",
                hint=f"Reboot, to run release {device.running.version} alone.",
                details={"damaged": damaged},
                code=Code.DAMAGED_RELEASE,
            )
