"""Addresses, reused connections, proxies and TLS."""

import os
import signal
import socket
import ssl
import subprocess
import sys
import time
from contextlib import closing, contextmanager

import pycurl
import pytest

from abupdate.errors import Code, Error, Outage
from abupdate.net import client, transfer
from abupdate.net.client import Client
from abupdate.net.settings import HttpSettings
from abupdate.net.web import WebSource
from abupdate.vm.server import FileServer, RangeHandler
from sites import certificate, free_port
from trees import noise, put

ENVIRONMENT = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}


class Echo(RangeHandler):
    """Keeps its connections open. It answers /echo with the method, the target and the body."""

    protocol_version = "HTTP/1.1"

    def setup(self):
        super().setup()
        self.server.accepted.append(self.connection)

    def do_GET(self):
        if "/echo" not in self.path:
            return super().do_GET()
        body = f"{self.command} {self.path} ".encode() + self.rfile.read(
            int(self.headers["Content-Length"] or 0)
        )
        self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body))
        return None

    do_PUT = do_POST = do_GET


@contextmanager
def serving(context=None):
    with FileServer(Echo) as server:
        server.accepted = []
        accept = server.get_request

        def secured():
            connection, address = accept()
            return context.wrap_socket(connection, server_side=True), address

        server.get_request = secured if context else accept
        server.url = f"{'https' if context else 'http'}://127.0.0.1:{server.server_port}"
        yield server


@pytest.fixture
def echo():
    with serving() as server:
        yield server


def ask(url, method="GET", body=None, **settings):
    return (
        Client(url, HttpSettings(patient=False, **settings)).ask({}, most=999, method=method, body=body).body
    )


def test_all_clients_of_a_process_share_a_connection(echo, tmp_path):
    path = echo.offer(put(tmp_path, "file", data := noise(1, 300_000)))
    assert ask(f"{echo.url}/echo", "PUT", b"a\0b") == b"PUT /echo a\0b"
    with closing(WebSource(echo.url + path, HttpSettings())) as source:
        assert source.read(200_000, 90_000) + source.read(10, 5) == data[200_000:290_000] + data[10:15]
    assert ask(f"{echo.url}/echo") == b"GET /echo "
    assert len(echo.accepted) == 1


def test_a_connection_that_the_server_has_closed_costs_no_attempt(echo):
    ask(f"{echo.url}/echo")
    echo.accepted[0].shutdown(socket.SHUT_RDWR)
    assert ask(f"{echo.url}/echo", "POST", b"a") == b"POST /echo a"


def test_a_report_can_be_sent_in_the_middle_of_a_download(echo, tmp_path):
    path = echo.offer(put(tmp_path, "file", data := noise(1, 2_000_000)))
    with closing(WebSource(echo.url + path, HttpSettings(patient=False, timeout=0.5))) as source:
        first = source.read(0, 1000, until=len(data))
        assert ask(f"{echo.url}/echo", "POST", b"a") == b"POST /echo a"
        time.sleep(0.6)  # the reader's own pauses are not the server's
        assert first + source.read(1000, len(data) - 1000) == data
    assert echo.requests == 1


@contextmanager
def swallowing(address, port):
    """A listener with a full queue drops further connections in silence."""
    with socket.create_server((address, port), backlog=0), socket.create_connection((address, port)):
        yield


def resolve(monkeypatch, port, addresses):
    make = pycurl.Curl

    def curl():
        (handle := make()).setopt(pycurl.RESOLVE, [f"updates.test:{port}:{addresses}"])
        return handle

    monkeypatch.setattr(pycurl, "Curl", curl)
    monkeypatch.setenv("no_proxy", "updates.test")
    return f"http://updates.test:{port}/echo"


@pytest.mark.parametrize("first", ["127.0.0.2", "[::ffff:127.0.0.2]"])
def test_an_address_that_swallows_connections_is_passed_over(echo, monkeypatch, first):
    url, start = resolve(monkeypatch, echo.server_port, f"{first},127.0.0.1"), time.monotonic()
    with swallowing("127.0.0.2", echo.server_port):
        assert {ask(url) for _ in range(10)} == {b"GET /echo "}
    assert time.monotonic() - start < 10
    assert len(echo.accepted) == 1


def test_a_slow_link_has_the_whole_timeout_to_connect(monkeypatch, tmp_path):
    monkeypatch.setattr(client, "_QUICK_CONNECT", 1)
    context = server_context(tmp_path, certificate(tmp_path, "ca"))
    wrap = context.wrap_socket
    context.wrap_socket = lambda *arguments, **options: time.sleep(1.5) or wrap(*arguments, **options)
    with serving(context) as server:
        assert ask(f"{server.url}/echo", ca_file=tmp_path / "ca.pem") == b"GET /echo "


def test_a_closed_port_is_an_outage():
    with pytest.raises(Outage, match="Connection refused"):
        ask(f"http://127.0.0.1:{free_port()}/")


@pytest.mark.parametrize("variable", ["http_proxy", "HTTP_PROXY"])
def test_a_proxy_comes_from_the_environment(echo, monkeypatch, variable):
    monkeypatch.delenv("http_proxy", raising=False)
    monkeypatch.setenv(variable, echo.url)
    monkeypatch.setenv("no_proxy", "example.test")
    assert ask(f"{echo.url}/echo") == f"GET {echo.url}/echo ".encode()
    monkeypatch.setenv("no_proxy", "example.test,127.0.0.1")
    assert ask(f"{echo.url}/echo") == b"GET /echo "


@pytest.mark.parametrize(
    ("host", "sent"), [("b\u00fcro.test:81", "xn--bro-hoa.test:81"), ("[::1]:81", "[::1]:81")]
)
def test_a_server_s_name_is_sent_in_ascii(echo, monkeypatch, host, sent):
    monkeypatch.setenv("http_proxy", echo.url)
    monkeypatch.setenv("no_proxy", "example.test")
    assert ask(f"http://{host}/echo") == f"GET http://{sent}/echo ".encode()


@pytest.mark.parametrize("proxy", ["me:secret@127.0.0.1:port", "odd://me:secret@127.0.0.1:1"])
def test_a_bad_proxy_is_named_without_its_password(echo, monkeypatch, proxy):
    monkeypatch.setenv("http_proxy", proxy)
    monkeypatch.setenv("no_proxy", "example.test")
    with pytest.raises(Error, match="proxy") as caught:
        ask(f"{echo.url}/echo")
    assert "secret" not in str(caught.value)


def server_context(folder, authority, **dates):
    certificate(folder, "server", authority, **dates)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_verify_locations(folder / "ca.pem")
    context.load_cert_chain(folder / "server.pem", folder / "server.key")
    return context


@pytest.mark.parametrize(
    ("from_day", "ca", "hint"), [(-1, "other", "CAFile="), (3, "ca", "clock"), (-30, "ca", "clock")]
)
def test_a_server_s_bad_certificate_is_explained(tmp_path, from_day, ca, hint):
    certificate(tmp_path, "other")
    context = server_context(tmp_path, certificate(tmp_path, "ca"), from_day=from_day)
    with serving(context) as server, pytest.raises(Error) as caught:
        ask(f"{server.url}/echo", ca_file=tmp_path / f"{ca}.pem")
    assert caught.value.code == Code.TLS_FAILED
    assert hint in caught.value.hint


def test_a_private_ca_is_trusted_beside_the_system_s(tmp_path, monkeypatch):
    certificate(tmp_path, "private")
    context = server_context(tmp_path, certificate(tmp_path, "ca"))
    # OpenSSL looks for a CA under the hash of its name, which is CN=ca.
    put(tmp_path, "system/56c899cd.0", (tmp_path / "ca.pem").read_bytes())
    monkeypatch.setenv("SSL_CERT_DIR", str(tmp_path / "system"))
    with serving(context) as server:
        assert ask(f"{server.url}/echo", ca_file=tmp_path / "private.pem") == b"GET /echo "


def test_the_client_certificate_goes_only_to_its_server(tmp_path):
    context = server_context(tmp_path, authority := certificate(tmp_path, "ca"))
    context.verify_mode = ssl.CERT_REQUIRED
    certificate(tmp_path, "device", authority)
    both = put(tmp_path, "both", b"".join(path.read_bytes() for path in sorted(tmp_path.glob("device.*"))))
    settings = {"ca_file": tmp_path / "ca.pem", "client_certificate": both}
    with serving(context) as server:
        assert ask(f"{server.url}/echo", **settings) == b"GET /echo "
        with pytest.raises(Error) as caught:
            ask(f"{server.url}/echo", home="https://example.test/stable", **settings)
    assert "ClientCertificate=" in caught.value.hint


def test_a_signal_inside_a_callback_is_not_lost(echo, monkeypatch, capfd):
    monkeypatch.setattr(transfer, "_meter", lambda *arguments: signal.raise_signal(signal.SIGINT))
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            ask(f"{echo.url}/echo")
    finally:
        signal.signal(signal.SIGINT, before)
    assert "KeyboardInterrupt" not in capfd.readouterr().err


def test_python_can_end_with_a_download_open(echo, tmp_path):
    script = "import sys; from abupdate.net import web; "
    script += "(source := web.WebSource(sys.argv[1], web.HttpSettings())).read(1, 10, until=2_000_000)"
    url = echo.url + echo.offer(put(tmp_path, "file", bytes(2_000_000)))
    assert subprocess.run([sys.executable, "-c", script, url], env=ENVIRONMENT).returncode == 0


def test_status_does_not_load_curl(tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "abupdate", "status", "--disk", tmp_path / "none"]
    loaded = subprocess.run(command, capture_output=True, text=True, env=ENVIRONMENT).stderr
    assert "abupdate.service.status" in loaded
    assert "pycurl" not in loaded
