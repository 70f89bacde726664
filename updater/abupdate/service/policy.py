"""Whether to fetch, stage or reboot now, and if not, why. Nothing in here reads or writes anything."""

import time
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from abupdate.boot.deployment import Deployment
from abupdate.device.record.config import Config
from abupdate.errors import Code, Error
from abupdate.parsing import WEEK, WeeklyTimes
from abupdate.release.version import compare
from abupdate.sources.source import Answer, Goal, Offer

if TYPE_CHECKING:
    from abupdate.release.channel import Recall

NEVER = float("inf")
WHILE_HELD = 300  # seconds
EXPECTING, WHILE_EXPECTING = (
    3600,
    45,
)  # for how long after a request the device asks more often, and how often
_INTO_WINDOW = 1800


class Request(NamedTuple):
    goal: Goal | None = Goal.INSTALL  # None leaves it to Automatic=
    retry: bool = False
    allow_downgrade: bool = False


class Facts(NamedTuple):
    config: Config
    running: Deployment
    default: Deployment
    staged: Deployment | None = None
    staged_manually: bool = False
    rejections: Mapping[str, str] = {}  # the reason, by release ID
    restores_data: bool = False
    least_version: str = ""  # of a release that can read the restored data, while the running one cannot


class Decision(NamedTuple):
    offer: Offer | None  # the release to go to
    goal: Goal
    urgent: bool = False  # no hook, limit or hold stands before it
    keeps_staged: bool = False  # the staged release is that offer, or goes before it
    unstage: str = ""  # why the staged release is called off first
    reason: str = ""  # why the update goes no further, or no newer release is taken
    recall: "Recall | None" = None  # of the default, if no newer release leads away from that


def require_default(facts: Facts) -> None:
    """A release is staged from the default, as it runs and with its own data."""
    running, default = facts.running, facts.default
    if running != default:
        on_trial = not running.committed and running.id not in facts.rejections
        raise Error(
            f"release {running.version} is running, but {default.version} is the default",
            hint="Wait for the commit, or roll back and reboot." if on_trial else "Reboot first.",
            code=Code.TRIAL_RUNNING if on_trial else Code.REBOOT_FIRST,
        )
    if facts.restores_data:
        message = f"release {running.version} is to have its data back"
        raise Error(message, hint="Reboot first.", code=Code.REBOOT_FIRST)


def refusal(facts: Facts, release_id: str, version: str, request: Request) -> Error | None:
    """Why this device may not take this release, wherever it comes from."""
    if release_id in facts.rejections and not request.retry:
        return Error(
            f"release {version} was rejected: {facts.rejections[release_id]}",
            hint="Use --retry to try it again.",
            code=Code.REJECTED,
        )
    if facts.least_version and compare(version, facts.least_version) < 0:
        message = f"release {version} is older than {facts.least_version}, which wrote the restored data"
        return Error(message, hint="Install that release, or a later one.", code=Code.DOWNGRADE)
    if compare(version, facts.running.version) < 0 and not request.allow_downgrade:
        return Error(
            f"release {version} is older than the running {facts.running.version}",
            hint="Use --allow-downgrade to install it anyway.",
            code=Code.DOWNGRADE,
        )
    return None


def decide(facts: Facts, answer: Answer, request: Request) -> Decision:
    offers = [o for o in answer.offers if o.assigned or compare(o.version, facts.running.version) > 0]
    offer, reason = _choose(facts, offers, request)
    urgent = bool(offer and facts.config.allow_urgent and _leads_to_urgent(offer, offers))
    goal = request.goal or (Goal.INSTALL if urgent else Goal[facts.config.automatic.upper()])
    if offer and not request.goal and goal < offer.most:
        reason = f"Release {offer.version} waits to be installed, since Automatic={facts.config.automatic}."
    goal = min(goal, offer.most) if offer else goal
    keeps_staged, unstage = False, ""
    if staged := facts.staged:
        unstage = _called_off(facts, staged, answer, offer)
        is_replaced = offer and offer.id != staged.id and (offer.assigned or _is_newer(offer, staged))
        keeps_staged = not unstage and not is_replaced
    recall = None if offer or keeps_staged else (answer.recalls or {}).get(facts.default.id)
    if recall and not request.goal and goal < Goal.INSTALL:
        reason = f"The recall of release {facts.default.version} waits, since Automatic={goal.name.lower()}."
    return Decision(offer, goal, urgent, keeps_staged, unstage, reason, recall)


def _is_newer(one: Offer, other: Offer | Deployment) -> bool:
    return compare(one.version, other.version) > 0


def _choose(facts: Facts, offers: Sequence[Offer], request: Request) -> tuple[Offer | None, str]:
    """The newest release that this device may take, and what stands in the way of a newer one."""
    choice, why = None, ""
    for offer in offers:
        if not offer.assigned and refusal(facts, offer.id, offer.version, request):
            why = (
                f"Release {offer.version} {'was rejected' if offer.id in facts.rejections else 'is too old'}"
            )
        elif not offer.rolled_out and not (facts.staged and facts.staged.id == offer.id):
            why = f"Release {offer.version} is not yet rolled out to this device"
        else:
            choice, why = offer, ""
        if offer.required:
            return choice, why and f"{why}, and cannot be skipped."
    return choice, why and f"{why}."


def _leads_to_urgent(choice: Offer, offers: Sequence[Offer]) -> bool:
    """A later release takes the place of an urgent one, and a required one lies on the way to it."""
    return any(o.urgent and o.rolled_out and (choice.required or not _is_newer(o, choice)) for o in offers)


def _called_off(facts: Facts, staged: Deployment, answer: Answer, choice: Offer | None) -> str:
    """Why the staged release must not start. One that is only outdated stays until its successor is ready."""
    if staged.id in answer.withdrawn:
        return answer.withdrawn[staged.id]
    if staged.id == facts.default.id and staged.id in (answer.recalls or ()):  # a repaired copy
        return "it is recalled"
    is_offered = any(offer.id == staged.id and _is_newer(offer, facts.running) for offer in answer.offers)
    if (
        is_offered
        and not facts.staged_manually
        and not (choice and compare(choice.version, staged.version) >= 0)
    ):
        return "the channel no longer offers it to this device"
    return ""


class Moment(NamedTuple):
    """All that bears on a reboot that nobody has asked for."""

    now: time.struct_time
    window: WeeklyTimes
    hold: int = 0  # seconds
    inhibitors: Sequence[str] = ()
    one_shot_is_stuck: bool = False


class Wait(NamedTuple):
    reason: str
    seconds: float  # until it is worth asking again
    spread: float = 0  # a fleet adds up to this much at random


def wait_for_reboot(moment: Moment, *, urgent: bool) -> Wait | None:
    """None if the device may reboot now."""
    if moment.one_shot_is_stuck:
        return Wait("the boot loader mishandles its one-shot, so the reboots could go on for ever", NEVER)
    if not (opening := opens(moment.window, moment.now)):
        return Wait("there is no RebootWindow=", NEVER)
    if opening[0]:
        return Wait("its window is closed", opening[0] + 1, min(opening[1] / 2, _INTO_WINDOW))
    if moment.hold and not urgent:
        return Wait("an application holds it back", min(moment.hold, WHILE_HELD))
    if moment.inhibitors and not urgent:
        return Wait(f"it is inhibited by {', '.join(moment.inhibitors)}", WHILE_HELD)
    return None


def opens(window: WeeklyTimes, now: time.struct_time) -> tuple[int, int] | None:
    """In how many seconds it is open, and for how long from then. None if it never is."""
    second = now.tm_wday * 86400 + now.tm_hour * 3600 + now.tm_min * 60 + now.tm_sec
    passed = [((second - start) % WEEK, length) for start, length in window]
    return min(((0, n - at) if at < n else (WEEK - at, n) for at, n in passed), default=None)
