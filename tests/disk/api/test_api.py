"""The API, through its sockets, held to its OpenAPI description."""

import json
import multiprocessing
import os
import socket
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from http.client import HTTPConnection
from pathlib import Path

import pytest

from abupdate.api import handler, routes, server, upload
from abupdate.process import BASE_ENVIRONMENT
from abupdate.service import reboot
from abupdate.service.access import Access
from abupdate.signing import keys
from cards import CHECKOUT, sh
from trees import bundle_of, put

pytestmark = pytest.mark.strategy("snapshot")

DESCRIPTION = json.loads(Path(routes.__file__).with_name("openapi.json").read_text())
TYPES = {"object": dict, "array": list, "string": str, "integer": int, "boolean": bool, "null": type(None)}


def resolved(node):
    for part in node["$ref"].split("/")[1:] if "$ref" in node else ():
        node = (DESCRIPTION if part == "components" else node)[part]
    return node


def check(value, schema):
    """Stricter than JSON Schema: an object that lists its fields may have no others."""
    schema = resolved(schema)
    kinds = schema["type"] if isinstance(schema["type"], list) else [schema["type"]]
    assert type(value) in [TYPES[kind] for kind in kinds], (value, schema)
    assert value in schema.get("enum", [value])
    for item in value if isinstance(value, list) else ():
        check(item, schema["items"])
    if isinstance(value, dict) and (fields := schema.get("properties")):
        assert value.keys() >= set(schema["required"])
        assert schema.get("additionalProperties") or value.keys() <= fields.keys()
        for name in value.keys() & fields.keys():
            check(value[name], fields[name])


class Api:
    def __init__(self, card, folder):
        self.card, self.folder, self.process = card, folder, None
        self.sockets = {}
        for name in ("read", "act"):
            self.sockets[listener := socket.socket(socket.AF_UNIX)] = name == "act"
            listener.bind(str(folder / name))
            listener.listen(64)

    def connect(self, name="act"):
        """It starts the server if that is not running, as systemd would."""
        if not (self.process and self.process.is_alive()):
            arguments = self.card.this_boot, self.sockets
            self.process = multiprocessing.get_context("fork").Process(target=server.serve, args=arguments)
            self.process.start()
        connection = HTTPConnection("localhost")
        connection.sock = socket.socket(socket.AF_UNIX)
        connection.sock.settimeout(120)
        connection.sock.connect(str(self.folder / name))
        return connection

    def __call__(self, method, route, body=None, *, status=200, on="act"):
        connection = self.connect(on)
        connection.request(method, route, json.dumps(body) if isinstance(body, dict) else body)
        response = connection.getresponse()
        answer = json.load(response)
        assert response.status == status, answer
        described = DESCRIPTION["components"]["responses"]["Error"]
        if status == 200:
            described = DESCRIPTION["paths"][route][method.lower()]["responses"]["200"]
        check(answer, described["content"][response.getheader("Content-Type")]["schema"])
        return answer

    @contextmanager
    def events(self):
        """Gives a function that returns the events up to one of a kind."""

        def until(kind):
            seen = []
            while not seen or seen[-1]["event"] != kind:
                seen.append(json.loads(response.readline()))
                check(seen[-1], {"$ref": "#/components/schemas/Event"})
            return seen

        (connection := self.connect("read")).request("GET", "/events")
        with connection.getresponse() as response:
            assert until("status")[0]["running"]
            yield until

    def stop(self):
        if self.process:
            self.process.kill()
            self.process.join()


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
        (method.upper(), path): operation.get("requestBody", {}).get("content", {})
        for path, methods in api("GET", "/openapi.json", on="read")["paths"].items()
        for method, operation in methods.items()
    }
    assert described.keys() == routes.ROUTES.keys()
    examples = [line for line in (CHECKOUT / "docs/api.md").read_text().splitlines() if "curl " in line]
    for (method, path), route in routes.ROUTES.items():
        fields = described[method, path].get("application/json", {}).get("schema", {}).get("properties", {})
        assert {name: TYPES[field["type"]] for name, field in fields.items()} == route.options
        assert route.takes_bundle == ("application/octet-stream" in described[method, path])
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


def test_a_hold_stops_the_devices_own_reboot_but_not_one_on_request(api, card, tmp_path, monkeypatch):
    put(tmp_path, "bin/systemctl", f'#!/bin/sh\n[ "$3" = reboot ] && echo >>{tmp_path}/reboots\n', 0o755)
    put(tmp_path, "bin/busctl", "#!/bin/sh\nexit 1\n", 0o755)
    monkeypatch.setitem(BASE_ENVIRONMENT, "PATH", f"{tmp_path}/bin:{os.environ['PATH']}")
    reboots = put(tmp_path, "reboots", "")

    def timer():
        with (access := Access(card.this_boot, "timer")).reading() as device:
            if not reboot.delay(access, device, in_window=True):
                reboot.now(access)
        return len(reboots.read_text())

    card.apply(2)
    api("PUT", "/hold", {"seconds": 600})
    assert (timer(), 590 < api("GET", "/status")["reboot_hold"] <= 600) == (0, True)
    api("POST", "/reboot")
    end = time.monotonic() + 30
    while not reboots.read_text():
        assert time.monotonic() < end
    api("DELETE", "/hold")
    assert timer() == 2
