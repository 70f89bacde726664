"""What the reports say of a rollout, and what follows from that. No I/O."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import NamedTuple

from abupdate.fleet.sighting import Sighting
from abupdate.publish.plan import Terms
from abupdate.release.channel import Index, Release
from abupdate.release.report import ID_DIGITS
from abupdate.release.version import compare

_HOUR = 3600
OVERDUE = 28 * _HOUR  # a device reports daily, give or take
LOST = 12 * _HOUR  # in a trial; most outages are shorter
_QUORUM = 2 / 3
# A step that reaches fewer devices is enlarged, but never beyond these.
_ENOUGH, _MOST_DEVICES, _MOST_SHARE = 5, 20, 50


class Action(StrEnum):
    WAIT = "wait"
    WIDEN = "widen"
    FINISH = "finish"
    HALT = "halt"


@dataclass
class Tally:
    """The devices with a vote that a step reaches. One that has been off since before it is left out."""

    passed: list[Sighting] = field(default_factory=list)
    failed: list[Sighting] = field(default_factory=list)
    lost: list[Sighting] = field(default_factory=list)  # began the trial, and fell silent
    trying: list[Sighting] = field(default_factory=list)
    quiet: list[Sighting] = field(default_factory=list)  # committed it, and is overdue
    doubted: list[Sighting] = field(default_factory=list)
    waiting: list[Sighting] = field(default_factory=list)

    def counts(self) -> dict[str, int]:
        return {name: len(devices) for name, devices in vars(self).items()}

    @property
    def size(self) -> int:
        return sum(self.counts().values())


class Verdict(NamedTuple):
    action: Action
    share: float  # from now on
    reason: str
    tally: Tally


class Progress(NamedTuple):
    """The times are the store's."""

    began: float
    since: float  # when the present share was put in place
    now: float


def _id(device: Sighting) -> str:
    return device.report.device_id if device.report else device.enrolled_as


def _follows(device: Sighting, index: Index) -> bool:
    report = device.report
    return not report or (report.compatible, report.channel) == (index.compatible, index.channel)


def _kind(device: Sighting, release: Release, now: float, last_heard: float) -> str:
    """The name of its list in a tally, if it has to do with the release."""
    wanted, report, seen = release.id[:ID_DIGITS], device.report, device.seen or 0
    is_ill = report and not report.held_back and (report.running.id, report.health) == (wanted, "failed")
    if is_ill or (report and wanted in report.rejected):
        return "failed"
    if report and not device.doubt:
        if report.trial and report.trial.id == wanted:
            # Silence counts only while other reports arrive. Between two tries, a device reports daily.
            patience = OVERDUE if report.fallback and report.fallback.id == wanted else LOST
            return "lost" if last_heard - seen > patience else "trying"
        if report.held_back:
            return ""
        if report.default.id == report.running.id == wanted:
            return "quiet" if now - seen > OVERDUE else "passed"
    if not release.reaches(_id(device)):
        return ""
    if device.doubt or not report:
        return "doubted"
    is_behind = compare(report.default.version, release.version) <= 0
    return "waiting" if is_behind and now - seen <= OVERDUE else ""


def _tally(voters: Sequence[Sighting], release: Release, now: float) -> tuple[Tally, list[Sighting]]:
    """Returns the other devices too."""
    tally, others = Tally(), list[Sighting]()
    last_heard = max((device.seen or 0 for device in voters), default=0)
    for device in voters:
        kind = _kind(device, release, now, last_heard)
        (getattr(tally, kind) if kind else others).append(device)
    return tally, others


def _unusually_quiet(tally: Tally, others: Sequence[Sighting], progress: Progress, sigmas: int) -> float:
    """Devices are switched off all the time. How many more than usual have fallen silent after the commit?"""
    heard = [seen for device in others if (seen := device.seen or 0) > progress.began - OVERDUE]
    usual = sum(progress.now - seen > OVERDUE for seen in heard) / max(1, len(heard))
    expected = usual * (len(tally.passed) + len(tally.quiet))
    return max(0, len(tally.quiet) - expected - sigmas * math.sqrt(expected))


def _enlarged(share: float, terms: Terms, release: Release, fleet: Sequence[Sighting], now: float) -> float:
    """The least share that reaches enough devices to judge by. Those without a vote bound it too."""
    alive = [_id(device) for device in fleet if device.enrolled_as and now - (device.seen or 0) <= OVERDUE]
    best, enough = share, min(_ENOUGH, math.ceil(len(alive) / 4))
    reached = sum(map(replace(release, rollout=share).reaches, alive))
    for wider in (wider for wider in terms.shares if share < wider <= _MOST_SHARE):
        offered = replace(release, rollout=wider)
        if reached >= enough or sum(offered.reaches(_id(device)) for device in fleet) > _MOST_DEVICES:
            break
        if (more := sum(map(offered.reaches, alive))) > reached:
            best, reached = wider, more
    return best


def judge(
    sightings: Sequence[Sighting], index: Index, release: Release, terms: Terms, progress: Progress
) -> Verdict:
    """`index` is the one in place, and has `release`."""
    fleet = [device for device in sightings if _follows(device, index)]
    voters = [device for device in fleet if device.enrolled_as and device.seen is not None]
    tally, others = _tally(voters, release, now := progress.now)
    share, size = release.rollout, tally.size
    allowed, failed = math.floor(size * terms.tolerance / 100), len(tally.failed) + len(tally.lost)

    def verdict(action: Action, reason: str, share: float = share) -> Verdict:
        return Verdict(action, share, reason, tally)

    # One silent device may have been unplugged. It stops the widening, which can be undone without a key.
    if failed > allowed and (tally.failed or failed > 1):
        return verdict(Action.HALT, f"{failed} of {size} devices have failed, and {allowed or 'none'} may")
    if _unusually_quiet(tally, others, progress, 4) > max(allowed, _ENOUGH - 1):
        return verdict(
            Action.HALT, f"{len(tally.quiet)} of {size} devices have fallen silent after the update"
        )
    if any((device.seen or 0) > now + _HOUR for device in voters):
        return verdict(Action.WAIT, "some reports are dated in the future, so a clock is wrong")
    unsure = len(tally.trying) + len(tally.doubted) + _unusually_quiet(tally, others, progress, 1)
    if failed + unsure > allowed:
        kinds = {"on trial": tally.trying, "silent": tally.lost + tally.quiet, "in doubt": tally.doubted}
        open_cases = ", ".join(f"{len(found)} {kind}" for kind, found in kinds.items() if found)
        return verdict(Action.WAIT, f"too many of its {size} devices may yet fail: {open_cases}")
    if share and size < _ENOUGH and (wider := _enlarged(share, terms, release, fleet, now)) > share:
        return verdict(Action.WIDEN, f"{share:g}% reached too few devices to judge by", wider)
    if not size:
        return verdict(Action.WAIT, "it reaches no device that reports and has a vote")
    passed = f"{len(tally.passed)} of {size} devices have passed"
    if len(tally.passed) < size * _QUORUM:
        return verdict(Action.WAIT, f"only {passed}")
    if (left := progress.since + terms.hold - now) > 0:
        return verdict(Action.WAIT, f"{passed}, and the step holds for {math.ceil(left / _HOUR)} h more")
    if later := [step for step in terms.steps if step > share]:
        return verdict(Action.WIDEN, passed, _enlarged(later[0], terms, release, fleet, now))
    return verdict(Action.FINISH, passed)
