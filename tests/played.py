"""Stands for systemd and the clock beside a card, which runs no init. UserManager is the real one."""

import time

from abupdate.device.lifecycle.health import Unhealthy
from abupdate.errors import Error
from abupdate.service import supervisor
from abupdate.service.systemd import Systemd


class Reset(BaseException):
    """The machine is gone at once."""


class PlayedSystemd(Systemd):
    def __init__(self, card):
        self._card = card
        self.clock_error, self.locks = 0, []  # seconds; and who holds a shutdown lock
        self.next_run, self.started, self.rebooting, self.slept = None, [], False, []
        self.next_report = None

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

    def await_checks(self, deadline, note, tick):
        """Runs the one unit that a card has."""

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
