"""Updating from a USB stick."""

import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from abupdate import progress
from abupdate.device import attach
from abupdate.device.record.device import Device
from abupdate.device.record.outcome import Outcome, Result
from abupdate.device.record.this_boot import ThisBoot
from abupdate.errors import Code, Error, printable
from abupdate.fleet import by_hand, offers, unattended
from abupdate.process import output, run
from abupdate.release.reader import Unfit
from abupdate.release.version import compare
from abupdate.service import metrics

# ext4 would replay its journal even on a read-only mount.
_OPTIONS = {"vfat": "utf8", "exfat": "ro", "ext4": "noload", "ext3": "noload", "ext2": "ro"}


def on_insertion(boot: ThisBoot, partition: Path) -> None:
    with attach.running(boot, write=False) as device:
        if not device.config.usb or is_own(boot, partition):
            return
    # A stick that was in at boot waits for the verdict.
    while boot.health == "pending" or boot.resets_on_failure:
        time.sleep(2)
    with attach.running(boot, write=True, wait=True) as device:
        with mounted(partition) as top:
            outcome = update_from(device, top)
        progress.say(outcome.message)
        metrics.write(device)
        ready = device.staged if outcome.result is Result.REBOOT_NEEDED else None
    while ready:
        with attach.running(boot, write=True, wait=True) as device:
            if device.armed != ready or (wait := unattended.reboot(device)) == float("inf"):
                return
        time.sleep(min(wait, 30))


def is_own(boot: ThisBoot, partition: Path) -> bool:
    """A device may have booted from USB."""
    return any(link.resolve() == partition.resolve() for link in boot.partitions.iterdir())


@contextmanager
def mounted(partition: Path) -> Iterator[Path]:
    kind = output("blkid", "--probe", "--match-tag=TYPE", "--output=value", partition)
    if kind not in _OPTIONS:
        raise Error(
            f"{partition} holds {kind or 'no filesystem'}",
            hint="Use FAT, exFAT or ext4.",
            code=Code.UNSUPPORTED_FORMAT,
        )
    with ExitStack() as stack:
        folder = Path(tempfile.mkdtemp(prefix="abupdate-usb-"))
        stack.callback(folder.rmdir)
        options = f"ro,nosuid,nodev,noexec,{_OPTIONS[kind]}"
        run("mount", "--no-mtab", "-t", kind, "-o", options, partition, folder)
        stack.callback(run, "umount", "--no-mtab", "--lazy", folder)
        yield folder


def _bundles(top: Path) -> list[str]:
    folders = [top, *(path for path in top.iterdir() if path.name.lower() == "abupdate" and path.is_dir())]
    # A Mac leaves a "._NAME" beside each file.
    return sorted(
        os.fspath(path)
        for folder in folders
        for path in folder.iterdir()
        if path.suffix.lower() == ".abu" and not path.name.startswith(".")
    )


def update_from(device: Device, top: Path) -> Outcome:
    """Nothing is taken twice, so the stick can stay in."""
    found, refusals = offers.fitting(device, _bundles(top))
    for refusal in refusals:
        progress.warn(printable(str(refusal)))
    running, staged = device.running, device.staged
    for header, locations in offers.by_release(found):
        outdone = staged and compare(header.version, staged.version) < 0
        if outdone or compare(header.version, running.version) <= 0 or device.state.rejection(header.id):
            continue
        try:
            return by_hand.apply_first(device, header.id, locations)
        except Unfit as unfit:
            progress.warn(printable(str(unfit)))
    return Outcome(
        Result.NOTHING_TO_DO, running.version, f"The stick has nothing for release {running.version}."
    )
