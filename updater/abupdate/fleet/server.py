"""The device's server, which is a channel or hawkBit."""

import time
from dataclasses import replace
from functools import partial

from abupdate import log, progress
from abupdate.device import attach
from abupdate.device.lifecycle import health, hooks, trial
from abupdate.device.record import events
from abupdate.device.record.device import Device
from abupdate.device.record.this_boot import ThisBoot
from abupdate.errors import Code, Error, explain, printable
from abupdate.fleet.step import Request, Step
from abupdate.sources import channel, hawkbit, network

_PROBE_TIMEOUT = 20


class Server:
    def __init__(self, device: Device) -> None:
        if not device.config.server:
            hint = "Set Channel= or HawkBit= in /etc/abupdate/abupdate.conf, or give 'apply' a SOURCE."
            raise Error("this device has no channel", hint=hint, code=Code.NO_SERVER)
        self._device = device
        self.interval = device.config.check_interval

    def follow(self, request: Request) -> Step:
        return events.announced(self._device.boot, partial(self._follow, request), lambda step: step.outcome)

    def _follow(self, request: Request) -> Step:
        device, session = self._device, None
        try:
            if device.config.hawkbit:
                session = hawkbit.Session(device, request)
            step = session.follow() if session else channel.follow(device, request)
        except (Error, OSError) as error:
            self._note("error", str(explain(error)))
            raise
        finally:
            self.interval = (session and session.interval) or self.interval
        self._note(step.outcome.result.value, step.outcome.message, step.outcome.version)
        return step

    def _note(self, result: str, message: str, version: str | None = None) -> None:
        if boot := self._device.boot:
            with log.ignoring("noting the check", OSError):
                boot.note_check(result, message, version)
            hooks.run_after(self._device, "after-check", self._device.running.version)


def trouble(device: Device) -> str | None:
    """Why the device could not update from its server just now. A captive portal's page does not pass."""
    try:
        http = network.http_settings(device)
        http = replace(http, patient=False, timeout=min(http.timeout, _PROBE_TIMEOUT), limit=0)
        if device.config.hawkbit:
            hawkbit.connect(device, http).poll()
        else:
            channel.probe(device, http)
    except (Error, OSError) as error:
        return printable(str(explain(error)))
    return None


def require_in_trial(boot: ThisBoot) -> None:
    """The built-in health check. It keeps trying, until the deadline ends the trial."""
    with attach.running(boot, write=False) as device:
        if not trial.needs_server(device) or not device.config.network_check:
            return
        if not device.config.server:
            boot.check_note.write_text("for a channel")
            hint = "If that is meant, give the release NetworkCheck=no."
            raise Error("this release has no channel, and the old one had", hint=hint, code=Code.NO_SERVER)
        boot.check_note.write_text(health.NETWORK)
        said = None
        while boot.resets_on_failure and (cause := trouble(device)):
            if cause != said:
                progress.say(said := cause)
            time.sleep(health.TICK)
        boot.check_note.unlink()
