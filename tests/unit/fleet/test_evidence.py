"""What a rollout makes of the reports."""

from dataclasses import replace

import pytest

from abupdate.fleet import evidence
from abupdate.fleet.evidence import Action, Progress
from abupdate.fleet.sighting import Doubt, Sighting
from abupdate.publish.plan import Terms
from abupdate.release import channel, report

HOUR, NOW = 3600, 10**9
OLD, NEW = report.Release("1", "1" * 16), report.Release("2", "2" * 16)
FELL = report.Fallback("2", NEW.id, "health.d/app exited 1", [])
TERMS = Terms([1, 10, 50, 100])
PASSED = {"running": NEW, "default": NEW, "health": "passed"}
FAILED = {"rejected": [NEW.id], "fallback": FELL}


def release_at(share):
    return channel.Release("2", "2" * 64, "2.abu", 1, rollout=share)


def device(name, *, age=1, vote=True, doubt=None, **facts):
    facts = {"compatible": "box", "channel": "stable", "running": OLD, "default": OLD, **facts}
    said = report.Report(device_id=name, **facts)
    return Sighting(name, b"", name if vote else "", said, NOW - age * HOUR, None, doubt)


def fleet(size, share, *special, rest=PASSED):
    """Of the devices that the share reaches, the first are as `special` says, and the others as `rest`."""
    waiting = list(special)
    return [
        device(name, **((waiting.pop() if waiting else rest) if release_at(share).reaches(name) else {}))
        for name in map(str, range(size))
    ]


def judge(devices, share, *, held=49, terms=TERMS, release=None):
    release = release or release_at(share)
    progress = Progress(NOW - held * HOUR, NOW - held * HOUR, NOW)
    return evidence.judge(devices, channel.Index("stable", "box", 1, [release]), release, terms, progress)


@pytest.mark.parametrize(
    ("special", "count", "action", "reason"),
    [
        ({}, 0, Action.WIDEN, "devices have passed"),
        (FAILED, 2, Action.WIDEN, "devices have passed"),
        (FAILED, 4, Action.HALT, "4 of"),
        ({**PASSED, "health": "failed"}, 4, Action.HALT, "have failed"),
        ({**PASSED, "health": "failed", "held_back": True}, 4, Action.WIDEN, "devices have passed"),
        ({**FAILED, "held_back": True}, 4, Action.HALT, "have failed"),
        ({"trial": NEW, "age": 14}, 4, Action.HALT, "have failed"),
        ({"trial": NEW}, 4, Action.WAIT, "4 on trial"),
        ({"trial": NEW, "fallback": FELL, "age": 20}, 4, Action.WAIT, "4 on trial"),
        ({**PASSED, "age": 30}, 4, Action.WAIT, "4 silent"),
        ({**PASSED, "age": 30}, 9, Action.HALT, "silent after the update"),
        ({**PASSED, "doubt": Doubt.JUNK}, 4, Action.WAIT, "4 in doubt"),
        ({**FAILED, "doubt": Doubt.JUNK}, 4, Action.HALT, "have failed"),
        ({**FAILED, "vote": False}, 9, Action.WIDEN, "devices have passed"),
        ({**FAILED, "channel": "beta"}, 9, Action.WIDEN, "devices have passed"),
        ({"age": 100}, 30, Action.WIDEN, "devices have passed"),
        ({"staged": NEW}, 40, Action.WAIT, "only"),
        ({**PASSED, "age": -2}, 1, Action.WAIT, "a clock is wrong"),
    ],
)
def test_a_step_of_about_a_hundred_devices(special, count, action, reason):
    verdict = judge(fleet(1000, 10, *[special] * count), 10)
    assert (verdict.action, verdict.share) == (action, 50 if action is Action.WIDEN else 10)
    assert reason in verdict.reason


def test_a_step_holds_but_a_halt_does_not_wait():
    assert judge(fleet(1000, 10), 10, held=47).reason.endswith("holds for 1 h more")
    assert judge(fleet(1000, 10, *[FAILED] * 4), 10, held=0).action is Action.HALT


@pytest.mark.parametrize(
    "devices",
    [
        [],
        fleet(1000, 10, rest={**PASSED, "vote": False}),
        [replace(one, seen=None) for one in fleet(1000, 10)],
        [replace(one, report=None, doubt=Doubt.JUNK) for one in fleet(1000, 10)],
    ],
    ids=["nobody", "no votes", "no reports", "junk"],
)
def test_nothing_widens_without_evidence(devices):
    assert judge(devices, 10).action is Action.WAIT


def test_a_report_host_that_is_down_neither_widens_nor_halts():
    before = fleet(1000, 10, *[{"trial": NEW}] * 9)
    assert judge([replace(one, seen=one.seen - 40 * HOUR) for one in before], 10).action is Action.WAIT


def test_devices_that_are_switched_off_as_often_as_the_others_do_not_count():
    devices = [
        replace(one, seen=NOW - 30 * HOUR) if number % 8 == 0 else one
        for number, one in enumerate(fleet(1000, 10))
    ]
    verdict = judge(devices, 10)
    assert (verdict.action, len(verdict.tally.quiet) > 9) == (Action.WIDEN, True)


def test_a_small_fleets_first_step_grows_to_five_devices_and_no_further():
    verdict = judge(fleet(20, 1, rest={}), 1, held=0)
    reached = [sum(release_at(share).reaches(str(n)) for n in range(20)) for share in TERMS.shares]
    at = TERMS.shares.index(verdict.share)
    assert (verdict.action, reached[at - 1] < 5 <= reached[at]) == (Action.WIDEN, True)
    assert judge(fleet(20, verdict.share, rest={}), verdict.share).action is Action.WAIT


def test_devices_without_a_vote_keep_a_step_from_growing():
    devices = [
        replace(one, enrolled_as=one.name if int(one.name) < 20 else "") for one in fleet(3000, 1, rest={})
    ]
    verdict = judge(devices, 1, held=0)
    assert (verdict.action, verdict.share) == (Action.WAIT, 1)


@pytest.mark.parametrize(
    ("special", "action"),
    [
        ([FAILED], Action.HALT),
        ([{"trial": NEW, "age": 99}], Action.WAIT),
        ([{"trial": NEW, "age": 14}] * 2, Action.HALT),
    ],
)
def test_among_few_devices_one_failure_halts_and_one_silence_only_waits(special, action):
    assert judge(fleet(20, 30, *special), 30).action is action


def test_named_devices_are_a_step_of_their_own():
    (release := release_at(0)).first = [release_at(0).ticket("7")]
    terms, others = Terms([0, 10, 100]), fleet(1000, 0)[8:]
    assert judge([device("7"), *others], 0, terms=terms, release=release).action is Action.WAIT
    verdict = judge([device("7", **PASSED), *others], 0, terms=terms, release=release)
    assert (verdict.action, verdict.share) == (Action.WIDEN, 10)


def test_the_last_step_is_watched_too():
    assert judge(fleet(100, 100), 100).action is Action.FINISH
    assert judge(fleet(100, 100, *[FAILED] * 4), 100).action is Action.HALT


def test_a_card_that_has_not_started_its_application_has_not_passed():
    verdict = judge(fleet(1000, 10, rest={**PASSED, "held_back": True}), 10)
    assert (verdict.action, verdict.tally.size) == (Action.WAIT, 0)
