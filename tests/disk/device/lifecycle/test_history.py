"""What a device can tell about its past, and about a failure."""

import json

import pytest

from abupdate.device.lifecycle import rollback, trial
from abupdate.device.lifecycle.trial import Phase
from abupdate.device.record import history
from abupdate.errors import Code, Error


def phase(card):
    with card.device(write=False) as device:
        return trial.phase(device)


@pytest.mark.strategy("snapshot")
def test_each_transition_is_listed_with_its_reason_also_after_a_factory_reset(card, cli):
    assert phase(card) is Phase.NONE
    card.apply(2)
    assert phase(card) is Phase.ARMED
    card.boot()
    assert phase(card) is Phase.RUNNING
    with pytest.raises(Error) as refusal:
        card.apply(3)
    assert refusal.value.code is Code.TRIAL_RUNNING
    card.start()  # a power cut
    assert phase(card) is Phase.INTERRUPTED
    card.settle()
    card.boot()
    card.fail()
    assert phase(card) is Phase.FAILED
    card.boot()
    card.update(3)
    card.rollback()
    card.factory_reset()
    card.boot()
    card.power_off()

    listed = json.loads(cli("history", "--json", "--disk", card.path).stdout)["history"]
    assert [(item["version"], item["deployment"], item["event"], item["reason"]) for item in listed] == [
        ("2", 2, "staged", None),
        ("2", 2, "armed", "try 1 of 3"),
        ("2", 2, "trial", None),
        ("2", 2, "failed", "the device was reset before the commit, by a panic, a hang or a power cut"),
        ("2", 2, "armed", "try 2 of 3"),
        ("2", 2, "trial", None),
        ("2", 2, "failed", "a check failed"),
        ("2", 2, "rejected", "a check failed"),
        ("3", 3, "staged", None),
        ("3", 3, "armed", "try 1 of 3"),
        ("3", 3, "trial", None),
        ("3", 3, "healthy", None),
        ("3", 3, "committed", None),
        ("3", 3, "rolled-back", "on request, to release 1"),
    ]
    shown = cli("history", "--disk", card.path, "--debug")
    assert shown.stdout.splitlines()[7].split(None, 3)[1:] == ["2", "rejected", "a check failed"]
    assert "debug: running sfdisk --json" in shown.stderr
    assert '"partitiontable"' in shown.stderr


def test_the_number_of_a_removed_deployment_is_not_used_again(card, monkeypatch):
    monkeypatch.setattr(history, "LENGTH", 3)
    card.apply(2)
    with card.device() as device:
        rollback.unstage(device, "withdrawn")
    assert card.states() == {"1": "committed"}
    card.apply(3)
    assert [release["install"] for release in card.status()["releases"]] == [1, 3]
    assert card.history() == [("2", "unstaged"), ("3", "staged"), ("3", "armed")]
