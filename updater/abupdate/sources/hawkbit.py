"""Carrying out what a hawkBit server asks. Each poll takes the open action as far as it can go."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from abupdate import __version__, log, progress
from abupdate.device.install import apply
from abupdate.device.lifecycle import hooks, rollback, trial
from abupdate.device.lifecycle.change import recover
from abupdate.device.record.device import Device
from abupdate.device.record.outcome import Outcome, Result
from abupdate.device.record.state import Action
from abupdate.errors import Code, Error, explain, printable
from abupdate.fleet import offers, routes
from abupdate.fleet.step import Request, Step, server_answered
from abupdate.net.client import Refused
from abupdate.net.settings import HttpSettings
from abupdate.release.header import Header
from abupdate.sources import network
from abupdate.sources.ddi import Ddi, Deployment, Poll

# The server keeps a limited number of messages for each action.
_PROGRESS_STEPS = 4
# These say nothing of the release: a token can be renewed, an outage ends, and a 404 may be a cancellation.
_PASSING = {Code.UNREACHABLE, Code.REFUSED, Code.TLS_FAILED, Code.BAD_SETTING, Code.BUSY}


def _delivered(what: str, report: Callable[[], None]) -> bool:
    """A report that fails stands before nothing."""
    try:
        report()
    except Error as error:
        progress.warn(f"hawkBit has not taken {what}: {printable(str(error))}")
        return False
    return True


def connect(device: Device, http: HttpSettings) -> Ddi:
    if not (name := network.device_id(device)):
        raise Error(
            "this card has never booted, and so has no identity",
            hint="Boot it, or set DeviceID=.",
            code=Code.BAD_SETTING,
        )
    return Ddi(device.config.hawkbit, name, replace(http, limit=0))


class Session:
    interval = 0  # until the next poll, once the server has said

    def __init__(self, device: Device, request: Request) -> None:
        self._device, self._request = device, request
        self._is_passive = request.look and not request.tends
        self._unseen: Error | None = None  # why an artifact could not be looked at just now
        self._ddi = connect(device, network.http_settings(device))

    def follow(self) -> Step:
        poll = self._ddi.poll()
        self.interval = poll.interval
        if poll.wants_attributes:
            self._send_attributes()
        try:
            return self._act(poll)
        except Refused as refusal:
            # An action that is cancelled under way takes its files with it.
            if refusal.status != 404 or (again := self._ddi.poll()).deployment == poll.deployment:
                raise
            return self._act(again)

    def _act(self, poll: Poll) -> Step:
        device = self._device
        if poll.cancellation is not None and not self._is_passive:
            self._cancel(poll.cancellation)
            poll = self._ddi.poll()  # a new assignment cancels the one before it
        if poll.deployment is not None:
            return self._deploy(poll.deployment, self._ddi.deployment(poll.deployment))
        if poll.cancellation is not None:
            return self._rest("hawkBit is cancelling an action.")
        if not self._is_passive:
            self._forget()  # the server has closed it without asking
        why = "" if poll.confirmation is None else " An action waits for a confirmation."
        return self._rest(f"hawkBit has nothing for release {device.running.version}.{why}")

    def _rest(self, message: str, result: Result = Result.NOTHING_TO_DO) -> Step:
        return Step(Outcome(result, self._device.running.version, message))

    def _send_attributes(self) -> None:
        device, running = self._device, self._device.running
        attributes = {
            "compatible": running.compatible,
            "version": running.version,
            "release": running.id,
            "strategy": device.strategy.name,
            "abupdate": __version__,
        }
        if board := device.loader.board:
            attributes["board"] = board.decode(errors="replace")
        _delivered("the attributes", partial(self._ddi.send_attributes, attributes))

    def _tell(self, number: int, execution: str, lines: Sequence[str], **how: Any) -> bool:
        return _delivered(
            f"the report {execution!r}", partial(self._ddi.tell, number, execution, lines, **how)
        )

    def _unstage(self, reason: str, *, keep: bool = False) -> None:
        action, staged = self._device.state.action, self._device.staged
        if action and action.started and staged and staged.id == action.release:
            rollback.unstage(self._device, reason, keep=keep)

    def _forget(self) -> None:
        self._unstage("hawkBit's action has ended")
        self._device.state.action = None
        self._device.save_state()

    def _cancel(self, number: int) -> None:
        action = self._device.state.action
        if (
            action
            and action.number == number
            and action.started
            and action.release == self._device.running.id
        ):
            lines = [f"Release {action.version} is running already."]
            self._tell(number, "rejected", lines, about="cancelAction")
            return
        if action and action.number == number:
            self._forget()
        self._tell(number, "closed", ["Cancelled."], finished="success", about="cancelAction")

    def _say(self, action: Action, execution: str, *lines: str) -> None:
        """What was said last is not said again."""
        if action.said != (said := f"{execution}: {lines[0]}") and self._tell(
            action.number, execution, lines
        ):
            action.said = said
            self._device.save_state()

    def _close(self, number: int, finished: str, lines: Sequence[str]) -> str:
        """The action is remembered until the server has heard, or it would pass for a new one."""
        if not self._tell(number, "closed", list(map(printable, lines)), finished=finished):
            return "hawkBit hears of it at a later poll"
        self._forget()
        return "hawkBit knows"

    def _deploy(self, number: int, deployment: Deployment) -> Step:
        device, action = self._device, self._device.state.action
        is_under_way = action and action.number == number and action.started
        if self._request.look and (self._is_passive or not is_under_way):
            header, files = self._choose(deployment)
            options = apply.Options(retry=True, dry_run=True)
            outcome = routes.take(device, header.id, files, options, server_answered)
            is_staged = device.staged and device.staged.id == header.id
            return Step(apply.waiting(device.staged) if device.staged and is_staged else outcome)
        recover(device)
        action = device.state.action
        if not action or (action.number, action.artifacts) != (number, sorted(deployment.bundles)):
            self._forget()
        elif step := self._report(action, deployment):
            return step
        if device.running != device.default or device.restores_data:
            return self._rest("The action waits until this device has committed, or rebooted.")
        if not deployment.download:
            return self._rest("hawkBit says to wait with the download.")
        return self._work(number, deployment)

    def _report(self, action: Action, deployment: Deployment) -> Step | None:
        """Deals with an action whose next step is not a download."""
        device, name = self._device, f"Release {action.version}"
        if device.running.id == action.release and device.running == device.default:
            told = self._close(action.number, "success", [f"{name} is committed."])
            self._send_attributes()
            return self._rest(f"{name} is committed, and {told}.", Result.DONE)
        fallback = device.state.fallback
        fallback = fallback if fallback and fallback.id == action.release else None
        if action.started and (rejection := device.state.rejection(action.release)):
            lines = [f"{name} was rejected: {rejection.reason}", *(fallback.log if fallback else [])]
            told = self._close(action.number, "failure", lines)
            return self._rest(f"{name} was rejected, and {told}.", Result.DONE)
        if not deployment.update:
            # The window has closed, and a power cut must not start the trial.
            self._unstage("hawkBit says to wait", keep=True)
            if action.downloaded:
                self._say(action, "downloaded", f"{name} is downloaded.")
                return self._rest(f"{name} is downloaded; hawkBit says to wait.", Result.UPDATE_AVAILABLE)
        elif (staged := device.staged) and staged.id == action.release and action.started and device.armed:
            again = [f"The last try failed: {printable(fallback.reason)}"] if fallback else []
            self._say(action, "proceeding", *again, f"{name} is staged, and waits for the reboot.")
            return Step(apply.waiting(staged), ready=True, window_open=deployment.window_open)
        return None

    def _choose(self, deployment: Deployment) -> tuple[Header, list[routes.Route]]:
        found, refusals = offers.fitting(self._device, deployment.bundles.values())
        self._unseen = next((refusal for refusal in refusals if refusal.code in _PASSING), None)
        if not found and self._unseen:
            raise self._unseen
        if not found:
            causes = "; ".join(map(str, refusals)) or "it has no .abu file"
            raise Error(
                f"the deployment has no bundle for this device: {causes}",
                hint="Assign another.",
                code=Code.INCOMPATIBLE,
            )
        header, locations = offers.by_release(found)[0]
        return header, [routes.Route(location) for location in locations]

    def _work(self, number: int, deployment: Deployment) -> Step:
        device = self._device
        try:
            header, files = self._choose(deployment)
            action = device.state.action or Action(
                number, sorted(deployment.bundles), header.id, header.version
            )
            device.state.action = action
            if header.id != device.running.id:
                self._install(action, files, arm=deployment.update and not self._request.download_only)
        except hooks.Veto as veto:
            assert device.state.action
            self._say(device.state.action, "scheduled", printable(str(veto)))
            raise
        except (Error, OSError) as error:
            # The artifact that was out of reach may be the one that serves.
            if (failure := explain(error)).code not in _PASSING and not self._unseen:
                self._close(number, "failure", [str(failure), failure.hint])
            raise
        return self._report(action, deployment) or self._rest(
            f"Release {action.version} is downloaded.", Result.UPDATE_AVAILABLE
        )

    def _install(self, action: Action, files: list[routes.Route], *, arm: bool) -> None:
        device, told = self._device, -1

        def watch(done: int, total: int) -> None:
            nonlocal told
            if (step := done * _PROGRESS_STEPS // total) > told:
                told, line = (
                    step,
                    f"Downloading: {progress.format_size(done)} of {progress.format_size(total)}.",
                )
                with log.ignoring("reporting progress", Error):
                    self._ddi.tell(action.number, "download", [line], progress=(step, _PROGRESS_STEPS))

        if arm and not action.started:
            # A new assignment asks for a rejected release again. From here on, a rejection is this action's.
            trial.pardon(device, action.release)
            action.started = True
        device.save_state()
        options = apply.Options(retry=True, download_only=not arm)
        routes.take(device, action.release, files, options, server_answered, watch)
        action.downloaded = True
        device.save_state()
