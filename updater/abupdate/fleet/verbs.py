"""The verbs that both the command line and the API offer. Each imports what it needs, to start quickly."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from abupdate import process, progress
from abupdate.device import attach
from abupdate.device.record.device import Device
from abupdate.device.record.outcome import Outcome
from abupdate.device.record.this_boot import ThisBoot
from abupdate.fleet.step import Request

if TYPE_CHECKING:
    from abupdate.release.source import Source

Target = ThisBoot | Path  # the running device, or a disk


@contextmanager
def attached(target: Target, *, write: bool) -> Iterator[Device]:
    with (
        attach.disk(target, write=write)
        if isinstance(target, Path)
        else attach.running(target, write=write) as device
    ):
        for mistake in device.ignored_settings if write else ():
            progress.warn(mistake)
        try:
            yield device
        finally:
            if write and device.boot:
                from abupdate.service import metrics

                metrics.write(device)


def status(target: Target) -> dict[str, Any]:
    from abupdate.service.status import status

    with attached(target, write=False) as device:
        return status(device)


def history(target: Target) -> dict[str, Any]:
    with attached(target, write=False) as device:
        return {"history": list(map(asdict, device.state.history))}


def follow(target: Target, request: Request) -> Outcome:
    from abupdate.fleet.server import Server

    process.lower_priority()
    # Even a look is written down, so that no older index is taken afterwards.
    with attached(target, write=True) as device:
        return Server(device).follow(request).outcome


def apply(target: Target, source: "str | Source", **options: bool) -> Outcome:
    from abupdate.fleet import by_hand

    process.lower_priority()
    with attached(target, write=not options.get("dry_run")) as device:
        return by_hand.apply(device, source, **options)


def commit(target: Target, *, force: bool = False) -> Outcome:
    from abupdate.device.lifecycle import supervisor
    from abupdate.device.lifecycle.commit import commit

    with attached(target, write=False) as device:
        if device.boot and not force:
            supervisor.await_verdict(device.boot)
    with attached(target, write=True) as device:
        return commit(device, force=force)


def rollback(target: Target, version: str | None = None, *, with_data: bool = False) -> Outcome:
    from abupdate.device.lifecycle.rollback import rollback

    with attached(target, write=True) as device:
        return rollback(device, version, with_data=with_data)
