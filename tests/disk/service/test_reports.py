"""A device's reports, to the real nginx and rclone's S3 server."""

import base64
import json
import socket
import time

import pytest

import hosts
from abupdate.api.routes import ROUTES
from abupdate.errors import Error, Outage
from abupdate.net import client
from abupdate.release import report as formats
from abupdate.service import operations, report, report_facts, supervisor
from sites import Site, certificate, counting_relay, free_port
from trees import put

pytestmark = pytest.mark.strategy("snapshot")
PASSWORD = "the password"


class Host(Site):
    """Takes a PUT with the right login, and nothing else."""

    def serve(self, listen=""):
        put(self.work, "users", f"device:{{PLAIN}}{PASSWORD}\n")
        return super().serve(
            f"dav_methods PUT; create_full_put_path on; auth_basic r; auth_basic_user_file {self.work}/users;"
            "location / { limit_except PUT { deny all; } }",
            listen,
        )

    def stored(self):
        return read(self.folder / "reports")


def read(folder):
    [path] = folder.iterdir()
    return formats.decode(path.name, path.read_bytes())[1]


@pytest.fixture
def host(tmp_path, card, site):
    made = Host(tmp_path / "host", None, None)
    put(card.run, "state/report-login", f"basic:device:{PASSWORD}\n")
    made.settings = {"ReportTo": f"{made.url}/reports/", "Channel": f"{site.url}/stable"}
    card.configure(**made.settings, RebootWindow="always")
    with made.serve(), site.serve():
        yield made


@pytest.fixture
def clock(monkeypatch):
    """Lets seconds pass in no time."""
    real, passed = time.monotonic, [0]
    monkeypatch.setattr(time, "monotonic", lambda: real() + sum(passed))
    return passed.append


def run_unit(card):
    """As systemd does, if the updater has asked for it."""
    if is_asked := "abupdate-report.service" in card.systemd.started:
        report.run(card.access("timer"))
    card.systemd.started.clear()
    return is_asked


def boot(card):
    number = card.boot()
    if not card.this_boot.resets_on_failure:
        supervisor.after_verdict(card.access("supervisor"))
    run_unit(card)
    return number


def test_reports_follow_an_update_through_its_tries_to_the_fallback(card, site, host, releases, clock):
    site.publish(releases.bundle(1), "--deltas", 0)
    card.configure(**host.settings, Tries=2)
    boot(card)
    first = host.stored()
    assert (first.counter, first.running.version, first.health, first.channel) == (1, "1", "passed", "stable")
    assert (first.device_id, set(first.free)) == (card.status()["device_id"], {"system", "state", "data"})

    site.publish(releases.bundle(2), "--deltas", 0)
    assert (card.run_timer(), run_unit(card)) == (False, True)
    waiting = host.stored()
    assert (waiting.staged.version, waiting.trial, waiting.serial > 0) == ("2", None, True)
    assert "no RebootWindow" in waiting.waiting
    host.hits()
    assert (card.run_timer(), run_unit(card), host.hits()) == (False, True, [])
    clock(86400)
    report.run(card.access("timer"))
    assert (len(host.hits()), host.stored()) == (1, waiting)

    operations.reboot(card.access())
    assert (host.stored().trial.version, card.systemd.rebooting) == ("2", True)
    assert (boot(card), boot(card)) == (2, 1)  # a reset
    assert (host.stored().trial.version, host.stored().rejected) == ("2", [])
    assert boot(card) == 2
    traceback = [*['[ 8.1] app[7]:   File "/opt/app/errors.py"'] * 14, "[ 8.2] app[7]: no such table"]
    restarts = [f"[ 9.{number}] systemd[1]: app.service: Scheduled restart job" for number in range(15)]
    card.fail(traceback + restarts)
    assert boot(card) == 1
    last = host.stored()
    assert (last.trial, last.rejected) == (None, [last.fallback.id])
    assert last.fallback.log == traceback[-8:] + restarts[-8:]
    assert last.counter == 5


def test_a_reboot_that_is_not_the_updaters_reports_the_trial_and_a_power_off_does_not(card, host):
    card.apply(2)
    report.run(card.access("timer"))
    assert "abupdate-report-reboot.service" in card.systemd.started
    report.at_shutdown(card.access())
    assert host.stored().trial is None
    card.systemd.is_heading_for = lambda *targets: "reboot.target" in targets
    report.at_shutdown(card.access())
    assert host.stored().trial.version == "2"


def test_a_host_that_hangs_does_not_hold_up_the_reboot_and_a_hold_in_that_time_does(
    card, site, host, releases, monkeypatch
):
    site.publish(releases.bundle(2), "--deltas", 0)
    monkeypatch.setattr(report, "PATIENCE", 1)
    with socket.create_server(("127.0.0.1", 0)) as deaf:
        url = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        card.configure(**host.settings | {"ReportTo": url}, RebootWindow="always")
        with monkeypatch.context() as patch:
            patch.setattr(report, "_put", lambda *_: card.this_boot.hold_reboot(600) or 0)
            assert not card.run_timer()
        assert operations.preview_report(card.access())["trial"] is None
        card.this_boot.hold_reboot(0)
        card.this_boot.note_delivery(report.Delivery())
        start = time.monotonic()
        assert card.run_timer()
        assert 1 < time.monotonic() - start < 15


def test_a_failure_shows_in_status_and_is_tried_again_ever_more_slowly(card, host, clock):
    card.configure(ReportTo=f"http://127.0.0.1:{free_port()}/reports")
    pauses = []
    for _ in range(4):
        report.run(card.access("timer"))
        pauses.append(card.systemd.next_report)
        clock(pauses[-1])
    assert [30 * 2**at - 2 < pause <= 36 * 2**at for at, pause in enumerate(pauses)] == [True] * 4
    assert "Connection refused" in card.status()["report"]["error"]
    card.configure(ReportTo=host.settings["ReportTo"])
    report.run(card.access("timer"))
    assert (host.stored().counter, card.status()["report"]["error"]) == (1, None)


def test_an_update_that_fails_shows_and_a_short_outage_does_not(card, site, host, releases, monkeypatch):
    def error_after_timer(failure):
        with pytest.raises(failure):
            card.run_timer()
        run_unit(card)
        return host.stored().error

    monkeypatch.setattr(client, "BACKOFF", ())
    card.configure(**host.settings | {"Channel": f"http://127.0.0.1:{free_port()}/stable"})
    assert [bool(error_after_timer(Outage)) for _ in range(3)] == [False, False, True]
    site.publish(releases.bundle(2), "--deltas", 0)
    [bundle] = site.folder.glob("*.abu")
    whole = bundle.read_bytes()
    bundle.unlink()
    card.configure(**host.settings)
    assert "404" in error_after_timer(Error)
    boot(card)
    assert "404" in host.stored().error
    bundle.write_bytes(whole)
    card.run_timer()
    run_unit(card)
    assert host.stored().error == ""


def test_the_counter_outlasts_each_partition(card, host):
    def counter_with(value):
        operations.set_report_fields(card.access(), {"till": value})
        return operations.send_report(card.access()).figures["counter"]

    assert [counter_with(value) for value in "aab"] == [1, 1, 2]
    (card.run / "state/report.json").write_text("damaged")
    card.boot()
    assert counter_with("c") == 3
    card.factory_reset()
    card.boot()
    card.configure(**host.settings)
    operations.send_report(card.access())
    assert (host.stored().counter, host.stored().fields) == (4, {})


def test_no_secret_leaves_and_no_log_is_too_much(card, host):
    secrets = ["tok-3n-of-the-channel", "provisioned-secret", "in-an-env-file", "in-some-json", PASSWORD]
    put(card.root, "etc/token", secrets[0])
    put(card.run, "state/app/key", f"{secrets[1]}\n")
    put(card.run, "state/app/env", f'NAME=till\nKEY="{secrets[2]}"\n')
    put(card.run, "state/app/json", json.dumps({"one": secrets[3], "two": 2}))
    card.configure(**host.settings, TokenFile="/etc/token")
    basic = base64.b64encode(f"device:{PASSWORD}".encode()).decode()
    lines = [f"used {' and '.join(secrets)} {basic}", f"cut off {secrets[1][:-3]}", "password=hunter22 x"]
    lines += ["https://me:hunter22@example.com/a?sig=hunter22", "-----BEGIN PRIVATE KEY-----", "hunter22"]
    lines += ["-----END PRIVATE KEY-----", *["[ 1.0] loud: " + '\U0001f600\\"\0\udcff' * 200] * 40]
    wide = {f"field{number}": "\U0001f600" * 100 for number in range(16)}
    ROUTES["PUT", "/report"].run(card.access("api"), fields=wide)
    for fields in ({"a b": ""}, {"a": 1}, {"a": "x" * 101}, wide | {"more": ""}):
        with pytest.raises(Error, match="field"):
            ROUTES["PUT", "/report"].run(card.access("api"), fields=fields)
    card.apply(2)
    card.boot()
    card.fail(lines)
    boot(card)
    sent = host.stored()
    assert (sent.fields.keys(), len(sent.fallback.log)) == (wide.keys(), 16)
    assert sent.fallback.log[1:4] == ["cut off (secret)", "password=(secret) x", "https://example.com/a"]
    assert [secret for secret in (*secrets, basic[:12], "hunter22") if secret[:12] in repr(sent)] == []

    (card.run / "state/report-login").unlink()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        card.configure(Channel=f"{url}/a/stable", ReportTo=url, TokenFile="/etc/token", NetworkTimeout=1)
        with pytest.raises(Outage):
            operations.send_report(card.access())
        with listener.accept()[0] as connection:
            head = connection.recv(4096).partition(b"\r\n\r\n")[0]
    assert head.startswith(b"PUT /")
    assert b"Authorization" not in head


def test_a_card_reports_to_s3_whatever_its_clock_says(card, cli, tmp_path, monkeypatch):
    with hosts.s3(tmp_path / "s3") as (bucket, environment):
        card.configure(ReportTo=f"{environment['AWS_ENDPOINT_URL']}/updates/reports")
        put(card.run, "state/report-login", "s3:maker:wrong")
        with pytest.raises(Error, match=r"cannot store .* 40[03]"):
            operations.send_report(card.access())
        put(card.run, "state/report-login", f"s3:maker:{hosts.SECRET}")
        real = time.time
        with monkeypatch.context() as patch:
            patch.setattr(time, "time", lambda: real() - 400 * 86400)
            operations.send_report(card.access())
        assert abs(card.this_boot.delivery.skew - 400 * 86400) < 60
        assert read(bucket / "reports").health == "passed"

        card.power_off()
        shown = json.loads(cli("report", "--disk", card.path, "--dry-run", "--json").stdout)["report"]
        assert (shown["counter"], read(bucket / "reports").counter) == (2, 1)
        assert json.loads(cli("report", "--disk", card.path, "--json").stdout)["counter"] == 2
        sent = read(bucket / "reports")  # a card that is mounted read-only counts its free space otherwise
        assert sent == formats.from_values(shown | {"free": sent.free})


def test_free_space_does_not_flap():
    steps, step = [], None
    for share in (51, 49, 51, 54, 49, 56, 9, 11, 1):
        steps.append(step := report_facts.free_step(share, step))
    assert steps == [50, 25, 25, 25, 25, 50, 5, 5, 0]


@pytest.mark.full
@pytest.mark.parametrize("scheme", ["http", "https"])
def test_what_a_quiet_month_costs(card, tmp_path, clock, record_property, scheme):
    host = Site(tmp_path / "host", None, None)
    certificate(host.work, "host", certificate(host.work, "ca"))
    tls = "ssl_protocols TLSv1.3; ssl_certificate host.pem; ssl_certificate_key host.key;"
    put(card.root, "etc/ca.pem", (host.work / "ca.pem").read_bytes())
    put(card.run, "state/report-login", f"s3:{'K' * 20}:{'s' * 40}")
    # On a device, each report is a process of its own, with a connection of its own.
    served = host.serve(f"dav_methods PUT; keepalive_timeout 0; {tls}", "ssl" * (scheme == "https"))
    with served, counting_relay(host.port) as (port, sizes):
        card.configure(ReportTo=f"{scheme}://127.0.0.1:{port}", CAFile="/etc/ca.pem")
        for _ in range(31 * 4):
            report.run(card.access("timer"))
            clock(6 * 3600)
    [stored] = host.folder.iterdir()
    puts = len((host.work / "hits").read_text().splitlines())
    size = stored.stat().st_size
    record_property("summary", f"{scheme}: {puts} reports of {size} bytes, {sum(sizes)} bytes in all")
    assert (puts, read(host.folder).counter) == (31, 1)
    assert sum(sizes) <= 100_000
