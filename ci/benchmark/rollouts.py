"""Simulated fleets, whose reports go through the real format, and whose rollouts the real rules steer.

Each hour, a device may be switched off or on, lose its link, check its channel, or go through a trial.
"""

import hashlib
import statistics
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from enum import IntEnum
from functools import cache
from typing import NamedTuple

import numpy as np
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from numpy.typing import NDArray

from abupdate.fleet import evidence
from abupdate.fleet.evidence import Action, Progress
from abupdate.fleet.sighting import Sighting
from abupdate.publish.plan import Terms
from abupdate.release import channel, report
from abupdate.signing import keys

DEVICES, SEEDS = 10_000, 100
TERMS = Terms([1, 10, 50, 100])
HOUR, DAYS, JOB_EVERY, CHECK_EVERY, TRIES = 3600, 21, 3, 6, 3
# Each hour. On average 5% are off, for a day, and 2% are behind one of 100 links that is down, for six hours.
SWITCHED_OFF, SWITCHED_ON, LINK_DOWN, LINK_UP, LINKS = 0.0022, 1 / 24, 0.0034, 1 / 6, 100
# Flaky power cuts a third of the trials of one device in twenty. One reboot in a thousand is a card's last.
FLAKY, CUT, DIES = 0.05, 1 / 3, 0.001

Mask = NDArray[np.bool]  # which devices
OLD, NEW = report.Release("1", "1" * 16), report.Release("2", "2" * 16)


class Phase(IntEnum):
    OLD = 0
    TRIAL = 1
    BETWEEN_TRIES = 2
    REJECTED = 3
    NEW = 4


class Fault(NamedTuple):
    title: str
    fails: float = 0
    silent_in_trial: float = 0
    silent_after_commit: float = 0


FAULTS = [
    Fault("A good release"),
    Fault("Fails on 10%", fails=0.1),
    Fault("Goes silent in its trial on 10%", silent_in_trial=0.1),
    Fault("Goes silent after its commit on 10%", silent_after_commit=0.1),
]


class Ending(NamedTuple):
    action: Action
    reached: float  # the per cent of the fleet that has tried the release
    days: float


@cache
def _read(number: int, phase: Phase) -> Sighting:
    """A device has few different reports, so each is signed and verified once for all seeds."""
    fell = report.Fallback(NEW.version, NEW.id, "its trial has failed", [])
    facts = report.Report(
        counter=int(phase),
        device_id=(name := f"device-{number}"),
        compatible="box",
        channel="stable",
        running=NEW if phase is Phase.NEW else OLD,
        default=NEW if phase is Phase.NEW else OLD,
        trial=NEW if phase in (Phase.TRIAL, Phase.BETWEEN_TRIES) else None,
        rejected=[NEW.id] if phase is Phase.REJECTED else [],
        fallback=fell if phase in (Phase.BETWEEN_TRIES, Phase.REJECTED) else None,
        health="passed",
    )
    key = Ed25519PrivateKey.from_private_bytes(hashlib.sha256(name.encode()).digest())
    place = report.name_for(keys.public_of(key))
    public, decoded = report.decode(place, report.encode(facts, key))
    return Sighting(place, public, name, decoded, None, None)


class Fleet:
    def __init__(self, fault: Fault, seed: int, size: int) -> None:
        self._random, self._size = np.random.default_rng(seed), size
        self.release = channel.Release("2", NEW.id + f"{seed:048x}", "2.abu", 0)
        self._fails, self._hangs, self._vanishes = (self._some(share) for share in fault[1:])
        self._flaky, self._off, self._dead = self._some(FLAKY), self._some(0.05), self._some(0)
        self._link = self._random.integers(LINKS, size=size)
        self._down: Mask = np.zeros(LINKS, bool)
        self._checks_at = self._random.integers(CHECK_EVERY, size=size)
        self._phase, self._told, self.tries = (np.zeros(size, int) for _ in range(3))
        self._seen = -self._random.uniform(0, 24 * HOUR, size)
        self._unread, self._sightings = self._some(1), [_read(n, Phase.OLD) for n in range(size)]
        self._offered = self._some(0)

    def _some(self, share: float) -> Mask:
        return self._random.random(self._size) < share

    def offer(self, share: float) -> None:
        self.release.rollout = share
        self._offered = np.array([self.release.reaches(device.enrolled_as) for device in self._sightings])

    def _report(self, online: Mask, now: float) -> None:
        due = online & ~self._dead & ((self._told != self._phase) | (now - self._seen >= 24 * HOUR))
        self._told[due], self._seen[due] = self._phase[due], now
        self._unread |= due

    def pass_hour(self, hour: int) -> None:
        """A trial's outcome is known in the next hour, so anything may come between its two reports."""
        self._off = np.where(self._off, ~self._some(SWITCHED_ON), self._some(SWITCHED_OFF))
        self._down = self._random.random(LINKS) < np.where(self._down, 1 - LINK_UP, LINK_DOWN)
        online, phase = ~self._off & ~self._down[self._link], self._phase

        ending = (phase == Phase.TRIAL) & ~self._off & ~self._dead
        self._dead |= ending & (self._hangs | self._some(DIES))
        cut = ending & ((self._flaky & self._some(CUT)) | ~online)
        phase[ending] = np.where(self._fails, Phase.REJECTED, Phase.NEW)[ending]
        phase[cut] = np.where(self.tries < TRIES, Phase.BETWEEN_TRIES, Phase.REJECTED)[cut]
        self._report(online, hour * HOUR)
        self._dead |= (self._told == Phase.NEW) & self._vanishes

        checks = online & ~self._dead & (self._checks_at == hour % CHECK_EVERY)
        starting = checks & self._offered & np.isin(phase, (Phase.OLD, Phase.BETWEEN_TRIES))
        phase[starting] = Phase.TRIAL
        self.tries[starting] += 1
        self._report(online, hour * HOUR)

    def survey(self) -> list[Sighting]:
        for number in map(int, np.flatnonzero(self._unread)):
            read = _read(number, Phase(int(self._told[number])))
            self._sightings[number] = replace(read, seen=float(self._seen[number]))
        self._unread[:] = False
        return self._sightings


def roll_out(fault: Fault, seed: int, size: int = DEVICES, *, steered: bool = True) -> Ending:
    """Unless it is `steered`, each step follows when the last has held."""
    fleet, since, action = Fleet(fault, seed, size), 0, Action.WAIT
    index = channel.Index("stable", "box", 1, [fleet.release])
    fleet.offer(TERMS.steps[0])
    for hour in range(1, DAYS * 24):
        fleet.pass_hour(hour)
        now, share = hour * HOUR, fleet.release.rollout
        if steered and hour % JOB_EVERY == 0:
            verdict = evidence.judge(fleet.survey(), index, fleet.release, TERMS, Progress(0, since, now))
            action, share = verdict.action, verdict.share
        elif not steered and now - since >= TERMS.hold:
            later = [step for step in TERMS.steps if step > share]
            action, share = (Action.WAIT, later[0]) if later else (Action.FINISH, share)
        if action in (Action.HALT, Action.FINISH):
            break
        if share != fleet.release.rollout:
            fleet.offer(share)
            since = now
    return Ending(action, 100 * np.count_nonzero(fleet.tries) / size, hour / 24)


def _row(fault: Fault, size: int, steered: bool) -> list[str]:
    endings = [roll_out(fault, seed, size, steered=steered) for seed in range(SEEDS)]
    return [
        fault.title,
        f"{size:,}",
        "steered" if steered else "fixed",
        *(str(sum(ending.action is action for ending in endings)) for action in (Action.HALT, Action.FINISH)),
        str(sum(ending.reached <= 2 for ending in endings)),
        f"{statistics.mean(ending.reached for ending in endings):.1f}%",
        f"{statistics.median(ending.days for ending in endings):.1f}",
    ]


def measure() -> Iterator[str]:
    """Lines of Markdown."""
    yield "| Release | Devices | Schedule | Halted | Ended | Reached at most 2% | Mean reach | Median days |"
    yield "|---|--:|---|--:|--:|--:|--:|--:|"
    cases = [(fault, DEVICES, steered) for fault in FAULTS for steered in (True, False)]
    cases += [(fault, 20, True) for fault in FAULTS[:2]]
    with ProcessPoolExecutor() as pool:
        for row in pool.map(_row, *zip(*cases, strict=True)):
            yield f"| {' | '.join(row)} |"
