"""Requests to one device, through the real nginx and sshd. The vm tier has the real systemd."""

import itertools
import json
import os
import re
import shutil
import socket
import subprocess
import tarfile
import time

import pytest

from abupdate.device.lifecycle.health import Unhealthy
from abupdate.device.setup import identity
from abupdate.release import request as formats
from abupdate.service import operations, report, requests
from abupdate.signing import keys, ssh
from cards import Card, Releases, in_memory
from kills import killed_at
from sites import certificate, counting_relay
from support_desk import Desk, finish
from trees import put

ALLOWED = """\
support logs
support shell
support secret app/token:app app
support secret report-login
support secret channel-token
release secret root.authorized_keys
"""
OLD, NEW = "the-old-token", "the-new-token"


@pytest.fixture
def desk(tmp_path, site):
    desk = Desk(tmp_path / "desk", site)
    guard = 'if ($http_authorization = "Bearer wrong") { return 401; }'
    with site.serve(desk.routes + guard):
        yield desk


@pytest.fixture
def shops(releases, desk, tmp_path, key):
    settings = f"Channel={desk.site.url}/updates/stable\nReportTo={desk.site.url}/reports\n"
    files = {
        **desk.files,
        "usr/lib/abupdate/requests": ALLOWED,
        "usr/lib/abupdate/abupdate.conf": f"{settings}TokenFile=/run/abupdate/state/channel-token\n",
        "etc/passwd": "root:x:0:0::/:\napp:x:900:901::/:\n",
    }
    own, made = Releases(tmp_path / "releases", key, lambda number: files), []

    def open_shop(name):
        made.append(card := Card(own.image(memory / f"{name}.img", "snapshot"), own))
        card.boot()
        for path, text in {"device-id": name, "app/token": OLD, "channel-token": "the-channel's"}.items():
            put(card.run, f"state/{path}", text)
        card.key = keys.public_of(identity.host_key(card.run / "state", create=True))
        desk.enrol({"device_id": name, "ssh_host_key": ssh.public_line(card.key)})
        card.file = desk.site.folder / formats.name_for(card.key)
        card.systemd.units = ["app.service"]
        report.send(card.access())
        return card

    with in_memory(tmp_path / "cards") as memory:
        own.tree(1)
        desk.site.publish(own.bundle(1))
        yield open_shop
        for card in made:
            card.power_off()


@pytest.fixture
def shop(shops):
    return shops("shop-1")


def check(card):
    """A run of the timer, with the units that it starts. Returns the last answer."""
    card.systemd.started.clear()
    card.run_timer()
    if "abupdate-requests.service" in card.systemd.started:
        requests.run(card.access("timer"))
        report.run(card.access("timer"))
    answers = operations.preview_report(card.access())["answers"]
    return (answers[-1]["result"], answers[-1]["message"]) if answers else None


def asked(card):
    return [
        item["reason"] for item in operations.history(card.access())["history"] if item["event"] == "request"
    ]


def token(card):
    return (card.run / "state/app/token").read_text()


def send(desk, path, text, **options):
    return desk.ask("shop-1", "secret", f"--file={path}={put(desk.work, 'secret', text)}", **options)


def test_the_logs_reach_only_whoever_asked_and_hold_no_secret(desk, shop, cli):
    shop.apply(2)
    shop.boot()
    shop.fail([f"cannot log in with {OLD}"])
    shop.boot()
    assert check(shop) is None and shop.systemd.next_run > 3600
    command = desk.start("shop-1", "logs", "--wait", "-o", "logs")
    while not shop.file.exists() and command.poll() is None:
        time.sleep(0.05)
    assert "logs, by " in (shown := cli("fleet", *desk.options()).stdout) and ": waiting" in shown
    assert check(shop) == ("done", "")
    assert "it is expected within 7 h" in finish(command)

    with tarfile.open(desk.work / "logs/shop-1.tar.gz") as archive:
        files = {member.name: archive.extractfile(member).read().decode() for member in archive}
    assert json.loads(files["support/status.json"])["fallback"]["log"] == ["cannot log in with (secret)"]
    assert {"history.json", "release.conf", "journal.txt", "journal-of-failed-boot.txt"} <= {
        name[8:] for name in files
    }
    assert OLD not in "".join(files.values())
    [answer] = desk.reports.glob("*.answer")
    with pytest.raises(ValueError, match="cannot be decrypted"):
        formats.decode_answer(
            answer.read_bytes(), shop.key, identity.host_key(shop.run / "state", create=False)
        )
    fleet = json.loads(cli("fleet", *desk.options(), "--json").stdout)
    assert [[one["state"] for one in device["requests"]] for device in fleet["devices"]] == [["done"]]
    assert asked(shop) == [
        f"logs, by the key {keys.fingerprint(keys.load_public(desk.key.with_suffix('.key.pub')))}: done"
    ]

    shop.run_timer()
    assert shop.systemd.next_run < 60
    assert "expected within 1 min" in desk.ask("shop-1", "logs")
    answer.write_bytes(answer.read_bytes().replace(b"answer 1 ", b"answer 1 0"))
    assert "the answer is refused" in desk.ask("shop-1", "fetch", status=1)


def test_support_works_on_a_card_in_a_reader(shop, cli, tmp_path):
    shop.power_off()
    cli("support", "--disk", shop.path, "-o", file := tmp_path / "out.tar.gz")
    with tarfile.open(file) as archive:
        assert json.load(archive.extractfile("support/status.json"))["device_id"] == "shop-1"
    assert file.stat().st_mode & 0o77 == 0


def test_a_copy_does_nothing_on_another_device_or_a_second_time(desk, shops):
    one, two = shops("shop-1"), shops("shop-2")
    sheet = put(desk.work, "shops.csv", f"DeviceID;text:app/token:app\r\nshop-1;{NEW}\r\nshop-2;another\r\n")
    desk.ask("shop-1", "secret", "--sheet", sheet, "--column", "app/token")
    shutil.copy(one.file, two.file)
    copy = one.file.read_bytes()
    assert NEW.encode() not in copy
    assert (check(one), token(one), check(two), token(two)) == (("done", "app/token"), NEW, None, OLD)
    status = (one.run / "state/app/token").stat()
    assert (status.st_uid, status.st_mode & 0o777) == (900, 0o600)
    assert one.systemd.calls == [("stop", "app.service"), ("start", "app.service")]

    put(desk.work, "shops.csv", sheet.read_text().replace(NEW, "the-third"))
    desk.ask("shop-1,shop-2", "secret", "--sheet", sheet, "--column", "app/token")
    check(one), check(two)
    one.factory_reset()
    one.boot()
    one.file.write_bytes(copy)
    check(one)
    assert (token(one), token(two), len(asked(one))) == ("the-third", "another", 2)

    tunnels, host_key = [], put(desk.work, "host.pub", ssh.public_line(two.key))
    one.systemd.run_for = two.systemd.run_for = lambda unit, seconds, command: tunnels.append(unit)
    desk.ask("shop-1", "logs")
    desk.ask("shop-1", "shell", "--tunnel=tunnel@127.0.0.1", "--tunnel-key", host_key)
    for turn, card in enumerate((two, one, one)):
        card.file.write_bytes(one.file.read_bytes())
        os.utime(card.file, (turn, turn))  # for another ETag
        check(card)
        answers = [path.unlink() for path in desk.reports.glob("*.answer")]
        assert (len(answers), len(tunnels)) == [(0, 0), (1, 1), (0, 1)][turn]
    assert (len(asked(one)), len(asked(two))) == (4, 1)


def test_only_what_the_release_lists_is_done(desk, shop, key_file, tmp_path):
    keys.generate(stranger := tmp_path / "stranger.key")
    desk.ask("shop-1", "logs", key=stranger)
    assert check(shop) == ("refused", "the release does not let that key ask for that")
    assert not shop.this_boot.expects_requests
    for path in ("root.authorized_keys", "state.json"):
        send(desk, path, "mine")
        assert check(shop) == ("refused", f"that key may not write {path}")
    send(desk, "root.authorized_keys", "mine", key=key_file)
    assert check(shop)[0] == "done"

    send(desk, "app/token", NEW)
    assert "1 waited" in desk.ask("shop-1", "cancel")
    check(shop)
    assert token(shop) == OLD
    assert "no keys are known for 'shop-9'" in desk.ask("shop-9", "logs", status=1)
    assert "128 KiB of secrets" in send(desk, "app/token", "x" * 200_000, status=1)

    # The application owns its folder, and must not get root to write elsewhere.
    (shop.run / "state/app/token").unlink()
    (shop.run / "state/app/token").symlink_to(shop.run / "state/root.authorized_keys")
    send(desk, "app/token", NEW)
    assert (check(shop)[0], token(shop), (shop.run / "state/root.authorized_keys").read_text()) == (
        "done",
        NEW,
        "mine",
    )


def test_a_secret_that_breaks_the_device_is_taken_back(desk, shop):
    shop.systemd.await_checks = lambda *_: Unhealthy(f"{NEW} is refused", []) if token(shop) == NEW else None
    send(desk, "app/token", NEW)
    assert (check(shop), token(shop)) == (
        ("failed", "the old secrets are back, since (secret) is refused"),
        OLD,
    )
    send(desk, "channel-token", "wrong")
    assert "HTTP 401" in check(shop)[1]
    send(desk, "report-login", "bearer:wrong")
    assert check(shop)[0] == "failed" and not (shop.run / "state/report-login").exists()
    send(desk, "report-login", "bearer:right\n")
    assert (check(shop)[0], shop.status()["health"]) == ("done", "passed")


@pytest.mark.full
def test_secrets_that_are_cut_off_at_any_step_are_all_old_or_all_new(desk, shop):
    state, before = shop.run / "state", None
    for step in itertools.count():
        file = put(desk.work, "secret", f"bearer:of-step-{step}")
        desk.ask("shop-1", "secret", f"--file=app/token={file}", f"--file=report-login={file}")
        shop.run_timer()
        was_killed = killed_at(step, lambda: requests.run(shop.access("timer")))
        shop.boot()
        now = [
            path.read_text() if path.exists() else OLD
            for path in (state / "app/token", state / "report-login")
        ]
        assert now[0] == now[1] and now[0] in (before or OLD, file.read_text())
        desk.ask("shop-1", "cancel")
        before = now[0]
        if not was_killed:
            break
    assert before == file.read_text() and step > 10


@pytest.mark.parametrize(
    "junk", [b"", b"abupdate-requests 1\nx y {\n", b"abupdate-requests 1\n" + bytes(300_000)], ids=len
)
def test_a_damaged_file_never_stands_before_an_update(desk, shop, junk):
    shop.file.write_bytes(junk)
    desk.site.publish(shop.releases.bundle(2), "--deltas", 0)
    assert (check(shop), shop.status()["next_boot"]) == (None, "2")
    desk.site.hits()
    check(shop)
    assert sum(hit.sent for hit in desk.site.hits()) < 1000


def test_looking_costs_no_connection_and_little_else(shop, desk, tmp_path, record_property):
    site = type(desk.site)(tmp_path / "secure", None, None)
    shutil.copy(desk.site.folder / "stable.index", site.folder)
    certificate(site.work, "host", certificate(site.work, "ca"))
    put(shop.root, "etc/ca.pem", (site.work / "ca.pem").read_bytes())
    tls = "ssl_protocols TLSv1.3; ssl_certificate host.pem; ssl_certificate_key host.key;"
    with site.serve(tls, "ssl"), counting_relay(site.port) as (port, sizes):
        shop.configure(Channel=f"https://127.0.0.1:{port}/stable", CAFile="/etc/ca.pem", TokenFile="")
        costs = []
        for ask in (shop.follow, shop.follow, shop.run_timer):
            before = sum(sizes)
            assert not killed_at(10**6, ask)  # a process of its own, as on a device
            time.sleep(0.2)
            costs.append(sum(sizes) - before)
    month = (costs[2] - costs[1]) * 31 * 4
    record_property("summary", f"Looking for requests adds {month} bytes to a quiet month.")
    assert 0 < month <= 50_000


def test_at_the_ssh_host_a_device_can_only_open_its_tunnel(desk, shops):
    one, two = shops("shop-1"), shops("shop-2")

    def start(command):
        with (desk.work / "said").open("w+") as said:
            status = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=said, stderr=said).returncode
            said.seek(0)
            return said.read() if status else ""

    # With this option, the tunnel ends when its socket is told to.
    control = f"-oControlPath={desk.work}/c"
    one.systemd.run_for = lambda unit, seconds, command: start([command[0], "-M", control, *command[1:]])
    with desk.ssh_host([ssh.public_line(card.key) for card in (one, two)]) as port:
        options = ["shop-1", "shell", f"--tunnel=sync@127.0.0.1:{port}", "--tunnel-key"]
        desk.ask(*options, desk.work / "ssh/user.pub")
        assert check(one)[0] == "failed"
        listen = re.search(r" -p (\d+) ", desk.ask(*options, desk.work / "ssh/host.pub", "--for=10min"))[1]
        assert check(one) == ("done", "to 127.0.0.1, for 600 s")
        with pytest.raises(OSError, match="in use"):
            socket.create_server(("127.0.0.1", int(listen)))

        other = ["ssh", "-F", "/dev/null", "-i", two.run / "state/ssh_host_ed25519_key", "-oBatchMode=yes"]
        other += [
            f"-oUserKnownHostsFile={desk.work}/ssh/known_hosts",
            "-oExitOnForwardFailure=yes",
            "-p",
            str(port),
        ]
        for wish, refusal in (
            (["sync@127.0.0.1", "true"], "open failed"),
            (["-s", "sync@127.0.0.1", "sftp"], "open failed"),
            (["-W", f"localhost:{listen}", "sync@127.0.0.1"], "administratively prohibited"),
            (["-W", f"127.0.0.1:{desk.site.port}", "sync@127.0.0.1"], "administratively prohibited"),
            (["-N", "-R", f"{desk.work}/socket:localhost:9", "sync@127.0.0.1"], "forwarding failed"),
            (["root@127.0.0.1", "true"], "Permission denied"),
        ):
            assert refusal in start([*other, *wish])
        assert not start(["ssh", control, "-O", "exit", "host"])
