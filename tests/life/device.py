"""A device that nobody touches, and a model of the files that it should have."""

import os
from contextlib import suppress
from pathlib import Path

from abupdate.device.lifecycle.health import Unhealthy
from abupdate.disk.initrd import RESET_REQUEST
from abupdate.service import supervisor
from cards import sh
from life.maker import UNHEALTHY
from pi_cards import PiCard

FALLS_BACK = ("var/lib/app/note", "etc/note")
FILES = (*FALLS_BACK, "var/lib/other/note", "home/note")


class Device(PiCard):
    def __init__(self, path):
        super().__init__(path, None)
        self.files = dict.fromkeys(FILES)  # what each should hold in this boot
        self.committed = {1}  # ever
        self._before_trial, self._entry, self._was_reset = None, None, False

    @property
    def running(self):
        return int(self.this_boot.version)

    def start(self, **options):
        if self._entry:
            self._end_boot()
        self._entry = super().start(**options)
        if self._was_reset:
            self.files = dict.fromkeys(FILES)
        on_trial = self._entry["abupdate.trial"] == "1"
        self._before_trial = {name: self.files[name] for name in FALLS_BACK} if on_trial else None
        assert not list(self.run.glob("conditions/no-*")), self.this_boot.warnings()
        paths = {name: self.root / name for name in FILES}
        found = {name: path.read_text() if path.exists() else None for name, path in paths.items()}
        assert found == self.files
        return self._entry

    def _end_boot(self):
        committed = {entry["name"] for entry in self.entries() if entry["sort-key"] == "a"}
        if self._entry["name"] in committed:
            self.committed.add(int(self._entry["title"].split()[1]))
        elif self._before_trial:
            self.files |= self._before_trial

    def power_off(self):
        if os.path.ismount(self.work):
            self._was_reset = (self.run / "state" / RESET_REQUEST).exists()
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
        self.boot()

    def write_note(self, name, text):
        """As a careful application does. A full partition leaves the old content."""
        path = self.root / name
        with suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.with_suffix(".new").write_text(text)
            sh("sync", "-f", path.parent, check=False)
            path.with_suffix(".new").rename(path)
            self.files[name] = text
        sh("sync", "-f", self.run / "data")

    def decide(self):
        """What the supervisor does once the checks have run, or else the timer. True asks for a reboot."""
        if not self.this_boot.resets_on_failure:
            return self.run_timer()
        if (self.root / UNHEALTHY).exists():
            self.turn_unhealthy(Unhealthy("a check failed", []))
            return True
        supervisor.conclude(self.access("supervisor"), None)
        assert not self.this_boot.resets_on_failure, "the trial has no end, so the timer never starts"
        return False
