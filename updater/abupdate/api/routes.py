"""What the API can do. No route takes a URL or a path, or leaves out a signature or a health check."""

from collections.abc import Callable, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

from abupdate.api.upload import Upload
from abupdate.device.record.outcome import Outcome, Result
from abupdate.service import operations
from abupdate.service.access import Access
from abupdate.service.policy import Request
from abupdate.sources.source import Goal

Answer = Mapping[str, Any]


class Route(NamedTuple):
    run: Callable[..., Any]  # returns an Answer, or bytes
    options: Mapping[str, type] = MappingProxyType({})
    takes_bundle: bool = False  # then its options, which are all yes or no, come in the query
    streams: bool = False  # its answer is followed by the events


class BeforeReboot(dict[str, Any]):
    """An answer. The device reboots once the client has it, or has gone."""


def _description(_: Access) -> bytes:
    return Path(__file__).with_name("openapi.json").read_bytes()


def _json(operation: Callable[..., Outcome]) -> Callable[..., Answer]:
    return lambda access, **options: operation(access, **options).as_json()


def _follow(goal: Goal) -> Callable[..., Answer]:
    return _json(lambda access: operations.follow(access, Request(goal)))


def _started(outcome: Outcome) -> Answer:
    return BeforeReboot(outcome.as_json()) if outcome.result is Result.REBOOT_NEEDED else outcome.as_json()


def _stage(access: Access, stage: Callable[[], Outcome], activate: bool) -> Answer:
    return _started(operations.stage_and_activate(access, stage)) if activate else stage().as_json()


def _install(access: Access, retry: bool = False, activate: bool = False) -> Answer:
    return _stage(access, lambda: operations.follow(access, Request(Goal.INSTALL, retry)), activate)


def _bundle(access: Access, upload: Upload, activate: bool = False) -> Answer:
    return _stage(access, lambda: operations.apply(access, upload, Request()), activate)


ROUTES = {
    ("GET", "/openapi.json"): Route(_description),
    ("GET", "/status"): Route(operations.status),
    ("GET", "/history"): Route(operations.history),
    ("GET", "/events"): Route(operations.status, streams=True),
    ("POST", "/check"): Route(_follow(Goal.CHECK)),
    ("POST", "/download"): Route(_follow(Goal.DOWNLOAD)),
    ("POST", "/install"): Route(_install, {"retry": bool, "activate": bool}),
    ("PUT", "/bundle"): Route(_bundle, {"activate": bool}, takes_bundle=True),
    ("POST", "/activate"): Route(lambda access: _started(operations.activate(access))),
    ("POST", "/cancel"): Route(_json(operations.cancel)),
    ("POST", "/commit"): Route(_json(operations.commit)),
    ("POST", "/reject"): Route(_json(operations.reject)),
    ("POST", "/rollback"): Route(
        _json(operations.rollback), {"version": str, "with_data": bool, "keep_data": bool}
    ),
    ("POST", "/reboot"): Route(
        lambda access: BeforeReboot(Outcome(Result.DONE, access.boot.version, "").as_json())
    ),
    ("PUT", "/report"): Route(
        _json(lambda access, fields=None: operations.set_report_fields(access, fields or {})),
        {"fields": dict},
    ),
    ("PUT", "/hold"): Route(
        _json(lambda access, seconds=3600: operations.hold(access, seconds)), {"seconds": int}
    ),
    ("DELETE", "/hold"): Route(_json(lambda access: operations.hold(access, 0))),
}
