"""hawkBit's Direct Device Integration API, version 1."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple
from urllib.parse import quote, urlsplit

from abupdate.errors import Code, Error
from abupdate.net.client import Client, Refused
from abupdate.net.settings import HttpSettings
from abupdate.release.source import is_web
from abupdate.sources.network import hurried

# The server refuses more.
_MOST_LINES, _LONGEST_LINE, _LONGEST_ATTRIBUTE = 50, 512, 128
_LARGEST_ANSWER = 1024**2
# A slip in the server's settings can be corrected only at the next poll.
_LONGEST_INTERVAL = 7 * 86400
_INTERVALS = (
    r"(?:(\d{1,9}):)?(\d{1,9}):(\d\d?):(\d\d?)(?:\.\d+)?",
    r"P(?:(\d{1,9})D)?(?:T(?:(\d{1,9})H)?(?:(\d{1,9})M)?(?:(\d{1,9})(?:\.\d+)?S)?)?",
)


class Poll(NamedTuple):
    interval: int  # 0 if the server has named none that can be read
    wants_attributes: bool
    # The number of the action that each is about.
    deployment: int | None
    cancellation: int | None
    confirmation: int | None


class Deployment(NamedTuple):
    download: bool
    update: bool
    window_open: bool
    bundles: dict[str, str]  # the URL of each, by its hash


def seconds_of(interval: object) -> int:
    """hawkBit writes [d:]HH:mm:ss, or ISO 8601. Anything else gives 0."""
    for pattern in _INTERVALS:
        if match := re.fullmatch(pattern, str(interval).strip(), re.ASCII | re.IGNORECASE):
            days, hours, minutes, seconds = (int(part or 0) for part in match.groups())
            return min(((days * 24 + hours) * 60 + minutes) * 60 + seconds, _LONGEST_INTERVAL)
    return 0


class Ddi:
    def __init__(self, tenant_url: str, controller: str, http: HttpSettings) -> None:
        self._parts, self._http = urlsplit(tenant_url), http
        self._base = f"{self._parts.path.rstrip('/')}/controller/v1/{quote(controller, safe='')}"

    def hurry(self) -> None:
        self._http = hurried(self._http)

    def _url(self, path: str) -> str:
        """Not by the links in its answers: behind a proxy they may name another server, port or scheme."""
        return self._parts._replace(path=self._base + path).geturl()

    def _artifact_url(self, link: str) -> str:
        """A link to another store, such as a CDN, stays as it is. That gets no credentials."""
        if not is_web(link):  # a path would have the device read its own files
            raise ValueError(link)
        parts = urlsplit(link)
        own = re.search(r"/controller/v1/.+(/softwaremodules/\d+/artifacts/[^/]+)$", parts.path)
        return self._url(own[1]) if own and not parts.query else link

    @contextmanager
    def _exchange(self, path: str, method: str = "GET", values: object = None) -> Iterator[Any]:
        url = self._url(path)
        # No update waits for a report. The next poll repeats those that matter.
        client = Client(url, self._http if method == "GET" else replace(self._http, patient=False))
        headers = {"Accept": "application/hal+json, application/json"}
        body = None if values is None else json.dumps(values).encode()
        headers |= {"Content-Type": "application/json"} if body else {}
        reply = client.ask(headers, most=_LARGEST_ANSWER, method=method, body=body)
        try:
            yield None if body else json.loads(reply.body)
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            hint = (
                "Check that HawkBit= is the server's URL and the tenant. A captive portal may be in the way."
            )
            raise Error(
                f"{client.name} does not answer as hawkBit does", hint=hint, code=Code.BAD_ANSWER
            ) from None

    def poll(self) -> Poll:
        """The first one registers the device."""
        with self._exchange("") as answer:
            links = answer.get("_links") or {}
            interval = seconds_of(answer["config"].get("polling", {}).get("sleep"))
            actions = (
                int(urlsplit(links[name]["href"]).path.rpartition("/")[2]) if name in links else None
                for name in ("deploymentBase", "cancelAction", "confirmationBase")
            )
            return Poll(interval, "configData" in links, *actions)

    def send_attributes(self, attributes: dict[str, str]) -> None:
        data = {name: value[:_LONGEST_ATTRIBUTE] for name, value in attributes.items()}
        try:
            self._send("/configData", "PUT", {"mode": "merge", "data": data})
        except Refused as refusal:
            # It refuses them all for one character, such as the ~ of a pre-release.
            plain = {name: re.sub(r"[^A-Za-z0-9. _-]", "-", value) for name, value in data.items()}
            if refusal.status != 400 or plain == data:
                raise
            self._send("/configData", "PUT", {"mode": "merge", "data": plain})

    def _send(self, path: str, method: str, values: object) -> None:
        with self._exchange(path, method, values):
            pass

    def deployment(self, action: int) -> Deployment:
        with self._exchange(f"/deploymentBase/{action}") as answer:
            plan, bundles = answer["deployment"], {}
            for artifact in (artifact for chunk in plan["chunks"] for artifact in chunk.get("artifacts", [])):
                if artifact["filename"].lower().endswith(".abu"):
                    links = artifact["_links"]
                    link = (links.get("download") or links["download-http"])["href"]
                    bundles[str(artifact["hashes"]["sha1"])] = self._artifact_url(link)
            download, update = (plan.get(part) != "skip" for part in ("download", "update"))
            return Deployment(download, update, plan.get("maintenanceWindow") == "available", bundles)

    def tell(
        self,
        action: int,
        execution: str,
        lines: Sequence[str],
        *,
        finished: str = "none",
        progress: tuple[int, int] | None = None,
        about: str = "deploymentBase",
    ) -> None:
        result: dict[str, object] = {"finished": finished}
        if progress:
            result["progress"] = {"cnt": progress[0], "of": progress[1]}
        # The server takes what looks like a tag for an attack.
        details = [re.sub(r"<(?=\S)", "< ", line)[:_LONGEST_LINE] for line in lines if line.strip()]
        status = {"execution": execution, "result": result, "details": details[:_MOST_LINES]}
        try:
            self._send(f"/{about}/{action}/feedback", "POST", {"status": status})
        except Refused as refusal:
            if refusal.status == 410:  # closed already, by an earlier message whose answer was lost
                return
            if not details or execution not in ("closed", "rejected"):
                raise
            # A firewall, or the server's quota, may object to the lines alone.
            self.tell(action, execution, [], finished=finished, about=about)
