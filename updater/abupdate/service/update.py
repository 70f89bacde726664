"""An update from a source, from top to bottom: ask the source, ask the policy, stage, tell the source."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import NamedTuple

from abupdate import log, progress
from abupdate.device.lifecycle import rollback, trial
from abupdate.device.record.outcome import Outcome, Result
from abupdate.device.record.this_boot import Offered
from abupdate.errors import Code, Error, explain, printable
from abupdate.progress import format_size
from abupdate.service import install, policy, recall
from abupdate.service.access import Attached
from abupdate.service.install import Installer
from abupdate.service.policy import Request
from abupdate.sources import files
from abupdate.sources.source import Answer, File, Goal, Offer, Source

# These concern the network or the device, so another file would fare no better.
_NOT_THE_FILE = {
    Code.UNREACHABLE,
    Code.BAD_SETTING,
    Code.BUSY,
    Code.DOWNGRADE,
    Code.INTERRUPTED,
    Code.REBOOT_FIRST,
    Code.REJECTED,
    Code.STATE_UNAVAILABLE,
    Code.TRIAL_RUNNING,
    Code.VETOED,
}

# The kernel's killer leaves no chance to turn to the bundle. Fewer crashes may well have been power cuts.
_MOST_CRASHES = 3
_CRASHES = "deaths"
_MOST_ROUNDS = 8


class Step(NamedTuple):
    outcome: Outcome
    ready: Offer | None = None  # this source has a reason for the reboot, and the staged release is as new
    urgent: bool = False
    window_open: bool = False
    notes: str | None = None  # of the release that the outcome is about


def update(device: Attached, source: Source, request: Request, *, manual: bool = False) -> Step:
    """A source may ask for a further round, as hawkBit does when one action replaces another."""
    if trial.is_unfinished(device):
        with device.changing():
            pass
    for _ in range(_MOST_ROUNDS):
        try:
            step = _act(device, source, source.ask(), request, manual=manual)
        except (Error, OSError) as error:
            again = source.hear_failure(explain(error))
            with log.ignoring("saving what the source remembers"):
                _remember(device, source)
            if not again:
                raise
        else:
            outcome = source.hear_result(step.outcome)
            _remember(device, source)
            if outcome:
                return step._replace(outcome=outcome)
    raise Error("the server keeps changing its answer", hint="Try again later.", code=Code.BAD_ANSWER)


def _act(device: Attached, source: Source, answer: Answer, request: Request, *, manual: bool) -> Step:
    decision = policy.decide(facts := install.facts(device), answer, request)
    offer, goal, staged, dropped = decision.offer, decision.goal, facts.staged, ""
    notes = source.notes(offer) if offer else None
    if device.boot:
        device.boot.note_waiting(decision.reason)
        if not manual:
            device.boot.note_offer(offer and Offered(offer.version, offer.id, notes, facts.running.number))
    if staged and decision.unstage:
        progress.warn(dropped := f"The staged release {staged.version} is called off: {decision.unstage}.")
        with device.changing():
            rollback.unstage(device, decision.unstage, keep=answer.keep)
    if offer and goal > Goal.CHECK:
        source.hear_start(offer, goal)
    _remember(device, source, renewing=offer if offer and offer.renewed and goal is Goal.INSTALL else None)
    recall.reconsider(device, answer, decision.recall)
    if decision.recall:
        outcome = recall.follow(device, answer, decision.recall, goal)
        armed = device.armed if outcome.result is Result.REBOOT_NEEDED else None
        return Step(outcome, Offer(armed.id, armed.version, ()) if armed else None)

    request = request._replace(goal=goal, retry=request.retry or bool(offer and offer.renewed))
    installer = Installer(device, request, manual, decision.urgent)
    if staged and decision.keeps_staged:
        must_arm = offer and goal is Goal.INSTALL and device.armed != staged
        outcome = installer.arm(staged) if must_arm else install.waiting(staged)
        outcome = answer.idle if not offer and answer.idle.result is Result.DONE else outcome
    elif offer:
        if device.staged and goal is Goal.INSTALL:
            progress.warn(f"The staged release {device.staged.version} is replaced by {offer.version}.")
        outcome = _take(installer, offer, source)
    else:
        message = " ".join(filter(None, (answer.idle.message, decision.reason, dropped)))
        outcome = answer.idle._replace(message=message)
    # With nothing on offer, the reboot is left to whoever has staged a release.
    is_ready = outcome.result is Result.REBOOT_NEEDED and device.armed
    notes = notes if offer and offer.version == outcome.version else None
    return Step(outcome, offer if is_ready else None, decision.urgent, answer.window_open, notes)


def _remember(device: Attached, source: Source, *, renewing: Offer | None = None) -> None:
    """Most checks find nothing new, and take no lock."""
    source.remember(draft := copy.deepcopy(device.state))
    if draft != device.state or renewing:
        with device.locked():
            source.remember(device.state)
            if renewing:
                trial.clear_rejection(device, renewing.id)  # from here on, a rejection is this attempt's
            device.save_state()


def _take(installer: Installer, offer: Offer, source: Source) -> Outcome:
    """By the cheapest of its files that serves. If none does, the last one's failure is raised."""
    device, choices, only_checks = installer.device, offer.files, installer.request.goal is Goal.CHECK
    if only_checks and (delta := choices[0]).is_delta:
        message = f"Release {offer.version} is available, as a delta of {format_size(delta.size)}."
        return Outcome(Result.UPDATE_AVAILABLE, offer.version, message, {"bytes_to_fetch": delta.size})

    def attempt(file: File) -> Outcome:
        with files.authenticated(
            device, file.location, size=file.size, limited=not installer.urgent
        ) as bundle:
            if bundle.header.id != offer.id:
                raise Error(
                    f"{bundle.source.name} is not the release that was offered",
                    hint="Upload it again.",
                    code=Code.BAD_ANSWER,
                )
            bundle.link.watcher = source.hear_progress
            return installer.take(bundle)

    spool = device.data.spool(offer.id)
    if len(choices) > 1 and _crash_count(spool) >= _MOST_CRASHES:
        progress.warn("the updater has died on the delta again and again, perhaps for lack of memory")
        choices = choices[::-1]
    for file in choices[:-1]:
        try:
            with nullcontext() if only_checks else _counting_crash(spool):
                return attempt(file)
        except (Error, OSError) as error:
            if explain(error).code in _NOT_THE_FILE:
                raise
            cause = str(explain(error))
        except Exception as error:  # no memory, or a fault in the decoder, which only an update can fix
            cause = f"decoding failed with {type(error).__name__}"
        progress.warn(f"{printable(cause)}; trying the release's next file")
    return attempt(choices[-1])


def _pieces(spool: Path) -> int:
    return sum(1 for _ in spool.glob("?" * 64))


def _crash_count(spool: Path) -> int:
    """The attempts in a row that never came to an end, and fetched nothing new."""
    with suppress(OSError, ValueError):
        crashes, pieces = map(int, (spool / _CRASHES).read_text().split())
        return crashes if crashes >= _MOST_CRASHES or pieces == _pieces(spool) else 0
    return 0


@contextmanager
def _counting_crash(spool: Path) -> Iterator[None]:
    """Counts one in advance, and takes it back if this process lives to."""
    crashes = _crash_count(spool)

    def note(count: int) -> None:
        with log.ignoring("counting attempts", OSError):
            if count:
                spool.mkdir(parents=True, exist_ok=True)
                (spool / _CRASHES).write_text(f"{count} {_pieces(spool)}")
            else:
                (spool / _CRASHES).unlink(missing_ok=True)

    note(crashes + 1)
    try:
        yield
    finally:
        note(crashes if spool.exists() and crashes >= _MOST_CRASHES else 0)
