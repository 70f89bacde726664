"""Stands for systemd and the clock beside a card, which runs no init. UserManager is the real one."""

import time
from contextlib import contextmanager, suppress

from abupdate.device.lifecycle.health import Unhealthy
from abupdate.errors import Error
from abupdate.service import backup, live, supervisor
from abupdate.service.systemd import Systemd


class Reset(BaseException):
    """The machine is gone at once."""


class PlayedSystemd(Systemd):
    def __init__(self, card):
        self._card = card
        self.clock_error, self.locks = 0, []  # seconds; and who holds a shutdown lock
        self.next_run, self.started, self.rebooting, self.slept = None, [], False, []
        self.next_report = self.goal = None
        self.units, self.calls = [], []  # the application's that run; and what was done to them, in order

    def local_time(self):
        return time.localtime(time.time() + self.clock_error)

    def sleep(self, seconds):
        self.slept.append(seconds)
        self.clock_error += seconds

    def start(self, unit):
        self.started.append(unit)

    def schedule(self, seconds, *, first):
        self.next_run = seconds

    def schedule_report(self, seconds):
        self.next_report = seconds

    def inhibitors(self):
        return self.locks

    def reboot(self):
        self.rebooting = True

    def reset(self):
        raise Reset

    def is_heading_for(self, *targets):
        return False

    def notify(self, message):
        pass

    def run_unit(self, unit):
        """To its end. A live trial is followed by abupdate-fallback.service."""
        if unit == "abupdate-backup.service":
            with suppress(Error):
                backup.run(self._card.access("timer"))
        elif not self._card.this_boot.resets_on_failure:
            with suppress(Error):
                live.run(self._card.access("supervisor"))
            self.rebooting = self._card.this_boot.resets_on_failure

    def survey(self, units):
        return [unit for unit in units if unit in self.units], list(units)

    def applications(self):
        return self.units

    def rewind_checks(self):
        pass

    def stop(self, units):
        self.calls.append(("stop", *units))

    def reload(self):
        self.calls.append(("reload",))

    @contextmanager
    def frozen(self, units, note):
        self.calls.append(("freeze", *units))
        yield

    def await_checks(self, deadline, note, tick, first=(), goal=None):
        """Runs the one unit that a card has."""
        self.goal = goal
        self.calls += [("start", *first)] * bool(first)

        def sleep(seconds):
            raise TimeoutError

        access = self._card.access("supervisor")
        access.systemd = PlayedSystemd(self._card)
        access.systemd.sleep = sleep
        try:
            supervisor.run_checks(access)
        except TimeoutError:
            return Unhealthy(f"it could not reach its server within {deadline} s", [], final=False)
        except Error as error:
            return Unhealthy(str(error), [])
        return None
