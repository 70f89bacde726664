"""Devices and the real hawkBit server. The vm tier has a rollout."""

import datetime
import os
import shutil

import pytest

import services
from abupdate.errors import Error
from abupdate.service import supervisor
from abupdate.service.server import connection_error
from abupdate.signing import keys
from abupdate.sources import files
from trees import bundle_of, flip, put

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
    card.run_timer()
    with card.device() as device:
        assert (0.8 <= card.systemd.next_run / 3723 <= 1.2, connection_error(device)) == (True, None)
    attributes = hawkbit.get(f"targets/{name}/attributes")
    assert (attributes["compatible"], attributes["version"]) == ("box", "1")


def test_success_is_reported_only_after_the_commit(card, hawkbit, target, releases):
    action = hawkbit.assign(target, releases.bundle(2), releases.delta(1, 2), releases.delta(3, 4))
    offer = card.follow(dry_run=True)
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


def test_a_timer_that_only_checks_still_answers_and_reports(card, hawkbit, target, releases):
    settings = card.root / "etc/abupdate/abupdate.conf"
    settings.write_text(f"{settings.read_text()}Automatic=check\n")
    replaced, action = (hawkbit.assign(target, releases.bundle(number)) for number in (3, 2))
    assert not card.run_timer()
    assert (card.status()["last_check"]["version"], card.states()) == ("2", {"1": "committed"})
    assert state_of(hawkbit, replaced) == ("canceled", False)
    card.follow()
    assert (card.boot(), card.commit()) == (2, "done")
    card.run_timer()
    assert state_of(hawkbit, action) == ("finished", False)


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
    assert (card.run_timer(), card.boot()) == (True, 2)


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


@pytest.fixture
def front(card, hawkbit, target, site):
    """Serves hawkBit through nginx, which gives its own answer wherever `pattern` matches the path."""
    card.configure(
        HawkBit=f"{site.url}/DEFAULT", DeviceID=target, TokenFile="/etc/token", TokenKind="gateway"
    )
    onward = f"proxy_pass http://127.0.0.1:{hawkbit.port}; proxy_set_header Host $http_host;"

    def serve(pattern="^$", status=500, *, most=0):
        # A long Retry-After ends the attempts at once.
        refusal = f"add_header Retry-After 3600 always; return {status};"
        if most:
            refusal = f"client_max_body_size {most}; {onward}"
        return site.serve(f"location ~ {pattern} {{ {refusal} }} location / {{ {onward} }}")

    return serve


def test_a_pre_release_reports_its_attributes_and_goes_on(card, hawkbit, target, releases, key, tmp_path):
    candidate = bundle_of(releases.tree(2), tmp_path / "rc.abu", key, version="1.1~rc1")
    action = hawkbit.assign(target, candidate)
    card.follow()
    card.start()
    supervisor.start(card.access("supervisor"))
    card.commit()
    assert card.follow().result.value == "done"
    assert state_of(hawkbit, action) == ("finished", False)
    assert hawkbit.get(f"targets/{target}/attributes")["version"] == "1.1-rc1"
    hawkbit.assign(target, releases.bundle(3))
    assert card.follow().result.value == "reboot-needed"


@pytest.mark.parametrize("status", [429, pytest.param(403, marks=pytest.mark.full)])
def test_no_failed_report_stands_before_an_update(card, hawkbit, target, releases, front, status):
    hawkbit.call("PUT", f"targets/{target}", {"requestAttributes": True})
    action = hawkbit.assign(target, releases.bundle(2))
    with front("feedback|configData", status):
        assert card.follow().result.value == "reboot-needed"
        card.boot()
        card.fail()
        card.boot()
        for _ in range(2):
            assert "at a later poll" in card.follow().message
    assert (card.one_shot(), hawkbit.get(action)["active"]) == (None, True)
    with front("feedback", most=100):  # which leaves no room for the reason
        assert "hawkBit knows" in card.follow().message
    assert state_of(hawkbit, action) == ("error", False)


def test_an_artifact_that_is_refused_leaves_the_action_open(card, hawkbit, target, releases, front):
    action = hawkbit.assign(target, releases.bundle(2))
    for status in (401, 403, 404, 522):
        with front("/artifacts/", status), pytest.raises(Error, match=f"HTTP {status}"):
            card.follow()
        assert hawkbit.get(action)["active"]
    with front():
        assert card.follow().result.value == "reboot-needed"


def test_a_cancellation_during_the_download(card, hawkbit, target, releases, monkeypatch):
    def cancel_first(*arguments):
        hawkbit.call("DELETE", action)
        return fitting(*arguments)

    action, fitting = hawkbit.assign(target, releases.bundle(2)), files.offers
    monkeypatch.setattr(files, "offers", cancel_first)
    assert card.follow().result.value == "nothing-to-do"
    assert (state_of(hawkbit, action), card.states()) == (("canceled", False), {"1": "committed"})


def test_the_bundle_serves_if_the_delta_is_damaged(card, hawkbit, target, releases, front, tmp_path):
    delta = tmp_path / "delta.abu"
    shutil.copy(releases.delta(1, 2), delta)
    flip(delta, delta.stat().st_size - 1)
    action = hawkbit.assign(target, shutil.copy(releases.bundle(2), tmp_path / "whole.abu"), delta)
    with front("whole.abu", 403), pytest.raises(Error, match="damaged"):
        card.follow()
    assert hawkbit.get(action)["active"]
    with front():
        assert card.follow().result.value == "reboot-needed"


def test_an_interval_of_a_day(card, hawkbit, target):
    hawkbit.configure("pollingTime", "PT24H")
    card.run_timer()
    assert 0.8 <= card.systemd.next_run / 86400 <= 1.2
