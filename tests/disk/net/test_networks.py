"""TLS, tokens and proxies, against nginx."""

import json
import os
import select
import socket
import time
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from abupdate.errors import Error
from abupdate.net import transfer
from abupdate.net.client import Client
from abupdate.net.settings import HttpSettings
from abupdate.sources import clock
from abupdate.vm.server import FileServer, RangeHandler
from sites import certificate
from trees import bundle_of, noise, put

pytestmark = pytest.mark.strategy("snapshot")

TOKEN = "s3cret.t0ken"
KEPT = "/run/abupdate/state"


class Proxy(RangeHandler):
    """For tunnels to the loopback. It counts their bytes, which are those of TLS."""

    def do_CONNECT(self):
        self.server.requests += 1
        with socket.create_connection(("127.0.0.1", int(self.path.rpartition(":")[2]))) as far:
            self.send_response(200)
            self.end_headers()
            other = {far: self.connection, self.connection: far}
            while data := (ready := select.select(other, [], [])[0][0]).recv(65536):
                self.server.bytes_sent += len(data)
                other[ready].sendall(data)


@pytest.fixture
def settings(card, site, releases):
    """Those with which the device gets through."""
    authority = certificate(site.work, "ca")
    certificate(site.work, "server", authority)
    certificate(site.work, "early", authority, from_day=3)
    state = card.run / "state"
    certificate(state, "device", authority)
    certificate(state, "stranger", certificate(state, "other-ca"))
    put(card.root, "etc/ca.pem", (site.work / "ca.pem").read_bytes())
    put(state, "token", f"\ufeff{TOKEN}\r\n")
    put(state, "old-token", f"{TOKEN}-old")
    put(state, "two-tokens", f"{TOKEN}\n{TOKEN}\n")
    for number in (1, 2):
        site.publish(releases.bundle(number))
    return {
        "Channel": f"https://127.0.0.1:{site.port}/stable?key={TOKEN}",
        "CAFile": "/etc/ca.pem",
        "ClientCertificate": f"{KEPT}/device.pem",
        "ClientKey": f"{KEPT}/device.key",
        "TokenFile": f"{KEPT}/token",
    }


@contextmanager
def guarded(site, name="server"):
    directives = f"""
        ssl_certificate {site.work}/{name}.pem; ssl_certificate_key {site.work}/{name}.key;
        ssl_client_certificate {site.work}/ca.pem; ssl_verify_client on;
        if ($http_authorization != "Bearer {TOKEN}") {{ return 401 $http_authorization; }}
        if ($arg_key != "{TOKEN}") {{ return 403; }}"""
    with site.serve(directives, "ssl"):
        yield


def test_an_update_through_all_guards_and_a_proxy(card, site, settings, cli):
    card.configure(**settings)
    card.power_off()
    with guarded(site), FileServer(Proxy) as proxy:
        environment = {**os.environ, "https_proxy": f"http://127.0.0.1:{proxy.server_port}", "no_proxy": ""}
        reply = cli("apply", "--disk", card.path, env=environment)
        assert len(site.hits()) > proxy.requests == 1  # the index and the bundle share a tunnel
        assert TOKEN not in reply.stdout + reply.stderr
        cli("check", "--disk", card.path, env={**environment, "no_proxy": "127.0.0.1"})
        assert site.hits()
    assert card.boot() == 2
    assert card.commit() == "done"


def test_each_refusal_is_explained_and_shows_no_secret(card, site, settings, capsys):
    stranger = {"ClientCertificate": f"{KEPT}/stranger.pem", "ClientKey": f"{KEPT}/stranger.key"}
    for served, changes, cause in [
        ("server", {"CAFile": ""}, "CAFile="),
        ("server", {"CAFile": f"{KEPT}/other-ca.pem"}, "CAFile="),
        ("server", {"CAFile": f"{KEPT}/token"}, "not PEM"),
        ("server", {"ClientCertificate": "", "ClientKey": ""}, "client certificate"),
        ("server", stranger, "client certificate"),
        ("server", {"ClientKey": f"{KEPT}/stranger.key"}, "does not fit"),
        ("server", {"TokenFile": f"{KEPT}/old-token"}, "HTTP 401"),
        ("server", {"TokenFile": f"{KEPT}/two-tokens"}, "does not hold a token"),
        ("server", {"TokenFile": f"/{TOKEN}"}, "cannot read the token"),
        ("server", {"Channel": f"{settings['Channel']}-old"}, "HTTP 403"),
        ("early", {}, "clock says"),
    ]:
        card.configure(**{**settings, **changes})
        with guarded(site, served), pytest.raises(Error) as caught:
            card.follow()
        said = f"{caught.value} {caught.value.hint}"
        assert cause in said
        assert TOKEN not in said + json.dumps(card.status()) + "".join(capsys.readouterr())


def test_what_asking_costs(card, site, key, tmp_path, monkeypatch):
    """The docs have these figures. The index is full: eleven releases, with up to four deltas each."""
    for number in range(13):
        tree = put(tmp_path, "tree/app", noise("app", 9000) + bytes(number)).parent
        site.publish(bundle_of(tree, tmp_path / "new.abu", key, version=f"0.{number}"))
    certificate(card.root / "etc", "server", certificate(card.root / "etc", "ca"))
    card.configure(Channel=f"https://127.0.0.1:{site.port}/stable", CAFile="/etc/ca.pem")
    tls = f"ssl_certificate {card.root}/etc/server.pem; ssl_certificate_key {card.root}/etc/server.key;"
    with site.serve(tls, "ssl"), FileServer(Proxy) as proxy:
        monkeypatch.setenv("https_proxy", f"http://127.0.0.1:{proxy.server_port}")
        monkeypatch.setenv("no_proxy", "")
        for status, most in ((200, 12_000), (304, 5000)):
            proxy.bytes_sent = 0
            transfer._connections.cache_clear()  # each check is a new process on a device
            card.follow()
            [hit] = site.hits()
            print(f"HTTP {status}: {hit.received + hit.sent} bytes, and {proxy.bytes_sent} with TLS")
            assert (hit.status, proxy.bytes_sent < most) == (status, True)


@pytest.fixture
def clock_settings(monkeypatch):
    """The moments that the clock is set to. This machine's is left alone: the test waits for a near one."""
    moments = []

    def wait_for(_, moment):
        moments.append(moment)
        time.sleep(wait if (wait := moment - time.time() + 0.1) < 10 else 0)

    monkeypatch.setattr(time, "clock_settime", wait_for)
    return moments


def ask_with_any_clock(site, host="127.0.0.1"):
    tls = f"ssl_certificate {site.work}/server.pem; ssl_certificate_key {site.work}/server.key;"
    link = HttpSettings(
        ca_file=site.work / "ca.pem", patient=False, move_clock=clock.Clock(site.work).move_into
    )
    put(site.folder, "file", "content")
    with site.serve(tls, "ssl"):
        return Client(f"https://{host}:{site.port}/file", link).ask({}, most=99).body


@pytest.mark.parametrize("through_proxy", [False, True])
def test_a_clock_that_is_behind_moves_up_to_the_certificate(site, clock_settings, monkeypatch, through_proxy):
    with FileServer(Proxy) as proxy:
        monkeypatch.setenv("https_proxy", f"http://127.0.0.1:{proxy.server_port}" if through_proxy else "")
        monkeypatch.setenv("no_proxy", "")
        before = time.time()
        certificate(site.work, "server", certificate(site.work, "ca"), from_day=4 / 86400)
        assert ask_with_any_clock(site) == b"content"
        transfer._connections.cache_clear()
    [moment] = clock_settings
    assert (before + 3 <= moment <= time.time(), proxy.requests) == (True, 3 * through_proxy)


@pytest.mark.parametrize("flaw", ["stranger", "other name", "expired", "after its CA"])
def test_no_other_certificate_moves_the_clock(site, clock_settings, flaw):
    issuer = certificate(site.work, "ca", from_day=-5)
    if flaw == "stranger":
        issuer = certificate(site.work, "other-ca")
    certificate(site.work, "server", issuer, from_day={"expired": -10, "after its CA": 30}.get(flaw, 3))
    with pytest.raises(Error) as caught:
        ask_with_any_clock(site, "localhost" if flaw == "other name" else "127.0.0.1")
    assert (caught.value.code, clock_settings) == ("tls-failed", [])


def test_a_certificate_from_the_far_future_does_not_hold_the_clock_there(site, clock_settings, monkeypatch):
    """TLS goes by this machine's clock, so a certificate that it finds expired stands for a real one."""
    offset, real_time = -30 * 86400, time.time

    def set_clock(_, moment):
        nonlocal offset
        clock_settings.append(moment)
        offset = moment - real_time()

    monkeypatch.setattr(
        clock,
        "time",
        SimpleNamespace(**vars(time) | {"time": lambda: real_time() + offset, "clock_settime": set_clock}),
    )
    # The device's today is 30 days ago, and a certificate has sent it here.
    start = int(real_time())
    assert clock.Clock(site.work).move_into(start, start + 86400)
    certificate(site.work, "server", certificate(site.work, "ca", from_day=-33), from_day=-32)
    with pytest.raises(Error, match="cannot fetch"):
        ask_with_any_clock(site)
    assert [round((start - moment) / 86400) for moment in clock_settings] == [0, 30]


def test_a_card_never_sets_the_clock_of_a_workstation(card, site, settings, clock_settings):
    card.configure(**settings)
    with guarded(site, "early"), pytest.raises(Error, match="cannot fetch"):
        card.follow()
    assert clock_settings == []
