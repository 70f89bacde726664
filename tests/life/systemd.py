"""Each unit and each call to the API is a process, as on a device. All of them share one clock."""

import ctypes
import encodings.idna  # noqa: F401 - once, and not in each process
import errno
import gc
import itertools
import os
import pickle
import pkgutil
import random
import signal
import sys
import time
import traceback
from contextlib import contextmanager
from enum import IntEnum
from importlib import import_module
from multiprocessing.sharedctypes import RawValue

import nacl.public
import nacl.signing  # noqa: F401 - likewise

import abupdate.device
import abupdate.service
import abupdate.sources
from abupdate.device.lifecycle import journal
from abupdate.errors import Error
from abupdate.net.client import Client
from abupdate.service import report
from played import PlayedSystemd, Reset

DAY = 86400
_NOON = 1_900_065_600
_HANGS_AFTER = 200  # real seconds, fewer than the updater waits for a lock
_PR_SET_PDEATHSIG = 1
_time, _monotonic, _sleep = time.time, time.monotonic, time.sleep

# Once, and not in each process.
for package in (abupdate.device, abupdate.service, abupdate.sources):
    for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        import_module(module.name)


class End(IntEnum):
    DONE = 0
    REFUSED = 1  # with a clear error
    CRASHED = 2
    RESET = 3
    STOPPED = 4
    KILLED = -signal.SIGKILL


class Stopped(BaseException):
    """As the command line makes of SIGTERM."""


def pause():
    """Until the story lets this process go on."""
    signal.alarm(0)
    os.kill(os.getpid(), signal.SIGSTOP)
    signal.alarm(_HANGS_AFTER)


def wait_for_server(number):
    """A fault: the answer to that request is on its way until the story goes on."""
    requests, send = itertools.count(), Client.open

    def slowly(*arguments, **options):
        answer = send(*arguments, **options)
        if next(requests) == number:
            pause()
        return answer

    Client.open = slowly


def fail_access(folder, numbers, *, writes):
    """A fault: of the files there that are opened to be read, or else to be written, these fail."""
    files = itertools.count()

    def watch(event, arguments):
        is_there = event == "open" and str(arguments[0]).startswith(f"{folder}/")
        if is_there and bool(arguments[2] & os.O_ACCMODE) == writes and next(files) in numbers:
            raise OSError(errno.EIO, os.strerror(errno.EIO), arguments[0])

    sys.addaudithook(watch)


class Unit:
    def __init__(self, name, work):
        self.name, self.end, self._said = name, None, os.memfd_create(name)
        self._pid = os.fork()
        if not self._pid:
            end = End.CRASHED
            try:
                end = self._run(work)
            except Stopped:
                end = End.STOPPED
            finally:
                os._exit(end)

    def _run(self, work):
        def stop(number, frame):
            raise Stopped

        gc.disable()  # it would have every page of the parent copied
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        os.dup2(self._said, 2)  # for the hooks
        sys.stdout = sys.stderr = open(self._said, "w", buffering=1)  # noqa: SIM115 - until it exits
        signal.signal(signal.SIGTERM, stop)
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(_HANGS_AFTER)
        try:
            work()
        except (Error, OSError) as error:
            print("refused:", error)
            return End.REFUSED
        except Reset:
            return End.RESET
        except Exception:
            traceback.print_exc()
            return End.CRASHED
        return End.DONE

    def wait(self):
        """Returns its end, or None if it has paused."""
        if self.end is None and not os.WIFSTOPPED(status := os.waitpid(self._pid, os.WUNTRACED)[1]):
            self.end = os.waitstatus_to_exitcode(status)
            said = os.pread(self._said, 1 << 20, 0).decode(errors="replace")
            os.close(self._said)
            print(*(f"    {self.name}: {line}\n" for line in said.splitlines()), sep="", end="")
            assert self.end != -signal.SIGALRM, f"{self.name} hangs"
            assert End(self.end) is not End.CRASHED, f"{self.name} has crashed:\n{said}"
        return None if self.end is None else End(self.end)

    def resume(self):
        if self.end is None:
            os.kill(self._pid, signal.SIGCONT)

    def kill(self):
        if self.end is None:
            os.kill(self._pid, signal.SIGKILL)
        while self.wait() is None:
            pass


class _Shared(ctypes.Structure):
    _fields_ = (
        ("skipped", ctypes.c_double),  # seconds that have passed in no time
        ("due", ctypes.c_double),  # of abupdate-auto.timer
        ("rebooting", ctypes.c_bool),
        ("hooks_are_due", ctypes.c_bool),
        ("report_is_due", ctypes.c_bool),
        ("live_is_due", ctypes.c_bool),
        ("requests_are_due", ctypes.c_bool),
    )


class LivingSystemd(PlayedSystemd):
    def __init__(self, card, rng):
        super().__init__(card)
        self.shared, self.clock_error, self._units, self._rng = RawValue(_Shared), _NOON - _time(), [], rng
        self._fault, self._awaits_commit = card.path.with_name("fault"), False

    def time(self):
        return _time() + self.clock_error + self.shared.skipped

    def monotonic(self):
        return _monotonic() + self.shared.skipped

    def local_time(self):
        return time.gmtime(self.time())

    def sleep(self, seconds):
        if self._awaits_commit:
            self._awaits_commit = False
            pause()
        self.skip(seconds)

    def start(self, unit):
        assert unit.startswith("abupdate-")
        self.shared.hooks_are_due |= unit == "abupdate-hooks.service"
        self.shared.requests_are_due |= unit == "abupdate-requests.service"
        self.shared.report_is_due |= unit == "abupdate-report.service"

    def schedule(self, seconds, *, first):
        self.shared.due = self.monotonic() + seconds

    def reboot(self):
        self.shared.rebooting = True

    def run_unit(self, unit):
        self.shared.live_is_due = True

    def await_checks(self, deadline, note, tick, first=(), goal=None):
        pause()
        self._suffer()
        verdict = super().await_checks(deadline, note, tick)
        self._awaits_commit = not verdict and self._card.this_boot.resets_on_failure
        return verdict

    # For the story.

    def spawn(self, name, work):
        seed = self._rng.random()

        def run():
            random.seed(seed)
            time.time, time.monotonic = self.time, self.monotonic
            # The short pauses wait for another process.
            time.sleep = lambda seconds: _sleep(seconds) if seconds < 1 else self.skip(seconds)
            journal.save, journal.of_this_boot = lambda: None, lambda units: []  # those are the host's
            report.PATIENCE = 2  # real seconds
            self._suffer()
            work()

        self._units.append(unit := Unit(name, run))
        return unit

    def skip(self, seconds):
        self.shared.skipped += max(0, seconds)

    def await_timer(self):
        """abupdate-daily.timer starts the unit too, should it have no timer of its own."""
        self.skip(min(self.shared.due - self.monotonic(), DAY))
        self.shared.due = float("inf")

    def halt(self):
        while self._units:
            self._units.pop().kill()
        self.shared.due, self.shared.rebooting, self.shared.hooks_are_due = float("inf"), False, False
        self.shared.requests_are_due = False
        self.locks, self.shared.report_is_due, self.shared.live_is_due = [], False, False

    @contextmanager
    def faulty(self, fault):
        """Each process that starts in the block calls `fault`, as does a supervisor whose checks end."""
        self._fault.write_bytes(pickle.dumps(fault))
        try:
            yield
        finally:
            self._fault.unlink()

    def _suffer(self):
        if self._fault.exists():
            pickle.loads(self._fault.read_bytes())()
