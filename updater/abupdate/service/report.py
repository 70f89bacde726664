"""Sending the device's report: when it changes, before a trial, after each boot, and once a day."""

import base64
import json
import os
import random
import select
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from abupdate import durable, log, progress
from abupdate.device.record.device import Device
from abupdate.device.record.outcome import Outcome, Result
from abupdate.device.record.this_boot import Delivery, ThisBoot, housekeeping
from abupdate.disk.layout import LAST_REPORT
from abupdate.disk.reserve import Reserve
from abupdate.errors import Code, Error, Outage, explain
from abupdate.service import locks
from abupdate.service.access import Access

if TYPE_CHECKING:
    from abupdate.release.report import Report

# Seconds.
PATIENCE = 30  # of a reboot
_DAY = 86400
_LOOK = 3600  # for the facts that change with no command: free space, and the application's fields
_FIRST_RETRY, _LAST_RETRY = 30, 4 * 3600
_TIMEOUT = 20


def _places(device: Device) -> list[Path]:
    """The last report lies in each, so that its counter outlasts the loss of a partition, or a reset.

    It is not in state.json, which an older updater writes too.
    """
    return [device.state_folder, device.data.mount, *([device.boot.folder] if device.boot else [])]


def _stored(folder: Path) -> "Report | None":
    from abupdate.release import report

    if (path := folder / LAST_REPORT).exists():
        with log.ignoring(f"reading {path}", OSError, ValueError, KeyError, TypeError, AttributeError):
            return report.from_values(json.loads(path.read_bytes()))
    return None


def current(device: Device) -> "Report":
    """It writes nothing."""
    from abupdate.service import report_facts

    stored = [found for found in map(_stored, _places(device)) if found]
    last = max(stored, key=lambda found: found.counter, default=None)
    now = report_facts.gather(device, last)
    return now if now == last else replace(now, counter=now.counter + 1)


def _keep(device: Device, report: "Report") -> None:
    """Before it is sent, so that no counter ever stands for two reports."""
    data = json.dumps(asdict(report)).encode()
    for folder in (folder for folder in _places(device) if _stored(folder) != report):
        write = partial(durable.write, folder / LAST_REPORT, data, private=True)
        with log.ignoring("keeping the report"):
            if folder == device.state_folder:
                Reserve(folder).lend(write)
                durable.sync_filesystem(folder)  # a card that turns read-only cannot replay its log
            else:
                write()


def _put(device: Device, report: "Report", skew: float) -> float:
    from abupdate.device.setup import identity
    from abupdate.release import report as formats
    from abupdate.signing import keys

    # A key that is made in memory would be another device in each boot. An image would give its key to all.
    key = identity.host_key(device.state_folder, create=device.state_is_persistent and bool(device.id))
    return store(device, formats.name_for(keys.public_of(key)), formats.encode(report, key), skew)


def store(device: Device, name: str, data: bytes, skew: float = 0) -> float:
    """Where the reports lie. Returns how far that host's clock is ahead."""
    from urllib.parse import urlsplit

    from abupdate.device.setup import report_login
    from abupdate.net import put
    from abupdate.net.client import Refused
    from abupdate.net.settings import S3Login
    from abupdate.sources import network

    config, state = device.config, device.state_folder
    link = network.plain_settings(device)
    link.timeout = min(link.timeout, _TIMEOUT)
    if (login := report_login.load(state)) and login.kind == "s3":
        link.s3 = S3Login(login.user, login.secret, config.report_region or put.region_of(config.report_to))
    elif login and login.kind == "basic":
        link.authorization = f"Basic {base64.b64encode(f'{login.user}:{login.secret}'.encode()).decode()}"
    elif login:
        link.authorization = f"Bearer {login.secret}"
    parts = urlsplit(config.report_to)
    url = parts._replace(path=f"{parts.path.rstrip('/')}/{name}").geturl()
    try:
        return put.put(url, data, link, skew=skew)
    except Refused as refusal:
        given = "the login" if login else "give the device a login, with ReportLogin= in setup.txt"
        refusal.hint = f"Check ReportTo=,{' ReportRegion=,' * bool(link.s3)} and {given}."
        raise


@contextmanager
def _noting(boot: ThisBoot, counter: int) -> Iterator[Delivery]:
    """The attempt counts as failed until it has succeeded, since this process may be killed."""
    note = boot.delivery or Delivery()

    def fail(cause: str, longest: int) -> None:
        pause = min(_FIRST_RETRY * 2 ** min(note.failures, 20), longest) * random.uniform(1, 1.2)
        due = time.monotonic() + pause
        boot.note_delivery(replace(note, counter=counter, due=due, failures=note.failures + 1, error=cause))

    fail(note.error, _LAST_RETRY)
    try:
        yield note
    except (Error, OSError) as error:
        # A host that says no costs a whole handshake each time.
        fail(str(explain(error)), _LAST_RETRY if isinstance(error, Outage) else _DAY)
        raise
    boot.note_delivery(Delivery(counter, time.monotonic() + _DAY, int(time.time()), skew=note.skew))


def _send(device: Device, *, only_if_due: bool) -> "Report":
    """One at a time, or a slow one could replace a later one."""
    boot = device.boot
    with locks.for_reports(boot).taken(wait=True) if boot else nullcontext():
        device.forget()
        report, note = current(device), boot and boot.delivery
        if only_if_due and note and note.counter == report.counter and time.monotonic() < note.due:
            return report
        with _noting(boot, report.counter) if boot else nullcontext(Delivery()) as note:
            if device.id:
                _keep(device, report)
            note.skew = _put(device, report, note.skew)
    return report


def send(access: Access) -> Outcome:
    """Now, since somebody has asked."""
    from abupdate.net.client import shown

    with (
        access.writing("report", quietly=True)
        if isinstance(access.place, Path)
        else access.reading() as device
    ):
        if not device.config.report_to:
            hint = "Set ReportTo= in /etc/abupdate/abupdate.conf. To see the report, add --dry-run."
            raise Error("this device has nowhere to report to", hint=hint, code=Code.NO_SERVER)
        report = _send(device, only_if_due=False)
        message = (
            f"Report {report.counter} of {report.device_id} is stored at {shown(device.config.report_to)}."
        )
        return Outcome(Result.DONE, report.running.version, message, {"counter": report.counter})


def preview(access: Access) -> dict[str, Any]:
    with access.reading() as device:
        return asdict(current(device))


def run(access: Access) -> None:
    """abupdate-report.service. It never fails, since a failed unit could count against a release."""
    boot = access.boot
    while True:
        boot.ask_for_report(False)
        with housekeeping("reporting"), access.reading() as device:
            # The supervisor starts this unit after its verdict.
            if not device.config.report_to or (boot.health == "pending" and access.is_supervised()):
                return
            if device.armed:
                access.systemd.start("abupdate-report-reboot.service")
            _send(device, only_if_due=True)
        left = note.due - time.monotonic() if (note := boot.delivery) else 0
        with housekeeping("scheduling the next report"):
            access.systemd.schedule_report(min(_LOOK, max(left, _FIRST_RETRY)))
        if not boot.is_report_asked_for:  # systemd does not start a unit again that is still running
            return


def announce_trial(access: Access) -> None:
    """Just before a reboot, so that a device that never comes back counts against the release.

    A process of its own does the work, so that neither a host nor a fault in here can hold the reboot up.
    """
    with housekeeping("reporting the trial"):
        with access.reading() as device:
            if not (device.config.report_to and device.staged and device.armed):
                return
        access.boot.head_for_trial(True)
        ended, alive = os.pipe()
        if not (child := os.fork()):
            try:
                with housekeeping("reporting the trial"), access.reading() as device:
                    note = access.boot.delivery
                    _send(device, only_if_due=not (note and note.failures))
            finally:
                os._exit(0)
        os.close(alive)
        try:
            if not select.select([ended], [], [], PATIENCE)[0]:
                progress.warn(f"the trial could not be reported within {PATIENCE} s")
        finally:
            with suppress(ProcessLookupError, ChildProcessError):
                os.kill(child, signal.SIGKILL)
                os.waitpid(child, 0 if select.select([ended], [], [], 1)[0] else os.WNOHANG)
            os.close(ended)


def retract_trial(access: Access) -> None:
    """The reboot has not come about."""
    with housekeeping("reporting"), access.reading() as device:
        access.boot.head_for_trial(False)
        device.start_report()


def at_shutdown(access: Access) -> None:
    """For a reboot that is not the updater's. A device that is switched off may stay so for days."""
    with housekeeping("reporting the trial"):
        if not access.boot.heads_for_trial and access.systemd.is_heading_for("reboot.target"):
            announce_trial(access)
