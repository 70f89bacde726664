"""Devices and the real hawkBit server. The vm tier has a rollout."""

import datetime
import os

import pytest

import services
from abupdate.errors import Error
from abupdate.fleet.server import Server, trouble
from abupdate.fleet.step import Request
from abupdate.signing import keys
from trees import bundle_of, put

pytestmark = [pytest.mark.strategy("snapshot"), pytest.mark.xdist_group("hawkbit")]


@pytest.fixture(scope="module")
def hawkbit(tmp_path_factory):
    with services.hawkbit(tmp_path_factory.mktemp("hawkbit")) as server:
        yield server


@pytest.fixture
def target(card, hawkbit):
    """The name under which the card has registered itself."""
    name = f"pole-{os.urandom(4).hex()}"
    put(card.root, "etc/token", services.GATEWAY_TOKEN)
    card.configure(HawkBit=hawkbit.url, DeviceID=name, TokenFile="/etc/token", TokenKind="gateway")
    assert card.follow().result.value == "nothing-to-do"
    return name


def state_of(hawkbit, action):
    found = hawkbit.get(action)
    return found["status"], found["active"]


def test_a_target_token_attributes_and_the_interval(card, hawkbit):
    name = (card.run / "state/machine-id").read_text().strip()
    [made] = hawkbit.call("POST", "targets", [{"controllerId": name, "name": name}])
    hawkbit.configure("pollingTime", "01:02:03")
    card.configure(HawkBit=hawkbit.url, TokenFile="/etc/token")
    put(card.root, "etc/token", "wrong")
    with pytest.raises(Error, match="HTTP 401"):
        card.follow()
    put(card.root, "etc/token", made["securityToken"])
    with card.device() as device:
        (server := Server(device)).follow(Request())
        assert (server.interval, trouble(device)) == (3723, None)
    attributes = hawkbit.get(f"targets/{name}/attributes")
    assert (attributes["compatible"], attributes["version"]) == ("box", "1")


def test_success_is_reported_only_after_the_commit(card, hawkbit, target, releases):
    action = hawkbit.assign(target, releases.bundle(2), releases.delta(1, 2), releases.delta(3, 4))
    offer = card.follow(look=True)
    assert (offer.version, offer.figures["bytes_to_fetch"]) == ("2", releases.delta(1, 2).stat().st_size)
    assert card.follow().result.value == "reboot-needed"
    assert card.boot() == 2
    card.follow()
    assert hawkbit.get(action)["active"]
    card.commit()
    assert card.follow().result.value == "done"
    assert state_of(hawkbit, action) == ("finished", False)
    assert any(kind == "download" and "Downloading: " in text for kind, text in hawkbit.history(action))
    assert hawkbit.get(f"targets/{target}/attributes")["version"] == "2"


def test_a_fallback_is_reported_with_its_reason(card, hawkbit, target, releases):
    action = hawkbit.assign(target, releases.bundle(2))
    card.follow()
    assert (card.boot(), card.boot()) == (2, 1)
    assert card.follow().result.value == "reboot-needed"
    assert "try 1 of 3" in hawkbit.history(action)[-1][1]
    assert card.boot() == 2
    card.fail(log=["Traceback:", '  File "<script>", line 1 <b>', "x" * 2000])
    card.boot()
    card.follow()
    assert state_of(hawkbit, action) == ("error", False)
    assert all(words in hawkbit.history(action)[-1][1] for words in ("a check failed", "line 1"))

    assert card.follow().result.value == "nothing-to-do"
    hawkbit.assign(target, releases.bundle(2))
    assert card.follow().result.value == "reboot-needed"


def test_download_only(card, hawkbit, target, releases):
    action = hawkbit.assign(target, releases.bundle(2), type="downloadonly")
    assert card.follow().result.value == "update-available"
    assert state_of(hawkbit, action) == ("downloaded", False)
    card.follow()
    assert (card.boot(), card.states()) == (1, {"1": "committed"})
    action = hawkbit.assign(target, releases.bundle(2))
    assert card.follow().result.value == "reboot-needed"
    assert not any("Downloading: " in text for _, text in hawkbit.history(action))


def test_the_maintenance_window(card, hawkbit, target, releases):
    def window(hours_from_now):
        start = datetime.datetime.now(datetime.UTC) + datetime.timedelta(hours=hours_from_now)
        return {"schedule": f"0 0 {start.hour} * * ?", "duration": "02:00:00", "timezone": "+00:00"}

    action = hawkbit.assign(target, releases.bundle(2), maintenanceWindow=window(6))
    for _ in range(2):
        assert card.follow().result.value == "update-available"
    assert [kind for kind, _ in hawkbit.history(action)].count("downloaded") == 1
    assert card.boot() == 1

    hawkbit.assign(target, releases.bundle(2), maintenanceWindow=window(0))
    with card.device() as device:
        step = Server(device).follow(Request())
    assert (step.ready, step.window_open, card.boot()) == (True, True, 2)


def test_cancellation(card, hawkbit, target, releases):
    action = hawkbit.assign(target, releases.bundle(2))
    card.follow()
    hawkbit.call("DELETE", action)
    assert card.follow().result.value == "nothing-to-do"
    assert state_of(hawkbit, action) == ("canceled", False)
    assert (card.boot(), card.states()) == (1, {"1": "committed"})

    action = hawkbit.assign(target, releases.bundle(2))
    card.follow()
    card.boot()
    card.commit()
    hawkbit.call("DELETE", action)  # too late
    card.follow()
    assert state_of(hawkbit, action) == ("finished", False)


def test_the_server_cannot_vouch_for_a_bundle(card, hawkbit, target, releases, tmp_path):
    bundle = bundle_of(releases.tree(2), tmp_path / "2.abu", keys.generate(tmp_path / "key"), version="2")
    action = hawkbit.assign(target, bundle)
    with pytest.raises(Error, match="trust"):
        card.follow()
    assert (state_of(hawkbit, action), card.states()) == (("error", False), {"1": "committed"})
