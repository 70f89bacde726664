"""Finding a device's parts: on the running system, or on a disk at a workstation."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from abupdate import progress
from abupdate.device import oneshot, snapshot
from abupdate.device.data import Data
from abupdate.device.esp import Esp
from abupdate.device.model import Device
from abupdate.device.thisboot import RUNTIME, ThisBoot
from abupdate.disk.fat import Fat
from abupdate.errors import Error

# The initrd mounts with the same options.
SYSTEM_OPTIONS = "ro,noatime,compress=zstd"


@contextmanager
def running(
    *, write: bool, wait: bool = False, runtime: Path = RUNTIME, root: Path = Path("/")
) -> Iterator[Device]:
    """The device that this runs on, through the partitions that its initrd found."""
    if not runtime.is_dir():
        raise Error("this system was not booted by abupdate", hint="Name an image or a card with --disk.")
    if os.geteuid():
        raise Error("this command needs root", hint="Run it with sudo.")
    # A command gives way to another command at once, but waits for the supervisor, which is brief.
    with (runtime / "command.lock").open("w") as command, (runtime / "lock").open("w") as lock:
        if write and not wait:
            try:
                fcntl.flock(command, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise Error("another update is running", hint="Wait for it to finish.") from None
        if write:
            fcntl.flock(lock, fcntl.LOCK_EX)
        boot = ThisBoot(runtime)
        fat = Fat(runtime / "partitions/esp")
        yield Device(
            Esp(fat),
            oneshot.choose(root / "sys/firmware/efi/efivars", fat),
            snapshot.Snapshots(runtime / "system"),
            Data(runtime / "data", persistent="data" not in boot.warnings()),
            runtime / "state",
            boot,
            root,
        )


@contextmanager
def disk(path: Path, *, write: bool) -> Iterator[Device]:
    """An image, or a card in a reader. Without `write`, not a byte of it changes."""
    import tempfile

    from abupdate.disk import mounts, table

    if os.geteuid():
        raise Error("--disk needs root", hint="Run the command with sudo.")
    with ExitStack() as stack:
        backing = stack.enter_context(mounts.claim(path, writable=write))
        partitions = table.read(path)
        if snapshot.PARTITION not in partitions:
            raise Error(f"{path} has no system partition", hint="It may need a newer abupdate.")
        mounts.make_private()
        work = Path(tempfile.mkdtemp(prefix="abupdate-"))
        stack.callback(_remove_work, work)

        def mount(name: str, options: str) -> Path:
            device = stack.enter_context(mounts.loop(backing, partitions[name]))
            if not write:
                options = "ro,rescue=nologreplay"
            return stack.enter_context(mounts.mounted(device, work / name, options))

        try:
            data = Data(mount("data", "noatime"), persistent=True)
        except Error as error:
            progress.warn(f"the data partition is unusable: {error}")
            data = Data(Path(stack.enter_context(tempfile.TemporaryDirectory())), persistent=False)
        fat = Fat(stack.enter_context(mounts.loop(backing, partitions["esp"])))
        strategy = snapshot.Snapshots(mount(snapshot.PARTITION, SYSTEM_OPTIONS))
        yield Device(Esp(fat), oneshot.InFile(fat), strategy, data, mount("state", "noatime"), None, None)


def _remove_work(work: Path) -> None:
    # Never recursively: if an unmount failed, the device's files are still in there.
    for mount_point in work.iterdir():
        mount_point.rmdir()
    work.rmdir()
