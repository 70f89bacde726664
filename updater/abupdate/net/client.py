"""HTTP requests: who gets the credentials, what is tried again, and what a failure is called."""

import base64
import email.utils
import http.client
import ssl
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import SplitResult, quote, unquote_to_bytes, urljoin, urlsplit

from abupdate import __version__, progress
from abupdate.errors import Code, Error, Outage
from abupdate.net.pacing import Answer
from abupdate.net.settings import HttpSettings

# Seconds to wait before each further attempt.
BACKOFF = (1, 2, 4, 8, 16)
MAX_RETRY_AFTER = 300
FAULTS = (OSError, http.client.HTTPException)

_MAX_REDIRECTS = 10
_REDIRECTS = {301, 302, 303, 307, 308}
_TRANSIENT = {408, 425, 429, 500, 502, 503, 504}
_CERTIFICATE_DATES = {9, 10}  # OpenSSL's "not yet valid" and "has expired"


class Refused(Error):
    """The server has answered, and asking again will not help."""

    code = Code.REFUSED

    status = 0


class _Busy(OSError):
    seconds = 0  # that the server asks us to wait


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


def shown(url: str) -> str:
    """Without its login and its query, which may be secrets."""
    parts = _split(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"


@cache
def _context(ca_file: Path | None, certificate: Path | None, key: Path | None) -> ssl.SSLContext:
    context = ssl.create_default_context()
    # Many private CAs lack an extension that this flag asks for, and that curl does not.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    loading = ca_file
    try:
        if ca_file:
            context.load_verify_locations(ca_file)
        if loading := certificate:
            context.load_cert_chain(loading, key, password="")
    except OSError as error:
        cause = (
            "it is not PEM, or its key does not fit" if isinstance(error, ssl.SSLError) else error.strerror
        )
        hint = "Check CAFile=, ClientCertificate= and ClientKey=. A key must have no passphrase."
        raise Error(
            f"cannot use the certificate {loading}: {cause}", hint=hint, code=Code.BAD_SETTING
        ) from None
    return context


class _Handler(urllib.request.AbstractHTTPHandler):
    def __init__(self, link: HttpSettings, *, at_home: bool) -> None:
        super().__init__()
        self._link = link
        self._identity = (link.client_certificate, link.client_key) if at_home else (None, None)

    def _connect(self, kind: Callable[..., Any], host: str, **options: Any) -> Any:
        connection = kind(host, **options)
        connection.response_class = partial(Answer, self._link)
        return connection

    def http_open(self, request: urllib.request.Request) -> http.client.HTTPResponse:
        return self.do_open(partial(self._connect, http.client.HTTPConnection), request)

    def https_open(self, request: urllib.request.Request) -> http.client.HTTPResponse:
        context = _context(self._link.ca_file, *self._identity)
        return self.do_open(partial(self._connect, http.client.HTTPSConnection, context=context), request)

    http_request = https_request = urllib.request.AbstractHTTPHandler.do_request_


class Reply(NamedTuple):
    status: int
    etag: str
    body: bytes


class Client:
    """For one URL."""

    def __init__(self, url: str, link: HttpSettings) -> None:
        self.name, self._url, self._link = shown(url), url, link
        self._delays = iter(BACKOFF)

    def open(
        self, headers: Mapping[str, str], method: str = "GET", body: bytes | None = None
    ) -> http.client.HTTPResponse:
        """Follows redirects. Raises one of FAULTS if `wait_out` should judge it."""
        url = self._url
        for _ in range(_MAX_REDIRECTS):
            response = self._send(url, headers, method, body)
            if response.status < 300 or response.status == 304:
                return response
            response.close()
            if response.status not in _REDIRECTS or "Location" not in response.headers:
                raise self._failure(response)
            url = ""
            with suppress(ValueError):
                url = urljoin(response.url, response.headers["Location"])
            if not url.lower().startswith(("http://", "https://")):
                break
        what = "in circles" if url.lower().startswith("http") else "away from HTTP"
        raise Error(
            f"cannot fetch {self.name}: the server redirects {what}",
            hint="Check the server.",
            code=Code.BAD_ANSWER,
        )

    def _send(
        self, url: str, headers: Mapping[str, str], method: str, body: bytes | None
    ) -> http.client.HTTPResponse:
        link, parts = self._link, _split(url)
        at_home = _origin(url) == _origin(link.home or self._url)
        headers = {**headers, "User-Agent": f"abupdate/{__version__}"}
        login = _split(self._url).netloc.rpartition("@")[0]
        if login and _origin(url) == _origin(self._url):
            headers["Authorization"] = f"Basic {base64.b64encode(unquote_to_bytes(login)).decode()}"
        elif at_home and link.authorization:
            headers["Authorization"] = link.authorization
        plain = parts._replace(netloc=parts.netloc.rpartition("@")[2], fragment="").geturl()
        plain = quote(plain, safe="%/:?@!$&'()*+,;=[]", errors="surrogateescape")
        opener = urllib.request.OpenerDirector()
        for handler in (urllib.request.ProxyHandler(), urllib.request.UnknownHandler()):
            opener.add_handler(handler)
        opener.add_handler(_Handler(link, at_home=at_home))
        try:
            request = urllib.request.Request(plain, body, headers, method=method)
            response: http.client.HTTPResponse = opener.open(request, timeout=link.timeout)
        except (ValueError, http.client.InvalidURL):
            hint = "Check both, and the variables http_proxy and https_proxy."
            raise Error(
                f"cannot fetch {self.name}: its URL or its proxy is not valid",
                hint=hint,
                code=Code.INVALID_ARGUMENT,
            ) from None
        return response

    def _failure(self, response: http.client.HTTPResponse) -> Exception:
        # Not the server's own words, which may repeat a token.
        cause = f"HTTP {response.status} {http.client.responses.get(response.status, '')}".strip()
        if response.status in _TRANSIENT:
            busy = _Busy(cause)
            busy.seconds = _retry_after(response)
            return busy
        what = "the token and the client certificate" if response.status in (400, 401, 403) else "the server"
        refusal = Refused(f"cannot fetch {self.name}: {cause}", hint=f"Check the URL, and {what}.")
        refusal.status = response.status
        return refusal

    def got_further(self) -> None:
        self._delays = iter(BACKOFF)

    def wait_out(self, fault: Exception) -> None:
        """Waits before the next attempt. Raises if there is to be none."""
        reason = fault.reason if isinstance(fault, urllib.error.URLError) else fault
        if isinstance(reason, ssl.SSLCertVerificationError):
            hint = "Check the server's certificate, and CAFile=."
            if reason.verify_code in _CERTIFICATE_DATES:
                hint = f"This machine's clock says {time.strftime('%Y-%m-%d')}; if that is wrong, set it."
            raise Error(
                f"cannot fetch {self.name}: {reason.verify_message}", hint=hint, code=Code.TLS_FAILED
            ) from None
        if isinstance(reason, ssl.SSLError) and "ALERT" in (alert := getattr(reason, "reason", None) or ""):
            cause = f"the server ends TLS with {alert.partition('ALERT_')[2].replace('_', ' ').lower()}"
            raise Error(
                f"cannot fetch {self.name}: {cause}", hint="Check ClientCertificate=.", code=Code.TLS_FAILED
            ) from None
        cause = getattr(reason, "strerror", None) or str(reason)
        if isinstance(reason, http.client.HTTPException) and not isinstance(reason, OSError):
            cause = "the answer is cut short, or is not proper HTTP"
        asked = reason.seconds if isinstance(reason, _Busy) else 0
        delay = next(self._delays, None)
        if delay is None or asked > MAX_RETRY_AFTER or not self._link.patient:
            outage = Outage(f"cannot fetch {self.name}: {cause}", hint="Run the command again later.")
            outage.retry_after = asked
            raise outage from None
        progress.warn(f"{self.name}: {cause}; trying again in {max(delay, asked)} s")
        time.sleep(max(delay, asked))

    def ask(
        self, headers: Mapping[str, str], *, most: int, method: str = "GET", body: bytes | None = None
    ) -> Reply:
        """For a small document."""
        while True:
            try:
                with closing(self.open(headers, method, body)) as response:
                    data = response.read(most + 1)
                    if len(data) > most:
                        raise Error(
                            f"cannot fetch {self.name}: it is larger than {progress.format_size(most)}",
                            hint="Check the URL.",
                            code=Code.BAD_ANSWER,
                        )
                    if response.length:
                        raise ConnectionError("the connection ended early")
                    return Reply(response.status, response.headers.get("ETag", ""), data)
            except FAULTS as fault:
                self.wait_out(fault)


def _retry_after(response: http.client.HTTPResponse) -> int:
    """A date is counted from the server's own, as this machine may have no clock."""
    text = response.headers.get("Retry-After", "")
    with suppress(ValueError, TypeError):
        if text.isdecimal():
            return int(text)
        then, now = map(email.utils.parsedate_to_datetime, (text, response.headers.get("Date", "")))
        return int((then - now).total_seconds())
    return 0
