"""What the date can be, by a server's certificates."""

import os
import socket
import ssl
from collections.abc import Iterator
from contextlib import closing, contextmanager

import pycurl

from abupdate import log
from abupdate.net.settings import HttpSettings

_NO_CHECK_TIME = 0x200000  # OpenSSL's X509_V_FLAG_NO_CHECK_TIME


def validity(
    host: str, port: int, proxy: str, link: HttpSettings, *, identify: bool
) -> tuple[int, int] | None:
    """From when to when a trusted chain for `host` is valid as a whole. No request is sent."""
    from cryptography import x509

    with log.ignoring(f"reading the date from {host}'s certificates", OSError, ValueError, pycurl.error):
        with _connected(host, port, proxy, link.timeout) as plain:
            chain = _verified_chain(plain, host, link, identify=identify)
        certificates = list(map(x509.load_der_x509_certificate, chain))
        start = max(certificate.not_valid_before_utc for certificate in certificates)
        # Or a CA that has long expired could send the clock anywhere.
        if start < (end := min(certificate.not_valid_after_utc for certificate in certificates)):
            return int(start.timestamp()), int(end.timestamp())
    return None


def _verified_chain(plain: socket.socket, host: str, link: HttpSettings, *, identify: bool) -> list[bytes]:
    """Through OpenSSL, since libcurl cannot leave out the dates alone."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.verify_flags |= _NO_CHECK_TIME
    context.load_default_certs()
    if link.ca_file:
        context.load_verify_locations(link.ca_file)
    if identify and link.client_certificate:
        context.load_cert_chain(link.client_certificate, link.client_key, password="")
    with context.wrap_socket(plain, server_hostname=host) as secured:
        # Python has it from 3.13 on, as every device does.
        return list(getattr(secured, "get_verified_chain", list)())


@contextmanager
def _connected(host: str, port: int, proxy: str, timeout: float) -> Iterator[socket.socket]:
    """libcurl knows the way, through a proxy too."""
    with closing(pycurl.Curl()) as curl:
        for option, value in {
            pycurl.URL: f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}",
            pycurl.CONNECT_ONLY: True,
            pycurl.CONNECTTIMEOUT: int(timeout) + 1,
            pycurl.PROXY: os.fsencode(proxy),
            pycurl.PROXYPORT: 80,
            pycurl.HTTPPROXYTUNNEL: True,
        }.items():
            curl.setopt(option, value)
        curl.perform()
        with socket.socket(fileno=os.dup(curl.getinfo(pycurl.LASTSOCKET))) as plain:
            plain.settimeout(timeout)
            yield plain
