"""The steps of a life, and its end: the maker publishes one good release, and the device has to reach it."""

import mmap
import random
import shutil
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest import mock

import mischief
from abupdate.disk import table
from abupdate.errors import Error
from abupdate.net import client
from abupdate.service import scrub
from kills import killed_at
from life.device import FILES, Device
from life.maker import UNHEALTHY, Maker
from pi_cards import BROKEN
from sites import Site
from trees import noise, put

LENGTH = 8
YEAR = 365 * 86400
# Each is a method of Life, with how often it is drawn.
STEPS = {
    "publish": 5,
    "withdraw": 2,
    "roll_out": 1,
    "rotate_keys": 4,
    "change_settings": 2,
    "publish_broken": 3,
    "change_boot_set": 2,
    "roll_back": 3,
    "downgrade": 4,
    "repair": 1,
    "edit_etc": 2,
    "factory_reset": 1,
    "reboot": 2,
    "fill": 2,
    "fill_with_tiny_files": 0.3,
    "make_oddity": 3,
    "kill": 3,
    "cut_power": 2,
    "rot": 2,
    "set_clock": 1,
    "outage": 1,
}


def plan(seed):
    return random.Random(seed).choices(list(STEPS), list(STEPS.values()), k=LENGTH)


@contextmanager
def may_be_refused():
    """A step may end in a clear error. Any other exception fails the test."""
    try:
        yield
    except (Error, OSError) as error:
        print("  refused:", error)


class Life:
    def __init__(self, rng, maker, device, site):
        self.rng, self.maker, self.device, self.site = rng, maker, device, site
        self.clock_error = 0

    def tick(self):
        real = time.time
        wants_reboot = False
        with mock.patch("time.time", lambda: real() + self.clock_error), may_be_refused():
            wants_reboot = self.device.decide()
        if wants_reboot:
            self.reboot()

    def pass_time(self):
        """Often too little for an update, so that the next step meets one that is under way."""
        for _ in range(self.rng.choice([0, 1, 2, 2, 2])):
            self.device.write_note(self.rng.choice(FILES), str(self.rng.random()))
            self.tick()

    def end(self):
        (self.site.folder / "down").unlink(missing_ok=True)
        self.maker.drop_old_keys(self.device.committed)
        goal = self.maker.release(deltas=self.rng.choice([0, 0, 2]))
        for _ in range(8):
            self.tick()
            if self.device.running == goal and not self.device.this_boot.resets_on_failure:
                assert self.device.boot() == goal
                return
        raise AssertionError(f"it is stranded, short of release {goal}: {self.device.status()}")

    # The maker.

    def publish(self):
        self.maker.release(deltas=self.rng.choice([0, 0, 1]), rollout=self.rng.choice([100, 100, 100, 50, 0]))

    def withdraw(self):
        self.maker.publish(self.maker.newest, withdraw=True)

    def roll_out(self):
        self.maker.publish(self.maker.newest, rollout=self.rng.choice([100, 0]))

    def rotate_keys(self):
        self.maker.drop_old_keys(self.device.committed)
        self.maker.add_key()
        self.maker.release()

    def change_settings(self):
        choices = {"Keep": [2, 5], "Tries": [1, 3], "DownloadReserve": [0, "8M"], "KeepSetAside": [1]}
        self.maker.settings = {name: self.rng.choice(values) for name, values in choices.items()}
        self.maker.release()

    def publish_broken(self):
        self.maker.release({UNHEALTHY: ""})

    def change_boot_set(self):
        self.maker.boot_set = self.rng.choice([2, 3, 4, BROKEN])
        self.maker.release()
        self.maker.boot_set = 3 if self.maker.boot_set == BROKEN else self.maker.boot_set

    # The owner.

    def roll_back(self):
        self.device.rollback()
        if self.rng.random() < 0.6:
            self.reboot()

    def downgrade(self):
        older = self.rng.randint(1, max(1, self.device.running - 1))
        self.device.apply(self.maker.bundles[older], allow_downgrade=True, retry=True)
        if self.rng.random() < 0.8:
            self.reboot()
            self.tick()

    def repair(self):
        self.device.repair(self.maker.bundles[self.device.running])

    def edit_etc(self):
        lines = ["NewSetting=1", "Tries=three", "CheckInterval=", "Keep=5", "Channel", "\xff\0"]
        put(self.device.root, "etc/abupdate/abupdate.conf", "\n".join(self.rng.sample(lines, 2)))

    def factory_reset(self):
        self.device.factory_reset()

    def reboot(self):
        print("  booted", self.device.boot())

    # The application.

    def _folder(self, *names):
        return self.device.root / self.rng.choice(names)

    def fill(self):
        mischief.fill_with_one_file(self._folder("var/full", "var/lib/app", "../run/state/app"))

    def fill_with_tiny_files(self):
        mischief.fill_with_tiny_files(self._folder("var/full", "var/lib/app"))

    def make_oddity(self):
        folder = self._folder("var/lib/app", "var/lib/other", "home/kiosk/.app") / str(self.rng.random())
        folder.mkdir(parents=True)
        with suppress(AssertionError):  # the partition may be full
            self.rng.choice(mischief.ODDITIES)(folder)

    # The world.

    def kill(self):
        def decide():
            with may_be_refused():
                self.device.decide()

        if self.device.running == self.maker.newest and not self.device.this_boot.resets_on_failure:
            self.maker.release()
        if killed_at(self.rng.randrange(25), decide) and self.rng.random() < 0.5:
            self.cut_power()
        elif self.device.this_boot.resets_on_failure:
            self.reboot()  # as systemd does when the supervisor dies

    def cut_power(self):
        self.device.cut_power()

    def rot(self):
        """In a file of the release, or in a kernel on the boot partition."""
        kernel = noise(f"kernel {self.device.running // 3}", 300_000)
        name, content = self.rng.choice([(self.device.booted, noise("large", 1_500_000)), ("esp", kernel)])
        self.device.power_off()
        part = table.read(self.device.path)[name]
        with self.device.path.open("r+b") as file, mmap.mmap(file.fileno(), 0) as disk:
            at = disk.find(content[8192:8256], part.offset, part.offset + min(part.size, 200 << 20))
            if at > 0:
                disk[at] ^= 1
        self.reboot()
        if not self.device.this_boot.resets_on_failure and self.rng.random() < 0.7:
            scrub.run(self.device.access("timer"))

    def set_clock(self):
        self.clock_error = self.rng.choice([-30, -1, 1, 30]) * YEAR

    def outage(self):
        down = self.site.folder / "down"
        down.unlink() if down.exists() else down.touch()


def live(strategy, seed):
    work = Path(tempfile.mkdtemp())
    site, device = Site(work / "site", None, None), None
    # The pauses between attempts would be most of an outage's time.
    hasty = mock.patch.object(client, "BACKOFF", [0] * len(client.BACKOFF))
    with site.serve(f"if (-f {site.folder}/down) {{ return 503; }}"), hasty:
        try:
            maker = Maker(work, site)
            maker.flash(work / "card.img", strategy)
            (device := Device(work / "card.img")).boot()
            life = Life(random.Random(f"{strategy} {seed}"), maker, device, site)
            for step in plan(seed):
                print(step)
                with may_be_refused():
                    getattr(life, step)()
                life.pass_time()
            print("the good release")
            life.end()
        finally:
            if device:
                device.power_off()
            shutil.rmtree(work)
