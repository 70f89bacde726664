"""Reaching the running device, or a disk at a workstation: attach, lock, recover, change, save."""

import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from abupdate import log, progress
from abupdate.boot.loader import BootLoader
from abupdate.device.lifecycle import entry_repair
from abupdate.device.record.data import Data
from abupdate.device.record.device import Device
from abupdate.device.record.strategy import System
from abupdate.device.record.this_boot import Attempts, Condition, ThisBoot, housekeeping
from abupdate.device.storage import strategies
from abupdate.disk import btrfs, initrd
from abupdate.errors import Code, Error, explain, interrupted
from abupdate.service import locks

if TYPE_CHECKING:
    from abupdate.service.systemd import Systemd

_NOT_NOW = {Code.VETOED, Code.DOWNLOAD_LIMIT, Code.NO_SPACE}
# These say nothing about whether the device can take a release.
_NO_FAILURE = {
    Code.BUSY,
    Code.INTERRUPTED,
    Code.NO_SERVER,
    Code.REBOOT_FIRST,
    Code.TRIAL_RUNNING,
    Code.VETOED,
}
_MOST_MISHAPS = 3  # outages or deaths in a row, before a report tells of them


@dataclass
class Access:
    """Who is asking, and of which device."""

    place: ThisBoot | Path
    caller: str = "command"  # or api, timer, usb, supervisor or system
    since: float = field(default_factory=time.monotonic)  # a later `cancel` concerns this request
    is_updating: bool = field(default=False, init=False)
    is_activating: bool = field(default=False, init=False)

    @cached_property
    def systemd(self) -> "Systemd":
        from abupdate.service.systemd import Systemd  # not for `status`

        return Systemd()

    @property
    def boot(self) -> ThisBoot:
        """For what only a running device can do."""
        assert isinstance(self.place, ThisBoot)
        if not self.place.folder.is_dir():
            raise Error(
                "this system was not booted by abupdate",
                hint="Run this on a device. Some commands also take an image or a card, with --disk.",
                code=Code.NOT_A_DEVICE,
            )
        if os.geteuid():
            raise Error("this command needs root", hint="Run it with sudo.", code=Code.PERMISSION_DENIED)
        return self.place

    @contextmanager
    def reading(self) -> Iterator["Attached"]:
        """It takes no lock, and not a byte of a disk changes."""
        place = self.place
        with _disk(self, place, write=False) if isinstance(place, Path) else _running(self) as device:
            yield device

    @contextmanager
    def writing(self, operation: str, *, quietly: bool = False) -> Iterator["Attached"]:
        """Each change then goes into a block of `Attached.changing` or `Attached.locked`.

        Unless `quietly`, it first warns of bad settings, and at the end renews the metrics and the report.
        """
        from abupdate.service import metrics

        place = self.place
        with _disk(self, place, write=True) if isinstance(place, Path) else _running(self) as device:
            device.hold.operation = operation
            try:
                if entry_repair.is_needed(device):
                    with device.locked():
                        pass
                for mistake in () if quietly else device.ignored_settings:
                    progress.warn(mistake)
                yield device
            finally:
                if not quietly:
                    metrics.write(device)
                    if not self.is_updating:
                        device.start_report()

    @contextmanager
    def changing(self, operation: str) -> Iterator["Attached"]:
        with self.writing(operation) as device, device.changing():
            yield device

    @contextmanager
    def locked(self, operation: str) -> Iterator["Attached"]:
        with self.writing(operation) as device, device.locked():
            yield device

    def holder(self, operation: str) -> locks.Holder:
        return locks.Holder(operation, self.caller, self.since, os.getpid())

    @contextmanager
    def updating(self, operation: str, *, wait: bool = False) -> Iterator["Attached"]:
        """One update runs at a time. `status` and the API's clients see its progress, and can cancel it."""
        device, self.is_updating = None, True
        try:
            with (
                nullcontext() if isinstance(self.place, Path) else self._with_events(operation, wait=wait),
                self.writing(operation) as device,
                device.loader.entries.held_open(),
            ):
                yield device
        finally:
            self.is_updating = False
            if device:
                device.start_report()  # only now is it known how the attempt has ended

    @contextmanager
    def _with_events(self, operation: str, *, wait: bool) -> Iterator[None]:
        from abupdate.device.record import events

        boot, holder = self.boot, self.holder(operation)._asdict()

        def hear(event: dict[str, Any]) -> None:
            lock.write(holder | {name: event[name] for name in ("phase", "done", "total")})
            events.publish(boot, event)

        lock = locks.for_updates(boot)
        with lock.taken(wait=wait), progress.heard_by(hear), _counting_failures(boot, operation):
            lock.write(holder)
            failure: Error | None = interrupted()
            try:
                if self.since <= boot.cancelled_at:
                    raise interrupted()
                boot.note_waiting(None)
                boot.note_ending(operation, interrupted().as_json(), is_open=True)
                yield
                failure = None
            except (Error, OSError) as error:
                failure = explain(error)
                boot.note_waiting(str(failure) if failure.code in _NOT_NOW else None)
                raise
            finally:
                if failure:
                    boot.note_ending(operation, failure.as_json())
                elif (ending := boot.ending) and ending.is_open:  # it has announced no outcome
                    boot.forget_ending()
                lock.write({})
                if failure:
                    events.publish(boot, {"event": "result", **failure.as_json()})

    @contextmanager
    def activating(self) -> Iterator[None]:
        """From the request for a release to its verdict or its reboot, so that `status` shows no gap."""
        if self.is_activating:
            yield
            return
        with locks.for_activation(self.boot).taken(wait=False):
            self.is_activating = True
            try:
                yield
            finally:
                self.is_activating = False

    def await_verdict(self, *, and_commit: bool = False) -> None:
        """Waits while the supervisor judges this boot, and with `and_commit` until a trial is over."""
        boot = self.boot
        with self.reading() as device:
            limit = device.config.health_deadline + device.config.commit_deadline + locks.PATIENCE
        told, end = "", time.monotonic() + limit
        while self.is_supervised() and (boot.health == "pending" or (and_commit and boot.resets_on_failure)):
            what = "the health checks" if boot.health == "pending" else "the commit of the running trial"
            if time.monotonic() > end:
                raise Error(f"gave up waiting for {what} after {limit} s", code=Code.TIMEOUT)
            if what != told:
                progress.say(f"Waiting for {(told := what)}")
            time.sleep(0.5)

    def is_supervised(self) -> bool:
        return locks.for_supervisor(self.boot).is_held()


@contextmanager
def _counting_failures(boot: ThisBoot, operation: str) -> Iterator[None]:
    """For the report. A check that succeeds does not show that the release can be installed."""

    def after_mishap(cause: str) -> Attempts:
        return Attempts(before.failures + 1, cause if before.failures + 1 >= _MOST_MISHAPS else before.error)

    before = boot.attempts or Attempts()
    after = before = (
        after_mishap("the updater dies, perhaps for lack of memory") if before.is_open else before
    )
    boot.note_attempts(Attempts(before.failures, before.error, is_open=True))
    try:
        yield
        after = before if operation == "check" else Attempts()
    except (Error, OSError) as error:
        if (failure := explain(error)).code is Code.UNREACHABLE:
            after = after_mishap(str(failure))
        elif failure.code not in _NO_FAILURE:
            after = Attempts(before.failures + 1, str(failure))
        raise
    except Exception as error:
        after = Attempts(before.failures + 1, f"the updater has failed with {type(error).__name__}")
        raise
    finally:
        boot.note_attempts(after)


@dataclass
class _Hold:
    operation: str = ""  # empty while the device is only read
    is_locked: bool = False
    recovered: bool = False
    token: str = ""  # what the last block has left in the lock file, if it succeeded


@dataclass(frozen=True, kw_only=True)
class Attached(Device):
    access: Access
    hold: _Hold = field(default_factory=_Hold)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Nobody else changes the device meanwhile. What was read before is read anew, if anybody has."""
        hold = self.hold
        assert hold.operation
        if hold.is_locked:
            yield
            return
        lock = locks.for_changes(self.boot) if self.boot else None
        with lock.taken(wait=True) if lock else nullcontext(), self.loader.entries.held_open():
            is_untouched = hold.token and (not lock or lock.read() == {"left_by": hold.token})
            hold.is_locked, hold.token = True, ""
            try:
                if lock:
                    lock.write(self.access.holder(hold.operation)._asdict())
                if not is_untouched:
                    hold.recovered = False
                    self._read_anew()
                yield
                hold.token = os.urandom(8).hex()
            finally:
                hold.is_locked = False
                if lock:
                    lock.write({"left_by": hold.token})

    def _read_anew(self) -> None:
        self.forget()
        try:
            entry_repair.repair(self)
        except (Error, OSError) as error:
            progress.warn(f"the boot entries could not be repaired: {explain(error)}")

    @contextmanager
    def changing(self) -> Iterator[None]:
        """The one way to change deployments. It first finishes what an interrupted command left."""
        from abupdate.device.lifecycle import trial

        with self.locked():
            if not self.hold.recovered:
                trial.recover(self)
            self.hold.recovered = False
            yield
            self.save_state()
            self.hold.recovered = True

    def start_hooks(self) -> None:
        """For the events that wait. They hear of none before this boot has its verdict."""
        with housekeeping("starting the hooks"):
            if self.boot and self.state.events and not self.boot.resets_on_failure:
                self.access.systemd.start("abupdate-hooks.service")

    def start_report(self) -> None:
        """The facts may have changed. A unit of its own sends them, so that nothing here waits for a host."""
        with housekeeping("starting the report"):
            if self.boot and self.config.report_to:
                self.boot.ask_for_report(True)
                self.access.systemd.start("abupdate-report.service")


@contextmanager
def _running(access: Access) -> Iterator[Attached]:
    """Through the partitions that the initrd has found."""
    boot = access.boot
    log.use_journal(boot.root)
    data = Data(boot.data, persistent=boot.data_is_persistent)
    with closing(strategies.of(System(boot.system, boot.partition, boot.partitions))) as strategy:
        try:
            yield Attached(
                BootLoader(boot.partitions, boot.root), strategy, data, boot.state, boot, access=access
            )
        except btrfs.ReadOnly as error:
            boot.enter(Condition.READ_ONLY, str(error))
            raise


@contextmanager
def _disk(access: Access, path: Path, *, write: bool) -> Iterator[Attached]:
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
        yield Attached(loader, strategy, data, work / "state", None, access=access)
