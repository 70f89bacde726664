"""What the API can do. No route takes a URL or a path, or leaves out a signature or a health check."""

from collections.abc import Callable, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

from abupdate.device.record.outcome import Outcome, Result
from abupdate.service import operations
from abupdate.service.access import Access
from abupdate.service.policy import Request
from abupdate.sources.source import Goal

Answer = Mapping[str, Any]


class Route(NamedTuple):
    run: Callable[..., Any]  # returns an Answer, or bytes
    options: Mapping[str, type] = MappingProxyType({})
    takes_bundle: bool = False
    streams: bool = False  # its answer is followed by the events
    then: Callable[[Access], object] | None = None  # once the client has its answer


def _description(_: Access) -> bytes:
    return Path(__file__).with_name("openapi.json").read_bytes()


def _json(operation: Callable[..., Outcome]) -> Callable[..., Answer]:
    return lambda access, **options: operation(access, **options).as_json()


def _follow(goal: Goal) -> Callable[..., Answer]:
    return _json(lambda access, retry=False: operations.follow(access, Request(goal, retry)))


ROUTES = {
    ("GET", "/openapi.json"): Route(_description),
    ("GET", "/status"): Route(operations.status),
    ("GET", "/history"): Route(operations.history),
    ("GET", "/events"): Route(operations.status, streams=True),
    ("POST", "/check"): Route(_follow(Goal.CHECK)),
    ("POST", "/download"): Route(_follow(Goal.DOWNLOAD)),
    ("POST", "/install"): Route(_follow(Goal.INSTALL), {"retry": bool}),
    ("PUT", "/bundle"): Route(
        _json(lambda access, upload: operations.apply(access, upload, Request())), takes_bundle=True
    ),
    ("POST", "/cancel"): Route(_json(operations.cancel)),
    ("POST", "/commit"): Route(_json(operations.commit)),
    ("POST", "/reject"): Route(_json(operations.reject)),
    ("POST", "/rollback"): Route(
        _json(operations.rollback), {"version": str, "with_data": bool, "keep_data": bool}
    ),
    ("POST", "/reboot"): Route(
        _json(lambda access: Outcome(Result.DONE, access.boot.version, "")), then=operations.reboot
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
