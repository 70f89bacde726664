"""Finishing what an interrupted command left, and removing what is no longer needed."""

from collections.abc import Callable
from pathlib import Path

from abupdate import progress
from abupdate.boot import entries
from abupdate.boot.entries import BootEntry, EntryState
from abupdate.boot.esp import BootFiles
from abupdate.device import hooks
from abupdate.device.model import Device
from abupdate.disk.layout import MANIFEST
from abupdate.errors import Code, Error, explain
from abupdate.release import manifest
from abupdate.release.manifest import Manifest


def manifest_of(device: Device, entry: BootEntry) -> Manifest:
    return manifest.load(device.strategy.folder(entry) / MANIFEST, entry.id)


def boot_files(entry: BootEntry, release: Manifest) -> BootFiles:
    return {name: file for name, file in entries.boot_files(release).items() if name in entry.files}


def ensure_boot_files(device: Device, entry: BootEntry) -> None:
    device.esp.copy(device.esp.lacking(boot_files(entry, manifest_of(device, entry))), device.tree(entry))


def prepare(device: Device) -> None:
    """Comes before every change to a device."""
    if device.esp.check():
        progress.warn("the boot partition needed a repair")
        ensure_boot_files(device, device.default)
    trial = device.state.trial
    if trial and trial.failure and trial.failure.final and trial.install != device.running.install:
        device.state.reject(trial.failure)
        hooks.note(device, "after-fallback", trial.failure.version)
    finish_commit(device)


def check_updatable(tree: Path) -> None:
    """Raises unless the running release, which lies in `tree`, could take the next one."""
    from abupdate.release import bundle  # noqa: F401 - proves that their libraries load
    from abupdate.signing import keys

    if not keys.trusted_by(tree):
        raise Error(
            f"the release trusts no key: there is none in /{keys.TRUSTED_FOLDER}", code=Code.NOT_UPDATABLE
        )


def finish_commit(device: Device) -> None:
    """All that follows the commit point. Does nothing unless a commit got that far."""
    if device.running.committed:
        device.data.adopt_etc(device.running.install)
        if device.boot:
            device.boot.stay_up()
    trial = device.state.trial
    entry = device.pending
    # The trial's own record serves as well, should the state partition have forgotten it.
    was_on_trial = (
        entry == device.default or (device.data.records.trials / str(device.default.install)).exists()
    )
    if was_on_trial and device.default.committed:
        before = device.committed[1].install if device.committed[1:] else 0
        device.data.records.commit(before, device.default.install)
    if trial and (not entry or entry.id != trial.id):
        device.state.trial = None
    elif entry and entry.committed:
        from abupdate.device import trust  # only now, since most boots need no cryptography

        trust.adopt(device)
        device.state.trial = device.state.fallback = None
        hooks.note(device, "after-commit", entry.version)
    device.save_state()


def clean(
    device: Device, *, keep_uncommitted: bool = True, give_up: Callable[[BootEntry], bool] | None = None
) -> None:
    """Removes the releases beyond those to keep. Entries go first, so that none is left without its root."""
    # A release that a mended copy has replaced comes last.
    first = {entry.id: entry for entry in reversed(device.committed)}
    committed = sorted(device.committed, key=lambda entry: first[entry.id] != entry)
    kept = [device.running, device.default, *committed[: device.config.keep]]
    if keep_uncommitted:
        # A staged release waits for its trial, and a rejected one may be retried without a download.
        kept += [entry for entry in device.esp.entries() if entry.standing is EntryState.UNCOMMITTED]
    installs = {entry.install for entry in kept if not (give_up and give_up(entry))}
    if (armed := device.armed) and armed.install not in installs:
        device.one_shot.set(None)
    device.esp.retain(installs)
    device.strategy.retain(installs)
    finish_commit(device)


def clean_or_warn(device: Device) -> None:
    """For when the real work is done, and its success must not be reported as a failure."""
    try:
        clean(device)
        device.data.drop_scratch()
        device.data.records.retain([entry.install for entry in device.committed])
        device.data.keep_reserve(device.config.download_reserve)
    except (Error, OSError) as error:
        progress.warn(text := f"the clean-up failed: {explain(error)}")
        if device.boot:
            device.boot.warn("clean-up", text)
