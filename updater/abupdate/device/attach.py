"""Finding a device's parts: on the running system, or on a disk at a workstation."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from abupdate import log, progress
from abupdate.boot.loader import BootLoader
from abupdate.device.lifecycle import entry_repair
from abupdate.device.record.data import Data
from abupdate.device.record.device import Device
from abupdate.device.record.strategy import System
from abupdate.device.record.this_boot import Condition, ThisBoot
from abupdate.device.storage import strategies
from abupdate.disk import btrfs, initrd
from abupdate.errors import Code, Error, explain


@contextmanager
def running(boot: ThisBoot, *, write: bool, wait: bool = False) -> Iterator[Device]:
    """The device that this runs on, through the partitions that its initrd found. `write` locks it."""
    runtime = boot.folder
    if not runtime.is_dir():
        raise Error(
            "this system was not booted by abupdate",
            hint="Name an image or a card with --disk.",
            code=Code.NOT_A_DEVICE,
        )
    if os.geteuid():
        raise Error("this command needs root", hint="Run it with sudo.", code=Code.PERMISSION_DENIED)
    # A command gives way to another command at once, but waits for the supervisor, which is brief.
    with (runtime / "command.lock").open("w") as command, (runtime / "lock").open("w") as lock:
        if write and not wait:
            try:
                fcntl.flock(command, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise Error(
                    "another update is running", hint="Wait for it to finish.", code=Code.BUSY
                ) from None
        if write:
            fcntl.flock(lock, fcntl.LOCK_EX)
        log.use_journal(boot.root)
        data = Data(boot.data, persistent=boot.data_is_persistent)
        with closing(strategies.of(System(boot.system, boot.partition, boot.partitions))) as strategy:
            loader = BootLoader(boot.partitions, boot.root)
            try:
                yield _ready(Device(loader, strategy, data, boot.state, boot, write))
            except btrfs.ReadOnly as error:
                boot.enter(Condition.READ_ONLY, str(error))
                raise


@contextmanager
def disk(path: Path, *, write: bool) -> Iterator[Device]:
    """An image, or a card in a reader. Without `write`, not a byte of it changes."""
    import re
    import tempfile

    from abupdate.disk import mounts, table

    if os.geteuid():
        raise Error("--disk needs root", hint="Run the command with sudo.", code=Code.PERMISSION_DENIED)
    with ExitStack() as stack:
        backing = stack.enter_context(mounts.claim(path, writable=write))
        partitions = table.read(path)
        mounts.make_private()
        # In memory and never removed recursively: if an unmount failed, the device's files would be in there.
        work = Path(tempfile.mkdtemp(prefix="abupdate-"))
        stack.callback(work.rmdir)
        stack.enter_context(mounts.memory(work))
        devices = work / "partitions"
        devices.mkdir()
        for name, device in stack.enter_context(mounts.loop(backing, partitions)).items():
            if re.fullmatch(r"[a-z-]+", name):
                (devices / name).symlink_to(device)

        def mount(name: str, folder: str, options: str) -> Path:
            options = options if write else "ro,rescue=nologreplay"
            return stack.enter_context(mounts.mounted((devices / name).resolve(), work / folder, options))

        try:
            data = Data(mount("data", "data", "noatime"), persistent=True)
        except Error as error:
            with (devices / "data").open("rb") as partition_start:
                locked = partition_start.read(4) == b"LUKS"
            if not locked:
                progress.warn(f"the data partition is unusable: {error}")
            data = Data(work / "data", persistent=False, locked=locked)
        loader = BootLoader(devices, None)
        partition = loader.default().partition
        system = System(mount(partition, "system", f"ro,{initrd.SYSTEM_OPTIONS}"), partition, devices)
        strategy = stack.enter_context(closing(strategies.of(system)))
        try:
            mount("state", "state", "noatime")
        except Error as error:
            progress.warn(f"the state partition is unusable: {error}")
            data.unpack_identity(work / "state")
        yield _ready(Device(loader, strategy, data, work / "state", None, write))


def _ready(device: Device) -> Device:
    """Before anything asks which release is running."""
    if device.locked:
        try:
            entry_repair.repair(device)
        except (Error, OSError) as error:
            progress.warn(f"the boot entries could not be repaired: {explain(error)}")
    return device
