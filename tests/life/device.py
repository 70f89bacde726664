"""A device that nobody touches, and a model of what it should hold and remember."""

import os
from contextlib import suppress
from pathlib import Path

from abupdate.api.routes import ROUTES, BeforeReboot
from abupdate.device.record import state
from abupdate.disk import table
from abupdate.disk.initrd import RESET_REQUEST
from abupdate.service import live, operations, report, requests, supervisor, timer
from cards import sh
from life.systemd import End, LivingSystemd
from pi_cards import PiCard

DECLARED = "var/lib/app/note"
FALLS_BACK = (DECLARED, "etc/note")
FILES = (*FALLS_BACK, "var/lib/other/note", "home/note")
_MOST_RESETS = 8  # in a row
_MAGIC, _MAGIC_AT = b"_BHRfS_M", 0x10040


class Device(PiCard):
    def __init__(self, path, rng):
        super().__init__(path, None)
        self.systemd, self.supervisor = LivingSystemd(self, rng), None
        self.reporter = None
        self.files = dict.fromkeys(FILES)  # what each should hold in this boot
        self.committed = {1}  # ever
        self.retired, self.rejected = set(), set()  # the keys and versions that it has been seen to know
        self.counters, self.asked = {}, 0  # of requests
        self.unmountable = {}  # for how many more boots, by the partition's name
        self.wants_old_data, self._written = False, {None}
        self._before_trial, self._entry, self._was_reset = None, None, False

    @property
    def running(self):
        return int(self.this_boot.version)

    @property
    def on_trial(self):
        return self.this_boot.resets_on_failure

    @property
    def awaits_reset(self):
        return (self.run / "state" / RESET_REQUEST).exists()

    # What systemd does.

    def access(self, caller="command"):
        access = super().access(caller)
        access.since = self.systemd.monotonic()
        return access

    def spawn(self, function, caller):
        return self.systemd.spawn(caller, lambda: function(self.access(caller)))

    def spawn_call(self, request, **options):
        route = ROUTES[tuple(request.split())]

        def call():
            if isinstance(route.run(access := self.access("api"), **options), BeforeReboot):
                operations.reboot(access)

        return self.systemd.spawn(request, call)

    def spawn_timer(self):
        return self.spawn(timer.run, "timer")

    def command(self, verb, *arguments, **options):
        return self.systemd.spawn(verb.__name__, lambda: verb(*arguments, **options)).wait()

    def boot(self):
        """Up to the health checks, which end when the story says so."""
        for _ in range(_MOST_RESETS):
            self.start()
            self.supervise()
            if not self._is_reset():
                return self.running
        raise AssertionError("it is in a loop of resets")

    def supervise(self):
        print(f"  booted {self.running}{', on trial' * self.on_trial}")
        self.supervisor = self.spawn(supervisor.run, "supervisor")
        self.supervisor.wait()

    def end_checks(self):
        self.supervisor.resume()
        self.supervisor.wait()

    def react(self):
        """To the units that have ended, and to what they have asked for. Returns whether it has rebooted."""
        shared = self.systemd.shared
        if not (is_reset := self._is_reset()) and shared.live_is_due and not shared.rebooting:
            shared.live_is_due = False
            if not self.supervisor and not self.on_trial:
                self._go_live()
                is_reset = self._is_reset()
        if is_reset or shared.rebooting:
            self.boot()
            return True
        if shared.hooks_are_due:
            shared.hooks_are_due = False
            self.spawn(supervisor.tell_hooks, "supervisor").wait()
        if shared.requests_are_due and not self.supervisor:
            shared.requests_are_due = False
            self._answer_requests()
        if shared.report_is_due and not (self.reporter and self.reporter.end is None):
            self.send_report()
        return False

    def _answer_requests(self):
        for step in (requests.run, requests.clean_up):  # the second is the unit's ExecStopPost=
            unit = self.spawn(step, "timer")
            while unit.wait() is None:  # in the health checks
                unit.resume()

    def _go_live(self):
        before = self.this_boot.number
        self._end_boot()
        self.supervisor = self.spawn(live.run, "supervisor")
        self.supervisor.wait()
        if (number := str(self.this_boot.number)) != str(before):
            print(f"  live {self.running}")
            assert self.running not in self.rejected, "a rejected release is on trial again"
            [self._entry] = (entry for entry in self.entries() if entry["abupdate.install"] == number)
            self._before_trial = {name: self.files[name] for name in FALLS_BACK}

    def send_report(self):
        self.systemd.shared.report_is_due = False
        self.reporter = self.spawn(report.run, "timer")
        assert self.reporter.wait() is not End.REFUSED, "the report's unit fails"
        self.copy_identity()  # as abupdate-close-state.path does, if the report has made the host key

    def _is_reset(self):
        if not self.supervisor or self.supervisor.end is None:
            return False
        end, self.supervisor = self.supervisor.end, None
        if end != End.RESET and self.on_trial:
            assert end != End.DONE, "the trial has no end, so the timer never starts"
            self.spawn(supervisor.explain_reset, "supervisor").wait()  # abupdate-fallback.service
        return end == End.RESET or self.on_trial

    # Power.

    def start(self, **options):
        self.power_off()
        if self._entry:
            self._end_boot()
        for name, boots in self.unmountable.items():
            self.overwrite(name, _MAGIC_AT, bytes(8) if boots > 0 else _MAGIC)
        missing = {f"no-{name}" for name, boots in self.unmountable.items() if boots > 0}
        self.unmountable = {name: boots - 1 for name, boots in self.unmountable.items() if boots > 0}
        self._entry = super().start(**options)
        if self._was_reset:
            self.files = dict.fromkeys(FILES)
        on_trial = self._entry["abupdate.trial"] == "1"
        assert {path.name for path in self.run.glob("conditions/no-*")} == missing, self.this_boot.warnings()
        assert not on_trial or self.running not in self.rejected, "a rejected release is on trial again"
        self._before_trial = {name: self.files[name] for name in FALLS_BACK} if on_trial else None
        recall = state.load(self.this_boot).recall
        if on_trial and recall and recall.target == self.this_boot.number:
            assert self.running in self.committed, "a recall leads to a release that it has never committed"
            self.wants_old_data = recall.with_data
        if self.this_boot.data_is_persistent:
            self._expect_files()
        return self._entry

    def _expect_files(self):
        paths = {name: self.root / name for name in FILES}
        found = {name: path.read_text() if path.exists() else None for name, path in paths.items()}
        if self.wants_old_data and found[DECLARED] in self._written:
            aside = [path.read_text() for path in self.run.glob(f"data/set-aside/data-*/after/{DECLARED}")]
            if self.files[DECLARED] in (None, *aside):
                self.files[DECLARED] = found[DECLARED]
        self.wants_old_data = False
        assert found == self.files, f"data is lost: it has {found}, and should have {self.files}"

    def _end_boot(self):
        committed = {entry["name"] for entry in self.entries() if entry["sort-key"] == "a"}
        if self._entry["name"] in committed:
            self.committed.add(int(self._entry["title"].split()[1]))
        elif self._before_trial:
            self.files |= self._before_trial

    def power_off(self):
        self.systemd.halt()
        self.supervisor = None
        if os.path.ismount(self.work):
            self._was_reset = self.awaits_reset
        super().power_off()

    def cut_power(self):
        """Keeps only what has reached the card, by a copy during which nothing was written."""
        copy, counters = self.path.with_name("cut.img"), Path("/sys/block", Path(self.loop).name, "stat")
        while True:
            before = counters.read_text().split()
            sh("cp", "--sparse=always", self.path, copy)
            if counters.read_text().split()[4:9] == [*before[4:8], "0"]:
                break
        self.power_off()
        copy.rename(self.path)

    def overwrite(self, partition, at, data):
        with self.path.open("r+b") as file:
            os.pwrite(file.fileno(), data, table.read(self.path)[partition].offset + at)

    def damage(self, partition, content):
        """Where it first lies, if anywhere. Holes are passed over, since reading them takes time."""
        part, step = table.read(self.path)[partition], 1 << 20
        with self.path.open("r+b") as file, suppress(OSError):
            fd, at = file.fileno(), part.offset
            while (at := os.lseek(fd, at, os.SEEK_DATA)) < part.offset + part.size:
                if (found := os.pread(fd, step, at).find(content)) >= 0:
                    os.pwrite(fd, bytes([content[0] ^ 1]), at + found)
                    return
                at += step

    # The model.

    def write_note(self, name, text):
        """As a careful application does. A full partition leaves the old content."""
        path = self.root / name
        if not self.this_boot.data_is_persistent:
            return
        with suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.with_suffix(".new").write_text(text)
            sh("sync", "-f", path.parent, check=False)
            path.with_suffix(".new").rename(path)
            self.files[name] = text
            self._written.add(text)
        sh("sync", "-f", self.run / "data", check=False)

    def expect_memory(self):
        """Whoever asks for a rejected release again takes it out of `rejected` first."""
        known = state.load(self.this_boot)
        retired, rejected = set(known.retired_keys), {int(failure.version) for failure in known.rejected}
        if known.recall:  # until it ends, the rejections of its two releases are provisional
            pair = (str(known.recall.source), str(known.recall.target))
            titles = (entry["title"] for entry in self.entries() if entry["abupdate.install"] in pair)
            rejected -= {int(title.split()[1]) for title in titles} - self.rejected
        assert retired >= self.retired, "it has forgotten a retired key"
        assert retired.isdisjoint(known.keys), "it trusts a retired key"
        assert rejected >= self.rejected, f"it has forgotten that it rejected {self.rejected - rejected}"
        self.retired, self.rejected = retired, rejected
        assert all(known.request_counters.get(key, 0) >= n for key, n in self.counters.items()), (
            "a request can be repeated"
        )
        self.counters = known.request_counters
        done = [entry for entry in known.history if entry.event == "request" and ": done" in entry.reason]
        assert len(done) <= self.asked, "it has done a request twice"
