"""A hawkBit server: it assigns one release in an action, and hears of each step until that is closed."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from abupdate import __version__, log, progress
from abupdate.device.record.device import Device
from abupdate.device.record.outcome import Outcome, Result
from abupdate.device.record.state import Action, State
from abupdate.errors import Code, Error, printable
from abupdate.net.client import Refused
from abupdate.net.settings import HttpSettings
from abupdate.progress import format_size
from abupdate.sources import files
from abupdate.sources.ddi import Ddi, Deployment
from abupdate.sources.source import Answer, Goal, Offer, Source

# The server keeps a limited number of messages for each action.
_PROGRESS_STEPS = 4
# These say nothing of the release: a token can be renewed, an outage ends, and a 404 may be a cancellation.
_PASSING = {
    *(Code.UNREACHABLE, Code.REFUSED, Code.TLS_FAILED, Code.BAD_SETTING),
    *(Code.BUSY, Code.INTERRUPTED, Code.REBOOT_FIRST, Code.TRIAL_RUNNING),
}


def _delivered(what: str, report: Callable[[], None]) -> bool:
    """A report that fails stands before nothing."""
    try:
        report()
    except Error as error:
        progress.warn(f"hawkBit has not taken {what}: {printable(str(error))}")
        return False
    return True


class HawkBit(Source):
    def __init__(self, device: Device, http: HttpSettings) -> None:
        if not (name := device.id):
            raise Error(
                "this card has never booted, and so has no identity",
                hint="Boot it, or set DeviceID=.",
                code=Code.BAD_SETTING,
            )
        self._device, self.ddi = device, Ddi(device.config.hawkbit, name, http)
        self._action = device.state.action and replace(device.state.action)
        self._number: int | None = None  # of the action that the server has open
        self._artifacts: list[str] = []
        self._last_word: Callable[[], object] | None = None  # for an action that has ended, before a new poll
        self._asked_again = False
        self._fails_action = False  # whether a failure now is the action's result
        self._unseen: Error | None = None  # why an artifact could not be looked at just now
        self._told, self._only_downloads = -1, False

    def hurry(self) -> None:
        self.ddi.hurry()

    def ask(self) -> Answer:
        poll = self.ddi.poll()
        self.interval, self._number, self._fails_action = poll.interval, poll.deployment, False
        if poll.wants_attributes:
            self._send_attributes()
        if poll.cancellation is not None:
            return self._cancel(poll.cancellation)
        if poll.deployment is None:
            why = "" if poll.confirmation is None else " An action waits for a confirmation."
            return self._end(f"hawkBit has nothing for release {self._device.running.version}.{why}")
        deployment, action = self.ddi.deployment(poll.deployment), self._action
        self._artifacts = sorted(deployment.bundles)
        if action and (action.number, action.artifacts) != (poll.deployment, self._artifacts):
            self._last_word = lambda: None
            return self._end("hawkBit has replaced its action.")
        return self._deploy(deployment)

    def _idle(self, message: str, result: Result = Result.NOTHING_TO_DO) -> Answer:
        return Answer([], Outcome(result, self._device.running.version, message))

    def _end(self, message: str) -> Answer:
        action, self._action = self._action, None
        ended = {action.release: "hawkBit's action has ended"} if action and action.started else {}
        return self._idle(message)._replace(withdrawn=ended)

    def _cancel(self, number: int) -> Answer:
        """The server hears of it only once the release is no longer staged."""
        action, message = self._action, "hawkBit is cancelling an action."
        tell = partial(self._tell, number, about="cancelAction")
        if not action or action.number != number:
            action = None
        elif action.started and action.release == self._device.running.id:
            self._last_word = partial(tell, "rejected", [f"Release {action.version} is running already."])
            return self._idle(message)
        self._last_word = partial(tell, "closed", ["Cancelled."], finished="success")
        return self._end(message) if action else self._idle(message)

    def _deploy(self, deployment: Deployment) -> Answer:
        device, action = self._device, self._action
        if action and (answer := self._without_download(action, deployment)):
            return answer
        if not deployment.download:
            return self._idle("hawkBit says to wait with the download.")
        offer = self._choose(deployment)
        if offer.id == device.running.id:
            return self._running(offer.version)
        renewed = device.remembers and not (action and action.started)
        most = Goal.INSTALL if deployment.update else Goal.DOWNLOAD
        return self._offering(offer._replace(renewed=renewed, most=most), deployment)

    def _offering(self, offer: Offer, deployment: Deployment) -> Answer:
        offers = [offer._replace(assigned=True)]
        return self._idle("")._replace(offers=offers, window_open=deployment.window_open)

    def _running(self, version: str) -> Answer:
        if self._device.running != self._device.default:
            return self._idle("The action waits until this device has committed, or rebooted.")
        told = self._close("success", [f"Release {version} is committed."])
        self._send_attributes()
        return self._idle(f"Release {version} is committed, and {told}.", Result.DONE)

    def _without_download(self, action: Action, deployment: Deployment) -> Answer | None:
        device, name = self._device, f"Release {action.version}"
        if device.running.id == action.release and device.running == device.default:
            return self._running(action.version)
        if action.started and (rejection := device.state.rejection(action.release)):
            fallback = device.state.fallback
            lines = fallback.log if fallback and fallback.id == action.release else []
            told = self._close("failure", [f"{name} was rejected: {rejection.reason}", *lines])
            return self._idle(f"{name} was rejected, and {told}.", Result.DONE)
        is_staged = action.started and device.staged and device.staged.id == action.release
        if not deployment.update and (action.downloaded or is_staged):
            self._say("downloaded", f"{name} is downloaded.")
            answer = self._idle(f"{name} is downloaded; hawkBit says to wait.", Result.UPDATE_AVAILABLE)
            # The window has closed, and a power cut must not start the trial.
            withdrawn = {action.release: "hawkBit says to wait"} if is_staged else {}
            return answer._replace(withdrawn=withdrawn, keep=True)
        return self._offering(Offer(action.release, action.version, []), deployment) if is_staged else None

    def _choose(self, deployment: Deployment) -> Offer:
        found, refusals = files.offers(self._device, deployment.bundles.values())
        self._unseen = next((refusal for refusal in refusals if refusal.code in _PASSING), None)
        if found:
            return found[-1]
        self._fails_action = True
        causes = "; ".join(map(str, refusals)) or "it has no .abu file"
        raise self._unseen or Error(
            f"the deployment has no bundle for this device: {causes}",
            hint="Assign another.",
            code=Code.INCOMPATIBLE,
        )

    def remember(self, state: State) -> None:
        state.action = self._action and replace(self._action)

    def hear_start(self, offer: Offer, goal: Goal) -> None:
        assert self._number is not None
        self._action = self._action or Action(self._number, self._artifacts, offer.id, offer.version)
        self._action.started |= goal is Goal.INSTALL
        self._fails_action, self._only_downloads = True, offer.most is Goal.DOWNLOAD

    def hear_progress(self, done: int, total: int) -> None:
        if self._number is not None and (step := done * _PROGRESS_STEPS // total) > self._told:
            self._told, line = step, f"Downloading: {format_size(done)} of {format_size(total)}."
            with log.ignoring("reporting progress", Error):
                self.ddi.tell(self._number, "download", [line], progress=(step, _PROGRESS_STEPS))

    def hear_result(self, outcome: Outcome) -> Outcome | None:
        action, last_word, self._last_word = self._action, self._last_word, None
        if last_word:
            # A new assignment cancels the one before it. A server that takes no report would repeat itself.
            return outcome if last_word() is False else None
        if action and self._fails_action:
            action.downloaded = True
        if action and outcome.result is Result.REBOOT_NEEDED and action.started:
            fallback = self._device.state.fallback
            failed = [fallback.reason] if fallback and fallback.id == action.release else []
            again = (f"The last try failed: {printable(reason)}" for reason in failed)
            self._say("proceeding", *again, f"Release {action.version} is staged, and waits for the reboot.")
        elif action and self._only_downloads:
            self._say("downloaded", f"Release {action.version} is downloaded.")
        return outcome

    def hear_failure(self, error: Error) -> bool:
        if error.code is Code.VETOED:
            self._say("scheduled", printable(str(error)))
        # The artifact that was out of reach may be the one that serves.
        elif self._fails_action and error.code not in _PASSING and not self._unseen:
            self._close("failure", [str(error), error.hint])
        # An action that is cancelled under way takes its files with it.
        is_gone = isinstance(error, Refused) and error.status == 404 and self._number is not None
        again, self._asked_again = is_gone and not self._asked_again, True
        return again

    def _send_attributes(self) -> None:
        device, running = self._device, self._device.running
        attributes = {
            "compatible": running.compatible,
            "version": running.version,
            "release": running.id,
            "strategy": device.strategy.name,
            "abupdate": __version__,
        }
        if board := device.loader.slots.board():
            attributes["board"] = board.decode(errors="replace")
        _delivered("the attributes", partial(self.ddi.send_attributes, attributes))

    def _tell(self, number: int, execution: str, lines: Sequence[str], **how: Any) -> bool:
        return _delivered(
            f"the report {execution!r}", partial(self.ddi.tell, number, execution, lines, **how)
        )

    def _say(self, execution: str, *lines: str) -> None:
        """What was said last is not said again."""
        action, said = self._action, f"{execution}: {lines[0]}"
        if action and action.said != said and self._tell(action.number, execution, lines):
            action.said = said

    def _close(self, finished: str, lines: Sequence[str]) -> str:
        """The action is remembered until the server has heard, or it would pass for a new one."""
        assert self._number is not None
        if not self._tell(self._number, "closed", list(map(printable, lines)), finished=finished):
            return "hawkBit hears of it at a later poll"
        self._action = None
        return "hawkBit knows"
