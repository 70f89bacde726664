"""Records what a command writes to a card, and checks each state that a power cut could leave."""

import os
import random
import subprocess
import sys
from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from abupdate.disk import table
from cards import Card, sh
from crash import recorder
from trees import put

USER_FILES = {"var/mine": "data", "etc/mine": "a setting"}


@dataclass(frozen=True)
class Scenario:
    """`earlier` happens in earlier boots, and then `command` in a new one, with `running` running."""

    earlier: Callable[[Card], object]
    running: int
    command: Callable[[Card], object]
    goal: int  # the release that is to end up as the default
    finish: Callable[[Card, int], object]  # runs the command again, given the release that came up


def _finish_update(number):
    def finish(card, running):
        if running != number:
            if card.states()[str(running)] == "trial":
                card.boot()  # the release that was staged before had its turn
            card.apply(number)
            assert card.boot() == number
        card.commit()

    return finish


def _finish_rollback(card, running):
    card.rollback("1")


def _stage_three(card):
    card.update(2)
    card.apply(3)


SCENARIOS = {
    # Under the seed strategy, this gives up release 1. Its kernel and initrd are both new.
    "apply": Scenario(lambda card: card.update(2), 2, lambda card: card.apply(4), 4, _finish_update(4)),
    # This first cleans up the staged release.
    "replace": Scenario(lambda card: card.update(2), 2, lambda card: card.apply(6), 6, _finish_update(6)),
    # Under the snapshot strategy, this cleans up release 1.
    "commit": Scenario(_stage_three, 3, Card.commit, 3, _finish_update(3)),
    "rollback": Scenario(lambda card: card.update(2), 2, Card.rollback, 1, _finish_rollback),
}


@contextmanager
def _recording(image, work):
    folder, log = work / "fuse", work / "log"
    folder.mkdir()
    command = ["setpriv", "--pdeathsig", "TERM", sys.executable, recorder.__file__, image, folder, log]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
        assert server.stdout.readline() == b"ready\n", "the crash tests need FUSE"
        try:
            yield folder / "disk", log
        finally:
            sh("umount", "--lazy", folder)


class Recording:
    def __init__(self, releases, work, strategy, name):
        self.releases, self.work, self.scenario = releases, work, SCENARIOS[name]
        self.before = work / "before.img"
        live = releases.image(work / "live.img", strategy)
        with self._card(live) as card:
            card.boot()
            for path, text in USER_FILES.items():
                put(card.root, path, text)
            self.scenario.earlier(card)
        with _recording(live, work) as (disk, log), self._card(disk) as card:
            assert card.boot() == self.scenario.running
            if name == "replace":
                card.apply(3)
            sh("sync", "-f", card.run / "data", card.run / "state")
            start = log.stat().st_size
            sh("cp", "--sparse=always", live, self.before)
            self.scenario.command(card)
            self.epochs = recorder.read_log(log, start)
        self.esp = table.read(live)["esp"]
        live.unlink()

    @contextmanager
    def _card(self, path):
        card = Card(path, self.releases, self.work / "mounts")
        try:
            yield card
        finally:
            card.power_off()

    def on_esp(self, offset):
        return 0 <= offset - self.esp.offset < self.esp.size

    def _parts(self, epoch):
        """What a card may lose singly: any sector of the FAT, any block elsewhere."""
        for offset, data in epoch:
            size = 512 if self.on_esp(offset) else 4096
            yield from ((offset + at, data[at : at + size]) for at in range(0, len(data), size))

    def states(self, partial):
        """Each is a number of completed flushes, and None or a seed that picks among the next writes."""
        for flushes, epoch in enumerate([*self.epochs, []]):
            yield flushes, None
            if len(list(self._parts(epoch))) > 1:
                yield from (
                    (flushes, seed) for seed in range(partial * (2 if self.on_esp(epoch[0][0]) else 1))
                )

    def write(self, state, path):
        flushes, seed = state
        writes = [write for epoch in self.epochs[:flushes] for write in epoch]
        if seed is not None:
            rng = random.Random(f"{flushes} {seed}")
            share = rng.choice([0.1, 0.5, 0.5, 0.9])
            writes += [part for part in self._parts(self.epochs[flushes]) if rng.random() < share]
        sh("cp", "--sparse=always", self.before, path)
        with path.open("r+b") as file:
            for offset, data in writes:
                os.pwrite(file.fileno(), data, offset)

    def check(self, state):
        path = Path(self.work / "state.img")
        self.write(state, path)
        try:
            with self._card(path) as card:
                self._check(card)
        finally:
            path.unlink()

    def _check(self, card):
        card.plug_in()
        entries, one_shot = card.entries(), card.one_shot()
        bootable = [entries[0], *(entry for entry in entries if entry["name"] == one_shot)]
        assert entries[0]["sort-key"] == "a"
        partitions = table.read(card.path)
        for name in {"state", "data", *(entry["abupdate.partition"] for entry in bootable)}:
            sh("btrfs", "check", "--readonly", f"{card.loop}p{partitions[name].number}")

        # As the boot loader finds them, before the updater has had a chance to mend anything.
        card.start()
        card.expect_whole(bootable)
        running = card.settle()
        assert "data" not in os.listdir(card.run / "warnings")
        self.scenario.finish(card, running)
        assert card.boot() == self.scenario.goal
        card.expect_whole()
        for path, text in USER_FILES.items():
            assert (card.root / path).read_text() == text
