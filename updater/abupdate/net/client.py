"""HTTP requests: who gets the credentials, what is tried again, and what a failure is called."""

import base64
import email.utils
import os
import time
from collections.abc import Mapping
from contextlib import closing, suppress
from http.client import responses
from typing import NamedTuple
from urllib.parse import SplitResult, quote, unquote_to_bytes, urljoin, urlsplit

import pycurl

from abupdate import __version__, log, progress
from abupdate.errors import Code, Error, Outage
from abupdate.net import certified_time
from abupdate.net.settings import HttpSettings
from abupdate.net.transfer import Fault, Transfer, tls_options

# Seconds to wait before each further attempt.
BACKOFF = (1, 2, 4, 8, 16)
MAX_RETRY_AFTER = 300

# Seconds. curl races the two address families, but within one, an address may use up half of its time.
_QUICK_CONNECT = 4
_MAX_REDIRECTS = 10
_REDIRECTS = {301, 302, 303, 307, 308}
_TRANSIENT = {408, 425, 429, *range(500, 600)}
_TLS_ENDED = {pycurl.E_SSL_CONNECT_ERROR, pycurl.E_SEND_ERROR, pycurl.E_RECV_ERROR}
_COMPRESSIONS = {"br", "compress", "deflate", "gzip", "x-gzip", "zstd"}


class Refused(Error):
    """The server has answered, and asking again will not help."""

    code = Code.REFUSED

    status = 0
    date = ""  # by the server's clock


def _split(url: str) -> SplitResult:
    # The cause is not shown, since it may quote a password.
    with suppress(ValueError):
        parts = urlsplit(url)
        if parts.hostname and parts.port != 0:
            return parts
    raise Error(
        "the URL is not valid",
        hint="It needs a server's name, and a port must be a number.",
        code=Code.INVALID_ARGUMENT,
    )


def _origin(url: str) -> tuple[str, str | None, int]:
    parts = _split(url)
    return parts.scheme, parts.hostname, parts.port or (443 if parts.scheme == "https" else 80)


def _proxy(scheme: str) -> str:
    """curl alone would pass over HTTP_PROXY."""
    return os.environ.get(name := f"{scheme}_proxy", os.environ.get(name.upper(), ""))


def shown(url: str) -> str:
    """Without its login and its query, which may be secrets."""
    parts = _split(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"


class Reply(NamedTuple):
    status: int
    etag: str
    body: bytes


class Client:
    """For one URL."""

    def __init__(self, url: str, link: HttpSettings) -> None:
        self.name, self._url, self._link = shown(url), url, link
        self._delays = iter(BACKOFF)

    def open(self, headers: Mapping[str, str], method: str = "GET", body: bytes | None = None) -> Transfer:
        """Raises a Fault if `wait_out` should judge it."""
        url = self._url
        # curl could follow redirects, but would show the client certificate to each server.
        for _ in range(_MAX_REDIRECTS):
            answer = self._send_timely(url, headers, method, body)
            compressed = answer.headers.get("content-encoding", "").lower() in _COMPRESSIONS
            if answer.status == 304 or (answer.status < 300 and not compressed):
                return answer
            answer.close()
            if (
                answer.status not in _REDIRECTS
                or "location" not in answer.headers
                or not self._link.redirects
            ):
                raise self._failure(answer)
            try:
                url = urljoin(url, answer.headers["location"])
            except ValueError:
                url = ""
            if not url.lower().startswith(("http://", "https://")):
                break
        what = "in circles" if url.lower().startswith("http") else "away from HTTP"
        raise Error(
            f"cannot fetch {self.name}: the server redirects {what}",
            hint="Check the server.",
            code=Code.BAD_ANSWER,
        )

    def _send_timely(self, url: str, headers: Mapping[str, str], method: str, body: bytes | None) -> Transfer:
        """The clock may be moved to where the certificate is valid. The request is then verified as ever."""
        try:
            return self._send(url, headers, method, body)
        except Error as error:
            if error.code is not Code.TLS_FAILED or not (move_clock := self._link.move_clock):
                raise
            _, host, port = _origin(url)
            host, at_home = (host or "").encode("idna").decode(), self._is_home(url)
            span = certified_time.validity(host, port, _proxy("https"), self._link, identify=at_home)
            if not span or not move_clock(*span):
                raise
        return self._send(url, headers, method, body)

    def _is_home(self, url: str) -> bool:
        return _origin(url) == _origin(self._link.home or self._url)

    def _send(self, url: str, headers: Mapping[str, str], method: str, body: bytes | None) -> Transfer:
        link, parts = self._link, _split(url)
        at_home = self._is_home(url)
        asked = " ".join([method, shown(url), headers.get("Range", "")]).strip()
        # libcurl signs every header that it is given, and some hosts' proxies rewrite this one.
        headers = {**headers, **({} if link.s3 else {"Accept-Encoding": "identity"})}
        login = _split(self._url).netloc.rpartition("@")[0]
        if login and _origin(url) == _origin(self._url):
            headers["Authorization"] = f"Basic {base64.b64encode(unquote_to_bytes(login)).decode()}"
        elif at_home and link.authorization:
            headers["Authorization"] = link.authorization
        try:
            host = (parts.hostname or "").encode("idna").decode()  # not every libcurl can
        except UnicodeError:
            message = f"cannot fetch {self.name}: the server's name is not valid"
            raise Error(message, hint="Check the URL.", code=Code.INVALID_ARGUMENT) from None
        server = (f"[{host}]" if ":" in host else host) + (f":{parts.port}" if parts.port else "")
        plain = parts._replace(netloc=server, fragment="").geturl()
        options: dict[int, object] = {
            pycurl.URL: quote(plain, safe="%/:?@!$&'()*+,;=[]", errors="surrogateescape"),
            pycurl.CUSTOMREQUEST: method,
            pycurl.USERAGENT: f"abupdate/{__version__}",
            pycurl.HTTPHEADER: [f"{name}: {value}".encode("latin-1") for name, value in headers.items()],
            pycurl.PROXY: os.fsencode(_proxy(parts.scheme)),
            pycurl.PROXYPORT: 80,  # curl would guess 1080
            **({pycurl.NOBODY: True} if method == "HEAD" else {}),
            **({} if body is None else {pycurl.POSTFIELDS: body}),
            **(tls_options(link, identify=at_home) if parts.scheme == "https" else {}),
        }
        if link.s3 and at_home:
            options[pycurl.AWS_SIGV4] = f"aws:amz:{link.s3.region}:s3"
            options |= {pycurl.USERNAME: link.s3.key_id, pycurl.PASSWORD: link.s3.secret}
        log.debug(f"request: {asked}")
        try:
            answer = Transfer(self.name, link, {**options, pycurl.CONNECTTIMEOUT: _QUICK_CONNECT})
        except Fault as fault:
            if fault.curl_code != pycurl.E_OPERATION_TIMEDOUT:
                raise
            log.ignored(f"connecting quickly to {parts.hostname}", fault)
            answer = Transfer(self.name, link, {**options, pycurl.CONNECTTIMEOUT: int(link.timeout) + 1})
        log.debug(f"answer: {_status(answer)}" + (f", {answer.length} bytes" if answer.length else ""))
        return answer

    def _failure(self, answer: Transfer) -> Exception:
        if answer.status < 300:
            encoding = answer.headers["content-encoding"]
            # It is not unpacked: no byte is decoded before it has been authenticated.
            return Error(
                f"cannot fetch {self.name}: it comes with Content-Encoding: {encoding}",
                hint="Turn off the server's compression for this folder.",
                code=Code.BAD_ANSWER,
            )
        cause = _status(answer)
        if answer.status in _TRANSIENT:
            return Fault(cause, retry_after=_retry_after(answer.headers))
        what = "the token and the client certificate" if answer.status in (400, 401, 403) else "the server"
        refusal = Refused(f"cannot fetch {self.name}: {cause}", hint=f"Check the URL, and {what}.")
        refusal.status, refusal.date = answer.status, answer.headers.get("date", "")
        return refusal

    def got_further(self) -> None:
        self._delays = iter(BACKOFF)

    def wait_out(self, fault: Fault) -> None:
        """Waits before the next attempt. Raises if there is to be none."""
        log.debug(
            f"failed: {self.name}: {fault}"
            + (f" (curl's error {fault.curl_code})" if fault.curl_code else "")
        )
        delay, asked = next(self._delays, None), fault.retry_after
        if delay is None or asked > MAX_RETRY_AFTER or not self._link.patient:
            hint = "Run the command again later."
            # curl has the same codes for a link that drops and a server that ends TLS on purpose.
            if _split(self._url).scheme == "https" and fault.curl_code in _TLS_ENDED:
                hint += " If the server wants a client certificate, check ClientCertificate=."
            outage = Outage(f"cannot fetch {self.name}: {fault}", hint=hint)
            outage.retry_after = asked
            raise outage from fault
        progress.warn(f"{self.name}: {fault}; trying again in {max(delay, asked)} s")
        time.sleep(max(delay, asked))

    def ask(
        self, headers: Mapping[str, str], *, most: int, method: str = "GET", body: bytes | None = None
    ) -> Reply:
        """For a small document. One that comes without a length counts once it has twice ended alike."""
        ends: list[int] = []
        while True:
            try:
                with closing(self.open(headers, method, body)) as answer:
                    data = answer.read(most + 1)
            except Fault as fault:
                self.wait_out(fault)
                continue
            if len(data) > most:
                raise Error(
                    f"cannot fetch {self.name}: it is larger than {progress.format_size(most)}",
                    hint="Check the URL.",
                    code=Code.BAD_ANSWER,
                )
            doubtful = answer.open_ended and method == "GET" and len(data) not in ends
            if not doubtful or not self._link.patient or len(ends) == len(BACKOFF):
                return Reply(answer.status, answer.headers.get("etag", ""), data)
            ends.append(len(data))


def _status(answer: Transfer) -> str:
    """Not in the server's own words, which may repeat a token."""
    return f"HTTP {answer.status} {responses.get(answer.status, '')}".strip()


def _retry_after(headers: Mapping[str, str]) -> int:
    """A date is counted from the server's own, as this machine may have no clock."""
    if text := headers.get("retry-after"):
        with log.ignoring("reading Retry-After", ValueError, TypeError, OverflowError):
            if text.isdecimal():
                return int(text)
            then, now = map(email.utils.parsedate_to_datetime, (text, headers.get("date", "")))
            return int((then - now).total_seconds())
    return 0
