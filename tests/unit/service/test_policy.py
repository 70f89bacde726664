"""Whether to fetch, stage or reboot now."""

import time
from types import SimpleNamespace

import pytest

from abupdate.device.record.config import Config
from abupdate.device.record.outcome import Outcome, Result
from abupdate.parsing import weekly_times
from abupdate.service import policy
from abupdate.sources.source import Answer, Goal, Offer

HOUR = 3600


def at(text):
    return time.strptime(f"2026-06-0{'MoTuWeThFrSaSu'.index(text[:2]) // 2 + 1} {text[3:]}", "%Y-%m-%d %H:%M")


@pytest.mark.parametrize(
    ("text", "now", "hours_until", "hours_open"),
    [
        ("02:00-04:00", "Mo 01:00", 1, 2),
        ("02:00-04:00", "Mo 02:00", 0, 2),
        ("2:00 \u2013 4:00", "Mo 03:30", 0, 0.5),
        ("02:00-04:00", "Su 04:00", 22, 2),
        ("Sun\u00a023:00-01:00", "Mo 00:30", 0, 0.5),
        ("SAT, sunday 23:00-01:00", "Tu 00:00", 4 * 24 + 23, 2),
        ("Mon..Fri 22:00-24:00", "Sa 00:00", 2 * 24 + 22, 2),
        ("Fri-Mon 00:00-24:00", "Su 12:00", 0, 12),
    ],
)
def test_when_it_opens(text, now, hours_until, hours_open):
    assert policy.opens(weekly_times(text), at(now)) == (hours_until * HOUR, hours_open * HOUR)


def test_always_and_never():
    assert policy.opens(weekly_times("Always"), at("Su 23:59"))[0] == 0
    assert policy.opens(weekly_times("never"), at("Su 23:59")) is None


@pytest.mark.parametrize(
    "text", ["2-4", "02:00", "03:00-03:00", "24:00-01:00", "22:00-24:30", "Mo 1:00-2:00", "Sat"]
)
def test_what_is_not_a_window(text):
    with pytest.raises(ValueError, match="02:00-04:00"):
        weekly_times(text)


def offer(version, **fields):
    return Offer(f"id-{version}", str(version), [], **fields)


def decide(*offers, staged=None, manually=False, rejected=(), withdrawn=(), goal=None, **settings):
    """On a device that runs release 1."""
    running, staged = (n and SimpleNamespace(id=f"id-{n}", version=str(n)) for n in (1, staged))
    rejections = {f"id-{number}": "a check failed" for number in rejected}
    facts = policy.Facts(Config(**settings), running, running, staged, manually, rejections)
    idle = Outcome(Result.NOTHING_TO_DO, "1", "")
    answer = Answer(offers, idle, {f"id-{number}": "it is withdrawn" for number in withdrawn})
    return policy.decide(facts, answer, policy.Request(goal))


@pytest.mark.parametrize(
    ("offers", "rejected", "taken", "reason"),
    [
        ([offer(1), offer(2), offer(10)], [], "10", ""),
        ([offer(2), offer(3)], [3], "2", "Release 3 was rejected."),
        ([offer(2), offer(3, rolled_out=False)], [], "2", "Release 3 is not yet rolled out to this device."),
        ([offer(2, required=True), offer(3)], [], "2", ""),
        ([offer(2, required=True), offer(3)], [2], None, "Release 2 was rejected, and cannot be skipped."),
        ([offer(2, urgent=True)], [2], None, "Release 2 was rejected."),
    ],
)
def test_the_newest_release_that_the_device_may_take_is_chosen(offers, rejected, taken, reason):
    decision = decide(*offers, rejected=rejected)
    assert (decision.offer and decision.offer.version, decision.reason) == (taken, reason)


@pytest.mark.parametrize(
    ("offers", "is_urgent"),
    [
        ([offer(2)], False),
        ([offer(2, urgent=True)], True),
        ([offer(2, urgent=True), offer(3)], True),
        ([offer(2, required=True), offer(3, urgent=True)], True),
        ([offer(1, urgent=True), offer(2)], False),
        ([offer(2), offer(3, urgent=True, rolled_out=False)], False),
    ],
    ids=["plain", "urgent", "its-successor", "on-the-way", "running-already", "for-other-devices"],
)
def test_what_leads_to_an_urgent_release_overrules_automatic(offers, is_urgent):
    decision = decide(*offers, automatic="check")
    assert (decision.urgent, decision.goal) == (is_urgent, Goal.INSTALL if is_urgent else Goal.CHECK)
    assert decision.reason.endswith("since Automatic=check.") != is_urgent


def test_urgency_overrules_neither_a_release_that_opts_out_nor_a_request_to_check():
    decision = decide(offer(2, urgent=True), automatic="check", allow_urgent=False)
    assert (decision.urgent, decision.goal) == (False, Goal.CHECK)
    assert decide(offer(2, urgent=True), goal=Goal.CHECK).goal is Goal.CHECK


@pytest.mark.parametrize("goal", [None, *Goal])
@pytest.mark.parametrize("manually", [False, True])
def test_any_check_calls_off_a_withdrawn_release(goal, manually):
    decision = decide(staged=2, manually=manually, withdrawn=[2], goal=goal, automatic="check")
    assert (decision.unstage, decision.keeps_staged) == ("it is withdrawn", False)


@pytest.mark.parametrize(
    ("facts", "reason", "urgent_reason"),
    [
        ({}, None, None),
        ({"hold": 60}, "an application holds it back", None),
        ({"inhibitors": ["till"]}, "it is inhibited by till", None),
        ({"now": at("Mo 01:00"), "hold": 60}, "its window is closed", "its window is closed"),
        ({"window": weekly_times("never")}, "there is no RebootWindow=", "there is no RebootWindow="),
    ],
)
def test_an_urgent_release_waits_only_for_the_window(facts, reason, urgent_reason):
    moment = policy.Moment(at("Mo 03:00"), weekly_times("02:00-04:00"))._replace(**facts)
    waits = (policy.wait_for_reboot(moment, urgent=urgent) for urgent in (False, True))
    assert [wait and wait.reason for wait in waits] == [reason, urgent_reason]
