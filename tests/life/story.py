"""The steps of a life, and its end: the maker publishes one good release, and the device has to reach it."""

import errno
import os
import random
import tempfile
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

import live_cards
import mischief
from abupdate.device.setup import identity
from abupdate.errors import Error
from abupdate.fleet import requests
from abupdate.release import report
from abupdate.release import request as formats
from abupdate.service import locks, scrub
from abupdate.signing import keys
from cards import in_memory, sh
from kills import die_at
from life.device import DECLARED, FILES, Device
from life.maker import FAILING_CHECK, Maker, public
from life.systemd import DAY, End, fail_access, wait_for_server
from pi_cards import BROKEN
from sites import Site
from trees import noise, put

LENGTH = 8
MOST_TICKS = 40  # from the good release to its commit
# Each is a method of Life, with how often it is drawn.
STEPS = {
    "publish": 4,
    "publish_live": 6,
    "interrupt_live": 4,
    "send_secret": 4,
    "withdraw": 2,
    "recall": 4,
    "roll_out": 1,
    "mark_urgent": 1,
    "rotate_keys": 4,
    "change_settings": 3,
    "publish_broken": 3,
    "ship_hook": 3,
    "slip_in_settings": 3,
    "change_boot_set": 2,
    "roll_back": 3,
    "downgrade": 4,
    "repair": 1,
    "edit_etc": 2,
    "add_hook": 1,
    "factory_reset": 1,
    "reboot": 2,
    "hold": 2,
    "call_at_once": 4,
    "fill": 2,
    "fill_with_tiny_files": 0.3,
    "make_oddity": 2,
    "kill": 3,
    "kill_supervisor": 2,
    "slow_server": 3,
    "fail_reads": 3,
    "fail_writes": 2,
    "turn_read_only": 2,
    "fail_mount": 3,
    "cut_power": 2,
    "rot": 2,
    "set_clock": 1,
    "outage": 1,
    "lose_report_host": 1,
    "slow_report_host": 1,
}

NIGHT = "20:00-04:00"
VETO = "#!/bin/sh\nexit 1\n"
BAD_HOOKS = ("#!/bin/sh\r\nexit 0\r\n", "#!/usr/bin/missing\n", "#!/usr/bin/env missing\n", "exit 0\n")
HOOKS = ("#!/bin/sh\n", VETO, VETO, *BAD_HOOKS)
BAD_SETTINGS = ("DownloadLimit=500", "RateLimit=500", "TokenFile=/etc/missing")
SLIPS = (
    *BAD_SETTINGS,
    "DownloadLimit=20K",
    "Automatic=check",
    "Automatic=download",
    "CheckInterval=30d",
    "AutoCommit=no",
)
# Only these may keep a release out, and only until it is urgent.
OBSTACLES = {VETO, "DownloadLimit=500", "DownloadLimit=20K", "Automatic=check", "Automatic=download"}
LOCAL_SETTINGS, LOCAL_HOOK = "etc/abupdate/abupdate.conf", "etc/abupdate/hooks.d/local"
CALLS = [f"POST /{name}" for name in ("check", "download", "install", "install", "cancel", "commit")]
CALLS += ["POST /reject", "POST /reboot", "GET /status", "GET /history", "DELETE /hold"]


def plan(seed):
    return random.Random(seed).choices(list(STEPS), list(STEPS.values()), k=LENGTH)


class Life:
    def __init__(self, rng, maker, device, site, report_host):
        self.rng, self.maker, self.device, self.site = rng, maker, device, site
        self.systemd, self.report_host, self.reports = device.systemd, report_host, {}
        self.weak = rng.choice(["state", "data"])  # the partition that fails; nothing outlives both
        self.held_until, self.was_filled = 0, False
        self.served = [b"<html>", b"abupdate-requests 1\n" + bytes(300_000)]  # as the file of requests
        self.unfit = {*FAILING_CHECK.values(), *BAD_HOOKS, *BAD_SETTINGS}  # no release with one is committed
        self.unfit |= {*live_cards.BROKEN.values()}

    def tick(self):
        """The supervisor takes its next step if it is at work, and otherwise the timer."""
        device = self.device
        if device.supervisor:
            if device.this_boot.health == "passed" and self.rng.random() < 0.7:
                device.spawn_call("POST /commit").wait()
            device.end_checks()
        else:
            self.systemd.await_timer()
            device.spawn_timer().wait()
            if self.systemd.shared.rebooting or self.systemd.shared.live_is_due:
                self._expect_leave_to_reboot()
        self._react()

    def _react(self):
        if self.device.react():
            self._settle()

    def _settle(self):
        """Most boots of a committed release get through their checks before anything else happens."""
        self.held_until = 0
        if self.device.supervisor and not self.device.on_trial and self.rng.random() < 0.85:
            self.device.end_checks()
        self._react()

    def _expect_leave_to_reboot(self):
        if f"RebootWindow={NIGHT}" in self.maker.contents[self.device.running]:
            assert not 4 < self.systemd.local_time().tm_hour < 20, "it reboots outside its window"
        is_held = self.systemd.locks or self.systemd.monotonic() < self.held_until
        assert self.maker.has_urged or not is_held, "it reboots during a hold"

    def pass_time(self):
        """Often too little for an update, so that the next step meets one that is under way."""
        self.expect_promises()
        for _ in range(self.rng.choice([0, 1, 2, 2, 2])):
            self.device.write_note(self.rng.choice(FILES), str(self.rng.random()))
            self.tick()
            self.expect_promises()

    def expect_promises(self):
        self.device.expect_memory()
        assert (self.device.root / "opt/app/version").read_text() == str(self.device.running)
        assert (self.device.root / "usr/bin/ping").exists(), "the release that it has booted is deleted"
        for number in self.device.committed:
            slips = self.maker.contents[number] & self.unfit
            assert not slips, f"release {number} was committed, with {slips}"
        for path in self.report_host.folder.glob(f"*{report.SUFFIX}"):
            sent = report.decode(path.name, path.read_bytes())[1]
            before, self.reports[path.name] = self.reports.get(path.name, sent), sent
            assert sent == before or sent.counter > before.counter, f"its counter is wrong: {before}, {sent}"

    def _obstacles(self):
        found = {*self.maker.contents[self.device.running]}
        with suppress(FileNotFoundError):
            found |= {*(self.device.root / LOCAL_SETTINGS).read_text().splitlines()}
        with suppress(FileNotFoundError):
            found.add((self.device.root / LOCAL_HOOK).read_text())
        return [*(found & OBSTACLES), *self.systemd.locks]

    def end(self):
        device, maker, is_urgent = self.device, self.maker, False
        (self.site.folder / "down").unlink(missing_ok=True)
        maker.drop_old_keys(device.committed)
        maker.settings.pop("RebootWindow", None)
        goal = maker.release(deltas=self.rng.choice([0, 0, 2]))
        # The timer looks every few minutes, so a day's hold would take hundreds of ticks.
        self.systemd.skip(self.held_until - self.systemd.monotonic() - 600)
        for _ in range(MOST_TICKS):
            self.tick()
            self.expect_promises()
            if device.running == goal and not device.on_trial:
                self._expect_report_of(goal)
                assert device.boot() == goal
                self.expect_promises()
                return
            if not is_urgent and not device.on_trial and (obstacles := self._obstacles()):
                print("  urgent, because of", obstacles)
                maker.publish(goal, urgent=(is_urgent := True))
        raise AssertionError(f"it is stranded, short of release {goal}: {device.status()}")

    def _expect_report_of(self, goal):
        """If the host was down, it has stayed so until now."""
        if not self.device.this_boot.state_is_persistent and not self.reports:
            return  # it has no key to sign with
        (self.report_host.folder / "down").unlink(missing_ok=True)
        self.systemd.skip(DAY)
        self.device.send_report()
        self.expect_promises()
        assert str(goal) in {sent.default.version for sent in self.reports.values()}

    def _have_work(self):
        """So that a fault meets an update, or a trial."""
        if self.device.running == self.maker.newest and not self.device.on_trial:
            self.maker.release(application=self.rng.choice([None, {}]))
            if self.rng.random() < 0.4:
                self.tick()

    # The maker.

    def publish(self):
        self.maker.release(deltas=self.rng.choice([0, 0, 1]), rollout=self.rng.choice([100, 100, 100, 50, 0]))

    def publish_live(self):
        """One after another, and some are broken."""
        for _ in range(self.rng.choice([1, 2, 4])):
            self.maker.release(application=self.rng.choice([{}, {}, {}, live_cards.BROKEN]))
            self.tick()
            self.device.write_note(self.rng.choice(FILES), str(self.rng.random()))
            self.tick()

    def interrupt_live(self):
        self.maker.release(application={})
        if not self.device.supervisor:
            self.device.spawn_timer().wait()
            with self.systemd.faulty(partial(die_at, self.rng.randrange(30))):
                self._react()
        if self.rng.random() < 0.5:
            self.cut_power()

    def _change_offer(self, **options):
        with suppress(Error):  # it may be withdrawn already
            self.maker.publish(self.maker.newest, **options)

    def send_secret(self):
        """The updater may be killed at it. Then the host serves an earlier file again, or junk."""
        try:
            key = keys.public_of(identity.host_key(self.device.run / "state", create=False))
        except Error:
            return  # it has yet to make its key
        signer, file = keys.load_private(self.maker.keys[0]), self.site.folder / formats.name_for(key)
        for _ in range(2):
            file.unlink(missing_ok=True)
            requests.leave(
                self.site.folder, signer, formats.Kind.SECRET, {key: {"files": {"app-token": "bmV3"}}}, {}
            )
            self.served.append(file.read_bytes())
            self.device.asked += 1
            if not self.device.supervisor:
                self.device.spawn_timer().wait()
                with self.systemd.faulty(partial(die_at, self.rng.randrange(40))):
                    self._react()
        file.write_bytes(self.rng.choice(self.served))
        os.utime(file, (self.rng.randrange(10**9),) * 2)
        self.tick()
        self.systemd.skip(3600)  # after which it no longer asks every minute

    def withdraw(self):
        self._change_offer(withdraw=True)

    def recall(self):
        """Mostly of a release that the device has committed, so that it has one to go back to."""
        if len(self.device.committed) == 1:
            self.maker.release()
            for _ in range(3):
                self.tick()
            self.device.write_note(DECLARED, str(self.rng.random()))
        version = self.rng.choice([self.device.running] * 5 + [self.maker.newest])
        with suppress(Error):  # it may be listed no more
            self.maker.publish(version, with_data=self.rng.random() < 0.6)

    def roll_out(self):
        self._change_offer(rollout=self.rng.choice([100, 0]))

    def mark_urgent(self):
        self._change_offer(urgent=True)

    def rotate_keys(self):
        self.maker.drop_old_keys(self.device.committed)
        self.maker.add_key()
        self.maker.release()

    def change_settings(self):
        choices = {"Keep": [2, 5], "Tries": [1, 3], "DownloadReserve": [0, "8M"], "KeepSetAside": [1]}
        choices["RebootWindow"] = ["always", NIGHT, NIGHT]
        self.maker.settings = {name: self.rng.choice(values) for name, values in choices.items()}
        self.maker.release()

    def publish_broken(self):
        self.maker.release(FAILING_CHECK)

    def ship_hook(self):
        self.maker.slip({"usr/lib/abupdate/hooks.d/app": self.rng.choice(HOOKS)})

    def slip_in_settings(self):
        name, value = self.rng.choice(SLIPS).split("=")
        self.maker.slip(settings={name: value, "CommitDeadline": 20})

    def change_boot_set(self):
        self.maker.boot_set = self.rng.choice([2, 3, 4, BROKEN])
        self.maker.release()
        self.maker.boot_set = 3 if self.maker.boot_set == BROKEN else self.maker.boot_set

    # The owner.

    def roll_back(self):
        with_data = self.rng.random() < 0.3
        end = self.device.command(self.device.rollback, with_data=with_data, keep_data=not with_data)
        self.device.wants_old_data |= with_data and end is End.DONE
        if self.rng.random() < 0.6:
            self.reboot()

    def downgrade(self):
        device, older = self.device, self.rng.randint(1, max(1, self.device.running - 1))
        device.rejected.discard(older)
        end = device.command(device.apply, self.maker.bundles[older], allow_downgrade=True, retry=True)
        is_retired = {public(key).hex() for key in self.maker.trusted[older]} <= device.retired
        assert end is End.REFUSED or not is_retired, "it takes a release whose keys it has retired"
        if self.rng.random() < 0.8:
            self.reboot()
            self.tick()

    def repair(self):
        self.device.command(self.device.repair, self.maker.bundles[self.device.running])

    def edit_etc(self):
        lines = ["NewSetting=1", "Tries=three", "CheckInterval=", "Keep=5", "Channel", "\xff\0"]
        lines = self.rng.sample([*lines, "DownloadLimit=500", "Automatic=check"], 2)
        self.unfit -= {*lines}  # a trial fails only on what worked before
        put(self.device.root, LOCAL_SETTINGS, "\n".join(lines))

    def add_hook(self):
        put(self.device.root, LOCAL_HOOK, self.rng.choice(HOOKS), 0o755)

    def factory_reset(self):
        self.device.command(self.device.factory_reset)

    def reboot(self):
        self.device.boot()
        self._settle()

    # The application.

    def hold(self):
        if self.rng.random() < 0.3:
            self.systemd.locks = ["the application, for ever"]
        else:
            seconds = min(self.systemd.shared.due - self.systemd.monotonic(), DAY - 600) + 600
            self.held_until = self.systemd.monotonic() + (seconds := max(int(seconds), 600))
            self.device.spawn_call("PUT /hold", seconds=seconds).wait()
        self._have_work()

    def _call(self, request):
        return self.device.spawn_call(request, **({"keep_data": True} if "rollback" in request else {}))

    def _calls(self, count):
        requests = self.rng.choices([*CALLS, "POST /rollback"], k=count)
        print("  calls:", requests)
        self.held_until *= "DELETE /hold" not in requests
        return [self._call(request) for request in requests]

    def call_at_once(self):
        """Beside the supervisor and the timer. The seed decides the calls, and the kernel their order."""
        self._have_work()
        units = [*self._calls(3), self.device.spawn_timer()]
        self._await(units)

    def _await(self, units):
        if self.device.supervisor:
            self.device.end_checks()
        for unit in units:
            unit.wait()
        self._react()

    def _folder(self, *names):
        if not self.device.this_boot.data_is_persistent:
            raise OSError(errno.ENOSPC, "that would be the host's memory")
        return self.device.root / self.rng.choice(names)

    def fill(self):
        self.was_filled = True
        state = ["../run/state/app"] * self.device.this_boot.state_is_persistent
        mischief.fill_with_one_file(self._folder("var/full", "var/lib/app", *state))

    def fill_with_tiny_files(self):
        self.was_filled = True
        mischief.fill_with_tiny_files(self._folder("var/full", "var/lib/app"))

    def make_oddity(self):
        folder = self._folder("var/lib/app", "var/lib/other", "home/kiosk/.app") / str(self.rng.random())
        folder.mkdir(parents=True)
        with suppress(AssertionError):  # the partition may be full
            self.rng.choice(mischief.ODDITIES)(folder)

    # The world.

    def kill(self):
        self._have_work()
        with self.systemd.faulty(partial(die_at, self.rng.randrange(25))):
            if unit := self.device.supervisor:
                self.device.end_checks()
            else:
                (unit := self.device.spawn_timer()).wait()
        if unit.end == End.KILLED and self.rng.random() < 0.5:
            self.cut_power()
        self._react()

    def kill_supervisor(self):
        """As it starts, or while it waits for the checks."""
        self._have_work()
        if not self.device.supervisor:
            self.device.start()
            with self.systemd.faulty(partial(die_at, self.rng.randrange(6))):
                self.device.supervise()
        self.device.supervisor.kill()
        self._react()

    def slow_server(self):
        """An update waits for an answer. All else goes on, and then it is cancelled or gets the answer."""
        device = self.device
        self._have_work()
        with self.systemd.faulty(partial(wait_for_server, self.rng.choice([0, 0, 1, 2, 3]))):
            request = self.rng.choice([None, "POST /check", "POST /install"])
            slow = device.spawn_call(request) if request else device.spawn_timer()
            is_waiting = slow.wait() is None
        others = []
        if is_waiting and locks.for_changes(device.this_boot).is_held():
            is_cramped = self.was_filled or not device.this_boot.data_is_persistent
            assert is_cramped, (
                "it holds the lock while it waits for the server, though it could download first"
            )
        elif is_waiting:
            if device.supervisor:
                device.end_checks()
            if request and not device.on_trial:
                device.spawn_timer().wait()
                assert self.systemd.shared.due < self.systemd.monotonic() + 300, (
                    "a busy timer sleeps for hours"
                )
            request = self.rng.choice(["POST /cancel", "POST /rollback", "POST /reject", "GET /status"])
            print("  meanwhile:", request)
            others.append(self._call(request))
            if request != "POST /cancel":  # which waits for the update to end
                others.pop().wait()
        slow.resume()
        self._await([slow, *others])

    def _fail_access(self, *, writes):
        """One file or all, in each process of a boot or a tick."""
        self._have_work()
        numbers = self.rng.choice([range(1), range(10**6), [self.rng.randrange(1, 12)]])
        print("  on", self.weak, numbers)
        with self.systemd.faulty(partial(fail_access, self.device.run / self.weak, numbers, writes=writes)):
            self.reboot() if self.rng.random() < 0.4 else self.tick()

    def _may_fail(self):
        """A factory reset is the loss of the data partition, and only the state partition knows of it."""
        return not self.device.awaits_reset

    def fail_reads(self):
        self._fail_access(writes=False)

    def fail_writes(self):
        if self._may_fail():
            self._fail_access(writes=True)

    def turn_read_only(self):
        """As Btrfs does after a failed write. abupdate-watch-disk.service reboots, but not at once."""
        self._have_work()
        if self._may_fail() and not self.device.unmountable:
            print("  on", self.weak)
            sh("mount", "-o", "remount,ro", self.device.run / self.weak)
            self.tick()
            self.expect_promises()
            if not os.access(self.device.run / self.weak, os.W_OK):
                self.reboot()

    def fail_mount(self):
        """For one boot. The state partition may also be lost for good, or come back empty."""
        if not self._may_fail() or self.device.unmountable:
            return
        boots = self.rng.choice([1, 1, 1000, 0]) if self.weak == "state" else 1
        print("  on", self.weak, boots)
        self.device.power_off()
        if boots:
            self.device.unmountable = {self.weak: boots}
        else:
            self.device.plug_in()
            sh("mkfs.btrfs", "--force", "--mixed", "--data=dup", "--metadata=dup", f"{self.device.loop}p3")
        self.reboot()

    def cut_power(self):
        self.device.cut_power()
        self.reboot()

    def rot(self):
        """In a file of the release, or in a kernel on the boot partition."""
        kernel = noise(f"kernel {self.device.running // 3}", 300_000)
        name, content = self.rng.choice([(self.device.booted, noise("large", 1_500_000)), ("esp", kernel)])
        self.device.power_off()
        self.device.damage(name, content[8192:8256])
        self.reboot()
        if not self.device.on_trial and self.rng.random() < 0.7:
            self.device.spawn(scrub.run, "timer").wait()

    def set_clock(self):
        self.systemd.clock_error += self.rng.choice([-30, -1, 1, 30]) * 365 * DAY

    def outage(self):
        down = self.site.folder / "down"
        down.unlink() if down.exists() else down.touch()

    def lose_report_host(self):
        (self.report_host.folder / "down").touch()

    def slow_report_host(self):
        """A report waits for its answer, while an update goes on."""
        self._have_work()
        self.systemd.skip(DAY)
        with self.systemd.faulty(partial(wait_for_server, 0)):
            self.device.send_report()
        slow = self.device.reporter
        self.tick()
        slow.resume()
        slow.wait()


def live(strategy, seed):
    with ExitStack() as stack:
        work = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        memory = stack.enter_context(in_memory(work / "memory"))
        site, rng = Site(memory / "site", None, None), random.Random(f"{strategy} {seed}")
        stack.enter_context(site.serve(f"if (-f {site.folder}/down) {{ return 503; }}"))
        host = Site(memory / "reports", None, None)
        stack.enter_context(host.serve(f"dav_methods PUT; if (-f {host.folder}/down) {{ return 503; }}"))
        (maker := Maker(work, site, host)).flash(work / "card.img", strategy)
        sh("mv", work / "card.img", memory)
        stack.callback((device := Device(memory / "card.img", rng)).power_off)
        (life := Life(rng, maker, device, site, host)).reboot()
        for step in plan(seed):
            print(step)
            try:
                getattr(life, step)()
            except OSError as error:
                assert error.errno in (errno.ENOSPC, errno.EROFS)
                print("  refused:", error)
            life.pass_time()
        print("the good release")
        life.end()
