"""What the API can do. No route takes a URL or a path, or leaves out a signature or a health check."""

from collections.abc import Callable, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

from abupdate import process
from abupdate.api.upload import Upload
from abupdate.device import attach
from abupdate.device.lifecycle import rollback
from abupdate.device.record import events
from abupdate.device.record.outcome import Outcome, Result
from abupdate.device.record.this_boot import ThisBoot
from abupdate.errors import Code, Error
from abupdate.fleet import verbs
from abupdate.fleet.step import Request
from abupdate.service import metrics

Answer = Mapping[str, Any]


class Route(NamedTuple):
    run: Callable[..., Answer | bytes]
    options: Mapping[str, type] = MappingProxyType({})
    takes_bundle: bool = False
    streams: bool = False  # its answer is followed by the events
    then: Callable[[], object] | None = None  # once the client has its answer


def _description(_: ThisBoot) -> bytes:
    return Path(__file__).with_name("openapi.json").read_bytes()


def _follow(**fixed: bool) -> Callable[..., Answer]:
    return lambda boot, **options: verbs.follow(boot, Request(**fixed, **options)).as_json()


def _upload(boot: ThisBoot, upload: Upload) -> Answer:
    return verbs.apply(boot, upload).as_json()


def _cancel(boot: ThisBoot) -> Answer:
    was_running = events.cancel(boot)
    with attach.running(boot, write=True, wait=was_running) as device:
        if staged := device.staged:
            rollback.unstage(device, "it was cancelled through the API")
            metrics.write(device)
        result = Result.DONE if was_running or staged else Result.NOTHING_TO_DO
        return Outcome(result, device.running.version, "").as_json()


def _reject(boot: ThisBoot) -> Answer:
    with verbs.attached(boot, write=True) as device:
        if not device.pending:
            return Outcome(Result.NOTHING_TO_DO, device.running.version, "").as_json()
        return rollback.rollback(device).as_json()


def _done(boot: ThisBoot) -> Answer:
    return Outcome(Result.DONE, boot.version, "").as_json()


def _hold(boot: ThisBoot, seconds: int = 3600) -> Answer:
    if not 0 <= seconds <= 86400:
        raise Error(f"seconds must be from 0 to {86400}", code=Code.INVALID_ARGUMENT)
    boot.hold_reboot(seconds)
    return _done(boot)


ROUTES = {
    ("GET", "/openapi.json"): Route(_description),
    ("GET", "/status"): Route(verbs.status),
    ("GET", "/history"): Route(verbs.history),
    ("GET", "/events"): Route(verbs.status, streams=True),
    ("POST", "/check"): Route(_follow(look=True)),
    ("POST", "/download"): Route(_follow(download_only=True)),
    ("POST", "/install"): Route(_follow(), {"retry": bool}),
    ("PUT", "/bundle"): Route(_upload, takes_bundle=True),
    ("POST", "/cancel"): Route(_cancel),
    ("POST", "/commit"): Route(lambda boot: verbs.commit(boot).as_json()),
    ("POST", "/reject"): Route(_reject),
    ("POST", "/rollback"): Route(
        lambda boot, **options: verbs.rollback(boot, **options).as_json(), {"version": str, "with_data": bool}
    ),
    ("POST", "/reboot"): Route(_done, then=lambda: process.run("systemctl", "reboot")),
    ("PUT", "/hold"): Route(_hold, {"seconds": int}),
    ("DELETE", "/hold"): Route(lambda boot: _hold(boot, 0)),
}
