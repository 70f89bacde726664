"""A USB stick."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from abupdate import progress
from abupdate.device.record.device import Device
from abupdate.device.record.outcome import Outcome, Result
from abupdate.errors import Code, Error, printable
from abupdate.process import output, run
from abupdate.release.reader import Unfit
from abupdate.sources import files
from abupdate.sources.source import Answer, Goal, Offer, Source

# ext4 would replay its journal even on a read-only mount.
_OPTIONS = {"vfat": "utf8", "exfat": "ro", "ext4": "noload", "ext3": "noload", "ext2": "ro"}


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


class Stick(Source):
    def __init__(self, device: Device, top: Path) -> None:
        self._version, self._taken = device.running.version, ""
        self._offers, refusals = files.offers(device, _bundles(top))
        for refusal in refusals:
            progress.warn(printable(str(refusal)))

    def ask(self) -> Answer:
        message = f"The stick has nothing for release {self._version}."
        return Answer(self._offers, Outcome(Result.NOTHING_TO_DO, self._version, message))

    def hear_start(self, offer: Offer, goal: Goal) -> None:
        self._taken = offer.id

    def hear_failure(self, error: Error) -> bool:
        """If a release has only a delta that does not fit, an older one may serve."""
        if isinstance(error, Unfit):
            progress.warn(printable(str(error)))
            self._offers = [offer for offer in self._offers if offer.id != self._taken]
        return isinstance(error, Unfit)
