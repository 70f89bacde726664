"""One run of `abupdate rollout`: putting the index in place that the evidence calls for."""

from collections import Counter
from collections.abc import Callable, Sequence
from enum import StrEnum
from pathlib import Path
from typing import Any, NamedTuple

from abupdate.errors import Code, Error
from abupdate.fleet import evidence
from abupdate.fleet.evidence import Action, Progress, Tally
from abupdate.fleet.sighting import Sighting
from abupdate.publish import plan as plans
from abupdate.publish.folder import Folder
from abupdate.publish.plan import Content, Plan
from abupdate.publish.remote import folder_at
from abupdate.release import channel as channels
from abupdate.release.report import ID_DIGITS
from abupdate.release.version import check_name
from abupdate.signing import keys

_PATIENCE = 3 * 86400  # beyond a step's hold, until a person is told


class Order(StrEnum):
    """What a person can ask for."""

    PAUSE = "pause"
    RESUME = "resume"
    FINISH = "finish"
    HALT = "halt"


class Result(NamedTuple):
    action: str
    message: str
    details: dict[str, Any]
    lines: Sequence[str] = ()  # on the failures


class _Rollout:
    """The plan of a folder that is open."""

    def __init__(self, folder: Folder, channel: str, plan: Plan, content: Content, *, dry_run: bool) -> None:
        self._folder, self._channel, self._dry_run = folder, channel, dry_run
        self.plan, self.content = plan, content
        self._name = channel + channels.SUFFIX
        self.in_place = folder.get(self._name) or b""
        self.index = channels.decode(f"{folder.name}/{self._name}", self.in_place, None, channel)

    def _put(self, data: bytes) -> None:
        if not self._dry_run and data != self.in_place:
            self._folder.write_index(self._name, data, channels.decode("", data, None, self._channel).serial)
            self._folder.finish([], self._name)

    def move_to(self, share: float) -> None:
        """The index comes first. If the job dies after it, the next run starts the step's hold."""
        self._put(self.content.indexes[self.content.terms.shares.index(share)])
        self.plan.share, self.plan.since = share, self._folder.now()
        if not self._dry_run:
            plans.save(self._folder, self._channel, self.plan)

    def finish(self) -> None:
        self._put(self.content.indexes[-1])
        if not self._dry_run:
            self._folder.delete([self._channel + plans.SUFFIX])

    def halt(self) -> None:
        """The plan stays, so that every later run fails too, until someone publishes."""
        self._put(self.content.halt)


def _no_plan(channel: str) -> Result:
    return Result("none", f"The channel {channel} has no rollout under way.", {})


def _failures(tally: Tally, release_id: str) -> list[dict[str, Any]]:
    def failure(device: Sighting) -> dict[str, Any]:
        assert device.report
        fell = device.report.fallback
        if fell and fell.id == release_id[:ID_DIGITS]:
            return {"reason": fell.reason, "log": fell.log}
        is_running = device.report.running.id == release_id[:ID_DIGITS]
        return {"reason": "it is unhealthy" if is_running else "it was rejected", "log": []}

    silent = {"reason": "it fell silent in its trial", "log": []}
    found = [(device, failure(device)) for device in tally.failed] + [
        (device, silent) for device in tally.lost
    ]
    return [{"device_id": device.enrolled_as, **why} for device, why in found]


def _by_reason(failures: list[dict[str, Any]]) -> list[str]:
    lines = []
    for reason, count in Counter(failure["reason"] for failure in failures).most_common(10):
        names = sorted(failure["device_id"] for failure in failures if failure["reason"] == reason)
        more = f" and {count - 3} more" if count > 3 else ""
        lines.append(f"On {', '.join(names[:3])}{more}: {reason}")
    return lines


def _already_halted(version: str) -> Error:
    hint = f"To offer it again, run 'abupdate publish {version} --reinstate', with the release key."
    return Error(f"the rollout of {version} has been halted", hint=hint, code=Code.HALTED)


def set_paused(to: Path | str, channel: str, *, paused: bool) -> Result:
    """It needs no key."""
    with (folder := folder_at(to)).opened(write=True):
        if not (plan := plans.load(folder, check_name("channel", channel))):
            raise Error(_no_plan(channel).message, hint="Check --to and --channel.", code=Code.NOT_FOUND)
        if (
            channels.decode(folder.name, folder.get(channel + channels.SUFFIX) or b"", None, channel).serial
            == plan.serial
        ):
            raise _already_halted(plan.version)
        if plan.paused and not paused:
            plan.since = folder.now()
        plan.paused = paused
        plans.save(folder, channel, plan)
    state = "is paused, and still halts if devices fail" if paused else "goes on"
    details = {"version": plan.version, "rollout": plan.share}
    return Result(
        "pause" if paused else "resume",
        f"At {plan.share:g}%, the rollout of {plan.version} {state}.",
        details,
    )


def steer(
    to: Path | str,
    channel: str,
    key: keys.PrivateKey,
    order: Order | Callable[[], Sequence[Sighting]],
    *,
    dry_run: bool = False,
) -> Result:
    """By a person's order, or by the devices that a function finds. Raises for a halt that nobody ordered."""
    with (folder := folder_at(to)).opened(write=False):
        if folder.get(check_name("channel", channel) + channels.SUFFIX) is None:
            hint = "Check the folder and the name."
            raise Error(f"{folder.name} has no channel {channel}", hint=hint, code=Code.NOT_FOUND)
        if not plans.load(folder, channel):
            return _no_plan(channel)
    # Before the lock is taken, since it may take a minute, and a withdrawal must not wait.
    sightings = () if isinstance(order, Order) else order()
    with (folder := folder_at(to)).opened(write=not dry_run):
        if not (plan := plans.load(folder, channel)):
            return _no_plan(channel)
        rollout = _Rollout(folder, channel, plan, plan.content(key), dry_run=dry_run)
        if rollout.in_place not in (*rollout.content.indexes, rollout.content.halt):
            raise Error(
                f"the rollout of {plan.version} cannot go on: the index has been changed without it",
                hint=f"Publish {plan.version} again with its steps, or delete {channel}{plans.SUFFIX}.",
                code=Code.STALLED,
            )
        if isinstance(order, Order):
            return _obey(rollout, order)
        return _follow_evidence(rollout, sightings, folder.now(), dry_run=dry_run)


def _halted(version: str, reason: str, details: dict[str, Any]) -> Error:
    hint = f"Publish a mended release. To take {version} off the devices that run it, use 'publish --recall'."
    return Error(reason, hint=hint, details=details, code=Code.HALTED)


def _obey(rollout: _Rollout, order: Order) -> Result:
    version, last = rollout.plan.version, rollout.content.terms.steps[-1]
    if order is Order.HALT:
        rollout.halt()
        return Result(order, f"Release {version} is withdrawn.", {"version": version, "rollout": 0})
    if rollout.in_place == rollout.content.halt:
        raise _already_halted(version)
    rollout.finish()
    return Result(order, f"Release {version} is offered to {last:g}%.", {"version": version, "rollout": last})


def _follow_evidence(
    rollout: _Rollout, sightings: Sequence[Sighting], now: float, *, dry_run: bool
) -> Result:
    plan, terms = rollout.plan, rollout.content.terms
    release = next(release for release in rollout.index.releases if release.version == plan.version)
    if not release.withdrawn and plan.share != release.rollout:
        rollout.move_to(release.rollout)
        now = plan.since
    verdict = evidence.judge(sightings, rollout.index, release, terms, Progress(plan.began, plan.since, now))
    failures = _failures(verdict.tally, release.id)
    action, reason = verdict.action, verdict.reason
    if plan.paused and action is not Action.HALT:
        action, reason = Action.WAIT, "it is paused"
    share = verdict.share if action is Action.WIDEN else plan.share
    details = {
        "version": plan.version,
        "rollout": share,
        "devices": verdict.tally.counts(),
        "failures": failures,
    }
    at = f"at {plan.share:g}%" if plan.share else "at the named devices"
    if release.withdrawn or action is Action.HALT:
        rollout.halt()
        tense = "was" if release.withdrawn else "would be" if dry_run else "is"
        why = f": {reason}" if action is Action.HALT else ""
        worst = f". {_by_reason(failures)[0]}" if failures else ""
        raise _halted(plan.version, f"the rollout of {plan.version} {tense} halted {at}{why}{worst}", details)
    if action is Action.WIDEN:
        rollout.move_to(share)
        message = f"{'would widen' if dry_run else 'widens'} to {share:g}%"
    elif action is Action.FINISH:
        rollout.finish()
        message = f"{'would end' if dry_run else 'has ended'} {at}"
    elif not plan.paused and now > plan.since + terms.hold + _PATIENCE:
        raise Error(
            f"the rollout of {plan.version} has stalled {at}: {reason}",
            hint="See 'abupdate fleet'. Then mend the cause, or use --finish, --pause or --halt.",
            details=details,
            code=Code.STALLED,
        )
    else:
        message = f"stays {at}"
    return Result(
        action, f"The rollout of {plan.version} {message}: {reason}.", details, _by_reason(failures)
    )
