"""One request through libcurl. Its answer is metered, and can neither trickle nor go on for ever."""

import email
import os
import re
import ssl
import sys
import threading
import time
import weakref
from collections.abc import Mapping
from functools import cache, partial

import pycurl

from abupdate import log
from abupdate.errors import Code, Error
from abupdate.net.settings import HttpSettings

# A server has to send this much within each timeout.
_LEAST = 4096
# For headers, and for the framing of chunks.
_OVERHEAD = 256 * 1024

CUT_SHORT = "the connection ended early"
_IMPROPER = "the answer is not proper HTTP"
# In these cases, curl's own words may quote the server or a proxy's password.
_CAUSES = {
    pycurl.E_COULDNT_RESOLVE_PROXY: "the proxy in http_proxy or https_proxy cannot be found",
    pycurl.E_PARTIAL_FILE: CUT_SHORT,
    pycurl.E_UNSUPPORTED_PROTOCOL: _IMPROPER,
    pycurl.E_FTP_WEIRD_SERVER_REPLY: _IMPROPER,  # not only FTP's, despite its name
    pycurl.E_BAD_CONTENT_ENCODING: _IMPROPER,
    pycurl.E_OUT_OF_MEMORY: _IMPROPER,  # a header that is too long
    100: _IMPROPER,  # the same in later versions; pycurl has no name for CURLE_TOO_LARGE
}


class Fault(Exception):
    """A failure that may pass."""

    def __init__(self, cause: str, *, curl_code: int = 0, retry_after: int = 0) -> None:
        super().__init__(cause)
        self.curl_code, self.retry_after = curl_code, retry_after


@cache
def _connections(process: int, thread: int) -> pycurl.CurlShare:
    """The open connections, which neither a fork nor another thread may use."""
    share = pycurl.CurlShare()
    share.setopt(pycurl.SH_SHARE, pycurl.LOCK_DATA_CONNECT)
    return share


def tls_options(link: HttpSettings, *, identify: bool) -> dict[int, object]:
    """The files are tried first, since curl with GnuTLS blames a bad one on the server."""
    context, loading = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), link.ca_file
    certificate, key = (link.client_certificate, link.client_key) if identify else (None, None)
    try:
        if loading:
            context.load_verify_locations(loading)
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
    system = ssl.get_default_verify_paths()  # PyPI's libcurl does not know them
    paths = {
        pycurl.CAINFO: link.ca_file or system.cafile,
        pycurl.CAPATH: system.capath,
        pycurl.SSLCERT: certificate,
        pycurl.SSLKEY: key,
    }
    return {
        pycurl.SSLVERSION: pycurl.SSLVERSION_TLSv1_2,
        **{option: os.fsencode(path) for option, path in paths.items() if path},
    }


def _meter(arrived: list[int], kind: int, data: bytes) -> None:
    if kind in (pycurl.INFOTYPE_HEADER_IN, pycurl.INFOTYPE_DATA_IN):
        arrived.append(len(data))


def _close(multi: pycurl.CurlMulti, curl: pycurl.Curl) -> None:
    """pycurl crashes if it is called back while it closes, or if Python ends with a transfer open."""
    curl.setopt(pycurl.VERBOSE, False)
    multi.remove_handle(curl)
    curl.close()
    multi.close()


class Transfer:
    """Made once the headers have come. The body moves only while it is read.

    curl's own limits on speed would not do: its rate starts afresh with each request,
    and any short burst restarts its timer for stalls.
    """

    def __init__(self, name: str, link: HttpSettings, options: Mapping[int, object]) -> None:
        self._name, self._link = name, link
        self._head, self._body = bytearray(), bytearray()
        self._arrived: list[int] = []
        self._allowance, self._waited, self._got = _OVERHEAD, 0.0, 0
        self._running = True
        self._curl, self._multi = pycurl.Curl(), pycurl.CurlMulti()
        for option, value in {
            pycurl.SHARE: _connections(os.getpid(), threading.get_ident()),
            # With HTTP/2 or a large buffer, curl would take in much that nobody has asked for.
            pycurl.HTTP_VERSION: pycurl.CURL_HTTP_VERSION_1_1,
            pycurl.BUFFERSIZE: 4096,
            pycurl.HEADERFUNCTION: self._head.extend,
            pycurl.WRITEFUNCTION: self._body.extend,
            pycurl.VERBOSE: True,
            pycurl.DEBUGFUNCTION: partial(_meter, self._arrived),  # which alone sees the framing of chunks
            **options,
        }.items():
            self._curl.setopt(option, value)
        self._multi.add_handle(self._curl)
        self.close = weakref.finalize(self, _close, self._multi, self._curl)
        try:
            while not (head := self._final_head()):
                if not self._advance():
                    raise Fault(CUT_SHORT)
        except BaseException:
            self.close()
            raise
        self.status: int = self._curl.getinfo(pycurl.RESPONSE_CODE)
        fields = email.message_from_string(head.partition("\n")[2])
        self.headers = {name.lower(): " ".join(value.split()) for name, value in fields.items()}
        chunked, length = "transfer-encoding" in self.headers, self.headers.get("content-length", "")
        self.length = int(length) if re.fullmatch("[0-9]{1,18}", length) and not chunked else None
        # Then a link that drops looks like the end.
        self.open_ended = self.status == 200 and self.length is None and not chunked

    def read(self, size: int) -> bytes:
        """Gives fewer bytes only at the end."""
        self._allowance = 2 * size + _OVERHEAD
        while len(self._body) < size and self._advance():
            pass
        data = bytes(self._body[:size])
        del self._body[:size]
        return data

    def _final_head(self) -> str:
        """Empty until it is whole. A proxy's head and interim ones may come before it."""
        head = self._head.decode("latin-1").rpartition("\nHTTP/")[2]
        return head if self._curl.getinfo(pycurl.RESPONSE_CODE) >= 200 and re.search(r"\n\r?\n", head) else ""

    def _advance(self) -> bool:
        """Takes in what has come, or waits a moment for it. False once the answer is whole."""
        if not self._running:
            for _, code, words in self._multi.info_read()[2]:
                raise self._failure(code, words)
            return False
        if self._waited > self._link.timeout:
            raise Fault("the server is too slow")
        if self._allowance <= 0:
            raise Fault(_IMPROPER)
        self._link.check_quota(1)
        start = time.monotonic()
        self._perform()
        if self._running and not self._arrived:
            due = self._multi.timeout()
            self._multi.select(min(0.1, due / 1000) if due >= 0 else 0.1)
        size = sum(self._arrived)
        self._arrived.clear()
        self._allowance -= size
        self._waited, self._got = self._waited + time.monotonic() - start, self._got + size
        if self._got >= _LEAST:
            self._waited, self._got = 0, 0
        self._link.count(size)
        return True

    def _perform(self) -> None:
        # pycurl would print a Ctrl-C that strikes in a callback, and carry on.
        raised: list[BaseException] = []
        hook, sys.excepthook = sys.excepthook, lambda kind, error, trace: raised.append(error)
        try:
            self._running = bool(self._multi.perform()[1])
        finally:
            sys.excepthook = hook
        if raised:
            raise raised[0]

    def _failure(self, code: int, words: str) -> Exception:
        cause = _CAUSES.get(code) or log.without_secrets(words) or f"curl's error {code}"
        message = f"cannot fetch {self._name}: {cause}"
        if code == pycurl.E_URL_MALFORMAT:
            return Error(message, hint="Check the URL.", code=Code.INVALID_ARGUMENT)
        if code == pycurl.E_PEER_FAILED_VERIFICATION:
            hint = "Check the server's certificate, and CAFile=."
            # "Not yet valid" and "has expired" are 9 and 10 in OpenSSL, and those bits in GnuTLS.
            if (verdict := self._curl.getinfo(pycurl.SSL_VERIFYRESULT)) in (9, 10) or verdict >> 9 & 3:
                hint = f"This machine's clock says {time.strftime('%Y-%m-%d')}; if that is wrong, set it."
            return Error(message, hint=hint, code=Code.TLS_FAILED)
        if code == pycurl.E_COULDNT_CONNECT and (number := self._curl.getinfo(pycurl.OS_ERRNO)):
            cause = os.strerror(number)
        return Fault(cause, curl_code=code)
