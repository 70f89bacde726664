"""The supervisor and the health checks, with the real systemd to run the checks."""

import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from abupdate.device.lifecycle import health
from abupdate.errors import Code, Error
from abupdate.process import BASE_ENVIRONMENT
from abupdate.service import supervisor
from abupdate.service.access import Access
from cards import Releases
from trees import put
from user_manager import UNITS, UserManager

# Once the root is mounted, a boot is the same under both strategies.
pytestmark = pytest.mark.strategy("snapshot")


def check(name, script):
    return {f"usr/lib/abupdate/health.d/{name}": f"#!/bin/sh\n{script}\n"}


def settings(**values):
    return {"usr/lib/abupdate/abupdate.conf": "".join(f"{name}={value}\n" for name, value in values.items())}


def service(name, command, before=""):
    return {
        f"{UNITS}/{name}.service": f"[Unit]\nBefore={before}\n[Service]\nType=oneshot\nExecStart={command}\n"
    }


def check_unit(name, command):
    """Only ordered before the target, which is therefore reached even if it fails."""
    return service(name, command, before="boot-complete.target")


class Boots:
    """Boots a card, and runs the supervisor beside the test."""

    def __init__(self, card, releases, monkeypatch):
        self.card, self._releases, self._monkeypatch = card, releases, monkeypatch
        self.manager, self.pool = None, ThreadPoolExecutor()

    def stage(self, *groups, number=2, without=None):
        tree = self._releases.tree(number)
        for name, text in (item for files in groups for item in files.items()):
            put(tree, name, text, 0o755 if text.startswith("#!") else 0o644)
        if without:
            shutil.rmtree(tree / without)
        assert self.card.apply(self._releases.bundle(number)) == "reboot-needed"

    def start(self):
        self.stop()
        self.card.start()
        self.manager = UserManager(self.card)
        self._monkeypatch.setitem(BASE_ENVIRONMENT, "PATH", f"{self.manager.bin}:/usr/sbin:/usr/bin")
        self.supervisor = self.pool.submit(supervisor.run, Access(self.card.this_boot, "supervisor"))

    def stop(self):
        if self.manager:
            self.manager.close()
        self.manager = None

    def expect_commit(self, version="2"):
        self.supervisor.result(120)
        status = self.card.status()
        assert (status["running"], status["default"], status["health"]) == (version, version, "passed")
        assert (status["trial"], status["fallback"], status["warnings"]) == (None, None, [])

    def expect_reset(self):
        """Does what abupdate-fallback.service does. Returns the status of the old release."""
        with pytest.raises(Error) as failure:
            self.supervisor.result(120)
        assert failure.value.code is Code.UNHEALTHY
        supervisor.explain_reset(Access(self.card.this_boot, "supervisor"))
        self.stop()
        assert self.card.boot() == 1
        return self.card.status()

    def expect_rejection(self, reason):
        status = self.expect_reset()
        assert [item["reason"] for item in status["rejected"]] == [reason]
        assert (status["trial"], status["next_boot"]) == (None, "1")

    def expect_another_try(self, reason):
        status = self.expect_reset()
        assert status["fallback"]["reason"] == f"{reason} (try 1 of 3)"
        assert status["trial"] == {"version": "2", "try": 2, "tries": 3, "armed": True}


@pytest.fixture
def boots(card, tmp_path, key, monkeypatch):
    monkeypatch.setattr(health, "TICK", 0.2)
    made = Boots(card, Releases(tmp_path / "releases", key), monkeypatch)
    yield made
    made.stop()
    made.pool.shutdown()


def wait_until(condition):
    end = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < end
        time.sleep(0.05)


def held_check(folder):
    return check("app", f"touch {folder}/checking; until [ -e {folder}/pass ]; do sleep 0.1; done")


def test_a_trial_is_committed_after_its_checks_and_stays_up_when_they_fail_later(boots, card, tmp_path):
    # A unit that is not ordered before the target is no check.
    later = check("later", f"[ ! -e {tmp_path}/broken ]")
    boots.stage(held_check(tmp_path), later, check_unit("probe", "true"), service("extra", "false"))
    boots.start()
    wait_until((tmp_path / "checking").exists)
    assert (card.status()["default"], card.status()["health"]) == ("1", "pending")
    (tmp_path / "pass").touch()
    boots.expect_commit()

    (tmp_path / "broken").touch()
    boots.start()
    boots.supervisor.result(120)
    status = card.status()
    assert (status["running"], status["next_boot"], status["health"]) == ("2", "2", "failed")
    reason = "the health check later failed; failed units: extra.service"
    assert (status["warnings"], status["rejected"]) == ([f"this boot is unhealthy: {reason}"], [])


@pytest.mark.parametrize(
    ("files", "reason"),
    [
        (check("1-fine", "true") | check("2-app", "exit 3"), "the health check 2-app failed"),
        (check_unit("probe", "false"), "the health check probe.service failed"),
        (
            check("modem", "exit 75") | check_unit("probe", "false"),
            "the health check modem, probe.service failed",
        ),
        (
            service("mute", "sleep infinity") | settings(HealthDeadline="2s"),
            "the health checks did not pass within 2 s; still waiting for mute.service",
        ),
        (
            {f"{UNITS}/app.service": "[Service]\nExecStart=false\nRestart=always\nRestartSec=1h\n"}
            | check("app", "sleep 1; exit 1"),
            "the health check app failed; restarted units: app.service",
        ),
        (settings(AutoCommit="no", CommitDeadline="1s"), "nothing committed it within 1 s"),
    ],
    ids=["executable", "unit", "failure-outweighs-75", "deadline", "restarts", "commit-deadline"],
)
def test_a_trial_is_rejected_with_its_reason(boots, files, reason):
    boots.stage(files)
    boots.start()
    boots.expect_rejection(reason)


def test_a_release_that_trusts_no_key_is_rejected(boots):
    boots.stage(without="usr/lib/abupdate/keys")
    boots.start()
    cause = "the release trusts no key: there is none in /usr/lib/abupdate/keys"
    boots.expect_rejection(f"it could not take the next update: {cause}")


def test_exit_status_75_costs_a_try_and_without_auto_commit_the_next_waits(boots, card, tmp_path):
    boots.stage(check("modem", f"[ -e {tmp_path}/signal ] || exit 75"), settings(AutoCommit="no"))
    boots.start()
    boots.expect_another_try("the health check modem asked for another try")
    (tmp_path / "signal").touch()
    boots.start()
    wait_until(lambda: ("2", "healthy") in card.history())
    assert card.states() == {"1": "committed", "2": "trial"}
    assert not boots.supervisor.done()
    assert card.commit() == "done"
    boots.expect_commit()


def test_emergency_mode_cancels_the_checks_and_costs_only_a_try(boots, tmp_path):
    boots.stage(held_check(tmp_path))
    boots.start()
    wait_until((tmp_path / "checking").exists)
    boots.manager.systemctl("start", "emergency.target")
    boots.manager.systemctl("stop", "abupdate-checks.service")
    boots.expect_another_try("it dropped to emergency mode")


def test_a_committed_boot_counts_as_unfinished_only_in_emergency_mode(boots, card, tmp_path, monkeypatch):
    def counts():
        return [path.read_text() for path in card.run.glob("state/unfinished-boots/*")]

    boots.stage(held_check(tmp_path))
    card.boot()
    card.commit()
    boots.start()
    wait_until((tmp_path / "checking").exists)
    boots.manager.systemctl("start", "emergency.target")
    boots.manager.systemctl("stop", "abupdate-checks.service")
    boots.supervisor.result(120)
    assert counts() == ["2 1 0\n"]
    assert boots.manager.reboots.exists()

    # A check that outlasts the time for which the device is usually on says nothing against the release.
    monkeypatch.setattr(supervisor, "STEADY", 0.5)
    boots.start()
    wait_until(lambda: not counts())
    assert card.status()["health"] == "pending"
    boots.manager.systemctl("kill", "--signal=KILL", "abupdate-checks.service")
    boots.supervisor.result(120)
    assert (card.status()["health"], boots.manager.reboots.exists()) == ("failed", False)


def test_failed_housekeeping_does_not_fail_a_good_trial(boots, card, monkeypatch):
    def fail(*_):
        raise RecursionError

    boots.stage()
    for name in (
        "abupdate.device.lifecycle.journal.save",
        "abupdate.device.etc.origins.note_release",
        "abupdate.device.record.data.Data.label_etc",
        "abupdate.device.lifecycle.boot_count.reset",
        "abupdate.device.lifecycle.cleanup.clean_or_warn",
    ):
        monkeypatch.setattr(name, fail)
    boots.start()
    boots.expect_commit()
    assert not card.this_boot.resets_on_failure
