"""The API, through its sockets, held to its OpenAPI description."""

import json
import os
import socket
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest

from abupdate.api import handler, routes, server, upload
from abupdate.process import BASE_ENVIRONMENT
from abupdate.service import locks, reboot
from abupdate.service.access import Access
from abupdate.signing import keys
from abupdate.sources import network
from apis import TYPES, Api, wait_until
from cards import CHECKOUT, sh
from trees import bundle_of, put

pytestmark = pytest.mark.strategy("snapshot")


@pytest.fixture
def api(card):
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        made, power_off = Api(card, Path(folder)), card.power_off
        card.power_off = lambda: (made.stop(), power_off())
        yield made
        made.stop()


@pytest.fixture
def channel(card, site, releases):
    card.configure(Channel=f"{site.url}/stable")
    site.publish(releases.bundle(2))
    with site.serve():
        yield site


def test_the_description_and_the_docs_have_each_route_with_its_options(api):
    described = {
        (method.upper(), path): operation
        for path, methods in api("GET", "/openapi.json", on="read")["paths"].items()
        for method, operation in methods.items()
    }
    assert described.keys() == routes.ROUTES.keys()
    examples = [line for line in (CHECKOUT / "docs/api.md").read_text().splitlines() if "curl " in line]
    for (method, path), route in routes.ROUTES.items():
        content = described[method, path].get("requestBody", {}).get("content", {})
        fields = content.get("application/json", {}).get("schema", {}).get("properties", {})
        fields = fields | {
            item["name"]: item["schema"] for item in described[method, path].get("parameters", ())
        }
        assert {name: TYPES[field["type"]] for name, field in fields.items()} == route.options
        assert route.takes_bundle == ("application/octet-stream" in content)
        assert any(f"localhost{path}" in line for line in examples), path


def test_an_application_takes_a_device_through_its_updates(api, card, channel, releases, cli):
    assert api("GET", "/status", on="read") == {"format": 1, **card.status()}
    with api.events() as until:
        assert api("POST", "/check")["result"] == until("result")[-1]["result"] == "update-available"
        assert api("POST", "/download")["result"] == "update-available"
        *_, last, _ = until("result")
        assert (last["phase"], last["done"]) == ("downloading", last["total"])
        assert api("POST", "/install") == {"format": 1, "result": "reboot-needed", "version": "2"}
        seen = until("result")
    assert "writing" in {event.get("phase") for event in seen}
    assert [event["entry"]["event"] for event in seen if event["event"] == "history"] == ["staged", "armed"]
    assert api("POST", "/commit", status=409)["code"] == "reboot-first"

    assert [api("POST", "/cancel")["result"] for _ in range(2)] == ["done", "nothing-to-do"]
    assert (card.status()["next_boot"], card.status()["rejected"]) == ("1", [])
    api("POST", "/install")
    assert [api("POST", "/reject")["result"] for _ in range(2)] == ["done", "nothing-to-do"]
    assert api("POST", "/install")["result"] == "nothing-to-do"
    assert api("POST", "/install", {"retry": True})["result"] == "reboot-needed"

    assert card.boot() == 2
    assert api("POST", "/commit", status=409)["code"] == "unhealthy"  # its checks have not passed
    card.this_boot.mark_healthy()
    assert api("POST", "/commit")["result"] == "done"
    assert api("POST", "/reject")["result"] == "nothing-to-do"
    assert api("POST", "/rollback", {"version": "1", "keep_data": True})["result"] == "reboot-needed"
    history = api("GET", "/history", on="read")
    card.power_off()
    assert history == json.loads(cli("history", "--json", "--disk", card.path).stdout)
    *events, result = map(
        json.loads, cli("apply", releases.bundle(3), "--json-lines", "--disk", card.path).stdout.splitlines()
    )
    assert "writing" in {event["phase"] for event in events}
    assert result == {"format": 1, "event": "result", "result": "reboot-needed", "version": "3"}


@pytest.mark.strategy("snapshot", full="seed")
def test_an_upload_is_checked_like_any_bundle(api, card, releases, tmp_path):
    whole = releases.bundle(2).read_bytes()
    stranger = bundle_of(
        releases.tree(2), tmp_path / "other.abu", keys.generate(tmp_path / "key"), version="2"
    )
    damaged = whole[:3000] + bytes([whole[3000] ^ 1]) + whole[3001:]
    for body, code in {
        stranger.read_bytes(): "untrusted",
        damaged: "bad-bundle",
        whole[:-1]: "bad-bundle",
        b"": "bad-bundle",
        releases.delta(3, 4).read_bytes(): "needs-full-bundle",
    }.items():
        assert api("PUT", "/bundle", body, status=422)["code"] == code
    assert card.states() == {"1": "committed"}

    assert api("PUT", "/bundle", whole)["result"] == "reboot-needed"
    assert (card.boot(), card.commit()) == (2, "done")
    assert api("PUT", "/bundle", releases.bundle(1).read_bytes(), status=409)["code"] == "downgrade"
    assert api("PUT", "/bundle", releases.delta(2, 3).read_bytes())["version"] == "3"
    card.expect_whole()


def test_a_reader_cannot_act_and_nobody_can_ask_for_more(api, card, site):
    put(card.run, "state/token", "secret-token")
    card.configure(Channel=f"{site.url}/stable?secret-query", TokenFile="/run/abupdate/state/token")
    for method, path in routes.ROUTES:
        if method != "GET":
            assert api(method, path, on="read", status=403)["code"] == "permission-denied"
    for path, body in [
        ("/install", {"source": "/etc/shadow"}),
        ("/install", {"allow_downgrade": True}),
        ("/install", {"retry": "yes"}),
        ("/commit", {"force": True}),
        ("/check", b"[]"),
        ("/check", b"\xff"),
        ("/check", b" " * 5000),
        ("/check", iter([b"{}"])),
    ]:
        assert api("POST", path, body, status=400)["code"] == "invalid-argument"
    for path in ("/install?source=x", "/../etc/shadow"):
        api("POST", path, status=404)
    for query in ("retry=true", "activate=yes", "activate"):
        api("PUT", f"/bundle?{query}", b"", status=400)
    api("PUT", "/hold", {"seconds": 10**9}, status=400)
    (large := api.connect()).request("GET", "/status", headers={"Padding": "x" * 20000})
    assert large.getresponse().status == 431

    with site.serve("return 401;"):
        answers = api("POST", "/check", status=502), api("GET", "/status"), api("GET", "/history")
    assert answers[1]["last_check"]["result"] == "error"
    assert "secret" not in json.dumps(answers)


def test_the_timers_update_sends_events_and_can_be_cancelled(api, card, site, releases):
    card.configure(Channel=f"{site.url}/stable", RateLimit="10K")
    site.publish(releases.bundle(3))
    script = (
        "import sys, pathlib; from abupdate.service.access import *; from abupdate.service import timer; "
    )
    script += "timer.run(Access(ThisBoot(*map(pathlib.Path, sys.argv[1:])), 'timer'))"
    with site.serve(), api.events() as until, ThreadPoolExecutor() as pool:
        timer = pool.submit(sh, sys.executable, "-c", script, card.run, card.root, check=False)
        assert until("progress")[-1]["phase"] == "downloading"
        assert api("POST", "/install", status=409)["code"] == "busy"
        assert api("POST", "/cancel")["result"] == "done"
        assert timer.result().returncode == -15

        own = pool.submit(api, "POST", "/install", status=409)
        while not (operation := api("GET", "/status")["operation"]) or operation["phase"] != "downloading":
            time.sleep(0.05)
        assert (operation["name"], operation["started_by"]) == ("install", "api")
        assert operation["total"] > operation["done"]
        assert api("POST", "/cancel")["result"] == "done"
        assert own.result()["code"] == until("result")[-1]["code"] == "interrupted"

        for _ in range(5):
            (hasty := api.connect()).request("POST", "/install")
            api("POST", "/cancel")
            assert json.load(hasty.getresponse())["code"] == "interrupted"
    assert (card.states(), card.status()["operation"]) == ({"1": "committed"}, None)


def test_streams_take_no_process_and_keep_no_action_out(api, card, channel, monkeypatch):
    monkeypatch.setattr(server, "_CONNECTIONS", 20)
    streams = [api.connect() for _ in range(20)]
    for stream in streams:
        stream.request("GET", "/events")
    oldest, *answers = [stream.getresponse() for stream in streams]
    assert {json.loads(answer.readline())["event"] for answer in (oldest, *answers)} == {"status"}
    end = time.monotonic() + 30
    while children(api):
        assert time.monotonic() < end
    assert api("POST", "/check")["result"] == "update-available"
    assert oldest.read() == b""
    for answer in answers:
        assert (
            next(event for event in map(json.loads, answer) if event["event"] == "result")["version"] == "2"
        )


def children(api):
    return list(
        map(int, Path(f"/proc/{api.process.pid}/task/{api.process.pid}/children").read_text().split())
    )


def test_clients_that_hang_or_vanish_block_nothing(api, card, channel, releases, monkeypatch):
    monkeypatch.setattr(handler, "PATIENCE", 3)
    monkeypatch.setattr(upload, "_PAUSE", 2)
    monkeypatch.setattr(server, "IDLE", 1)
    monkeypatch.setattr(server, "_CONNECTIONS", 9)
    with ExitStack() as stack:
        hanging = [stack.enter_context(api.connect("read").sock) for _ in range(8)]
        for client in hanging:
            client.sendall(b"GET /sta")
        (ninth := api.connect("read")).request("GET", "/status")
        with api.connect("read").sock as tenth:
            assert b" 429 " in tenth.recv(100)
        api("GET", "/status")
        assert [client.recv(1) for client in hanging] == [b""] * 8
        assert json.load(ninth.getresponse())["running"] == "1"

    whole = releases.bundle(2).read_bytes()
    (stalled := api.connect()).request("PUT", "/bundle", whole[:20000], {"Content-Length": len(whole)})
    assert json.load(stalled.getresponse())["code"] == "timeout"

    with api.events() as until:
        (gone := api.connect()).request("POST", "/install")
        gone.close()
        assert until("result")[-1]["result"] == "reboot-needed"
    api.process.join(30)
    assert api.process.exitcode == 0


@pytest.fixture
def reboots(tmp_path, monkeypatch):
    """A file with a line for each."""
    put(tmp_path, "bin/systemctl", f'#!/bin/sh\n[ "$3" = reboot ] && echo >>{tmp_path}/reboots\n', 0o755)
    put(tmp_path, "bin/busctl", "#!/bin/sh\nexit 1\n", 0o755)
    monkeypatch.setitem(BASE_ENVIRONMENT, "PATH", f"{tmp_path}/bin:{os.environ['PATH']}")
    return put(tmp_path, "reboots", "")


def test_an_activation_reboots_after_its_answer_or_without_its_client(api, card, channel, releases, reboots):
    assert api("POST", "/activate")["result"] == "nothing-to-do"
    api("PUT", "/bundle?activate=true", b"junk", status=422)
    assert api("PUT", "/bundle?activate=false", releases.bundle(2).read_bytes())["result"] == "reboot-needed"
    status = api("GET", "/status")
    assert (status["rebooting"], status["live"]["possible"], reboots.read_text()) == (False, False, "")

    assert api("POST", "/activate")["result"] == "reboot-needed"
    wait_until(lambda: reboots.read_text() == "\n")
    assert api("GET", "/status")["rebooting"]
    api("POST", "/cancel")
    (gone := api.connect()).request("POST", "/install", b'{"activate": true}')
    gone.close()
    wait_until(lambda: reboots.read_text() == "\n" * 2)
    assert api("PUT", "/bundle?activate=true", releases.bundle(3).read_bytes())["version"] == "3"
    wait_until(lambda: reboots.read_text() == "\n" * 3)
    assert (card.boot(), card.commit()) == (3, "done")
    assert api("GET", "/status")["last_change"]["event"] == "committed"


def test_the_status_tells_of_an_update_that_was_cancelled_or_killed(api, card, site, releases, reboots):
    card.configure(Channel=f"{site.url}/stable", RateLimit="10K")
    site.publish(releases.bundle(3))
    for stop in (lambda pid: api("POST", "/cancel"), lambda pid: os.kill(pid, 9)):
        with site.serve():
            (client := api.connect()).request("POST", "/install", b'{"activate": true}')
            wait_until(lambda: (api("GET", "/status")["operation"] or {}).get("phase") == "downloading")
            assert api("POST", "/activate", status=409)["code"] == "busy"
            assert (card.status()["activating"], card.status()["last_result"]) == (True, None)
            stop(locks.for_updates(card.this_boot).holder().pid)
            client.sock.recv(1)
            wait_until(lambda: not card.status()["activating"])
        client.close()
        status = api("GET", "/status")
        assert (status["last_result"]["code"], status["offer"]["version"]) == ("interrupted", "3")
    assert not reboots.read_text()


def test_a_check_soon_gives_up_on_a_silent_server(api, card, monkeypatch):
    monkeypatch.setattr(network, "_HURRIED", 1)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        card.configure(Channel=f"http://127.0.0.1:{silent.getsockname()[1]}/stable")
        start = time.monotonic()
        assert api("POST", "/check", status=502)["code"] == "unreachable"
    assert time.monotonic() - start < 15
    assert api("GET", "/status")["last_result"]["code"] == "unreachable"


def test_notes_come_once_and_only_as_they_were_signed(api, card, channel, tmp_path):
    def publish(text):
        files = channel.publish("2", "--notes", put(tmp_path, "notes", text))["files"]
        return channel.folder / files[0]

    file = publish(text := "Größer\n<b>now</b>")
    assert api("POST", "/check")["notes"] == api("GET", "/status")["offer"]["notes"] == text
    assert file.name in {hit.name for hit in channel.hits()}
    assert card.boot() == 1
    assert api("POST", "/check")["notes"] == text
    assert file.name not in {hit.name for hit in channel.hits()}

    publish("Corrected").write_text("Garbled!!")
    assert "notes" not in api("POST", "/check")
    publish("Lost").unlink()
    assert api("POST", "/install")["result"] == "reboot-needed"
    assert api("GET", "/status")["offer"]["notes"] is None
    api("POST", "/reject")
    assert api("GET", "/status")["offer"] is None


def test_a_hold_stops_the_devices_own_reboot_but_not_one_on_request(api, card, reboots):
    def timer():
        with (access := Access(card.this_boot, "timer")).reading() as device:
            if not reboot.delay(access, device, in_window=True):
                reboot.now(access)
        return len(reboots.read_text())

    card.apply(2)
    api("PUT", "/hold", {"seconds": 600})
    assert (timer(), 590 < api("GET", "/status")["reboot_hold"] <= 600) == (0, True)
    api("POST", "/reboot")
    wait_until(reboots.read_text)
    api("DELETE", "/hold")
    assert timer() == 2
