"""What hawkBit writes."""

import json

import pytest

from abupdate.net.client import Client
from abupdate.net.settings import HttpSettings
from abupdate.sources.ddi import Ddi, seconds_of
from abupdate.vm.server import FileServer, RangeHandler
from trees import put

DEVICE = "/DEFAULT/controller/v1/pole%207"
ARTIFACT = "/softwaremodules/3/artifacts/box%2B2.abu"


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("01:02:03", 3723),
        ("24:00:00", 86400),
        ("2:00:00:01", 172801),
        ("PT24H", 86400),
        ("P1DT1M0.5S", 86460),
        ("P400D", 7 * 86400),
        ("soon", 0),
        (None, 0),
    ],
)
def test_an_interval(text, seconds):
    assert seconds_of(text) == seconds


class Guarded(RangeHandler):
    def do_GET(self):
        super().do_GET() if self.headers["Authorization"] == "TargetToken own" else self.send_error(401)


@pytest.fixture
def offer(tmp_path):
    """Has a server below /proxied offer a link. Gives the URL that the device takes, and its settings."""

    def offer(link):
        artifact = {"filename": "box+2.abu", "hashes": {"sha1": "ab"}, "_links": {"download": {"href": link}}}
        answer = json.dumps({"deployment": {"chunks": [{"artifacts": [artifact]}]}})
        server.files[f"/proxied{DEVICE}/deploymentBase/1"] = put(tmp_path, "answer", answer)
        server.files[f"/proxied{DEVICE}{ARTIFACT}"] = put(tmp_path, "bundle", "the bundle")
        home = f"http://127.0.0.1:{server.server_port}/proxied/DEFAULT"
        http = HttpSettings(home=home, authorization="TargetToken own", patient=False)
        return Ddi(home, "pole 7", http).deployment(1).bundles["ab"], http

    with FileServer(Guarded) as server:
        yield offer


@pytest.mark.parametrize("origin", ["http://127.0.0.1:8080", "https://127.0.0.1", "http://inner.invalid"])
def test_its_own_artifacts_come_from_the_configured_address(offer, origin):
    url, http = offer(origin + DEVICE + ARTIFACT)
    assert url.startswith(http.home)
    assert Client(url, http).ask({}, most=99).body == b"the bundle"


@pytest.mark.parametrize("path", ["/DEFAULT/ab", f"{DEVICE}{ARTIFACT}?signature=cd"])
def test_a_link_to_another_store_stays(offer, path):
    assert offer(link := f"https://cdn.invalid{path}")[0] == link
