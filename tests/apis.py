"""The API of a card, through its sockets, held to its OpenAPI description."""

import json
import multiprocessing
import socket
import time
from contextlib import contextmanager
from http.client import HTTPConnection
from pathlib import Path

from abupdate.api import routes, server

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
            described = DESCRIPTION["paths"][route.partition("?")[0]][method.lower()]["responses"]["200"]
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


def wait_until(condition):
    end = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < end
        time.sleep(0.02)
