"""The commands whose writes are recorded on the host, and replayed."""

import itertools
import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass

from cards import Card, Releases, sh
from crash import boot_sets, data, recorder
from crash.replay import Replay, finish_update, powered
from crash.states import Log
from live_cards import LiveReleases
from pi_cards import PiReleases
from trees import put

USER_FILES = {"var/mine": "data", "etc/mine": "a setting"}
LARGER_CARD = 4 << 30


@dataclass(frozen=True)
class Scenario:
    """`earlier` happens in earlier boots. In a new one, `before` is not recorded, and then `command` is."""

    earlier: Callable[[Card], object]
    command: Callable[[Card], object]
    finish: Callable[[Card, int], object]
    goal: int
    before: Callable[[Card], object] = lambda card: None
    formats_data: bool = False


def _update(card):
    card.update(2)


def _stage_three(card):
    card.update(2)
    card.apply(3)


def _fall_back(card):
    card.fail()
    card.boot()


def _finish_fallback(card, running):
    assert running == 2
    if card.states()["3"] != "rejected":
        # The power went before the verdict was noted, so the release has another try.
        assert card.boot() == 3
        _fall_back(card)
    assert card.states()["3"] == "rejected"


def _finish_growth(card, running):
    card.fit_disk()
    assert shutil.disk_usage(card.root / "var").total > LARGER_CARD // 2


SCENARIOS = {
    # Under the seed strategy, this gives up release 1. Its kernel and initrd are both new.
    "apply": Scenario(_update, lambda card: card.apply(4), finish_update(4), 4),
    # This first cleans up the staged release.
    "replace": Scenario(_update, lambda card: card.apply(6), finish_update(6), 6, lambda card: card.apply(3)),
    # From the boot loader's clearing of the one-shot entry to the start of the services.
    "trial": Scenario(_update, Card.boot, finish_update(3), 3, lambda card: card.apply(3)),
    # Under the snapshot strategy, this cleans up release 1.
    "commit": Scenario(_stage_three, Card.commit, finish_update(3), 3),
    "fallback": Scenario(_stage_three, _fall_back, _finish_fallback, 2),
    "rollback": Scenario(_update, Card.rollback, lambda card, running: card.rollback("1"), 1),
    "growth": Scenario(lambda card: os.truncate(card.path, LARGER_CARD), Card.fit_disk, _finish_growth, 1),
}


# These write to the data partition, which the strategies have in common. Their releases hold an application.
DATA_SCENARIOS = {
    "migrate": Scenario(
        data.prepare, data.migrate_and_commit, data.finish_migration, 2, lambda card: card.apply(2)
    ),
    "restore": Scenario(data.stage, _fall_back, data.finish_restore, 1, data.migrate),
    "with-data": Scenario(data.update, data.roll_back, data.finish_rollback, 1),
    "reset": Scenario(data.prepare, data.reset, data.finish_reset, 1, formats_data=True),
    "live": Scenario(data.prepare, data.migrate_live, data.finish_live, 3, data.go_live_twice),
}


def _update_twice(card):
    card.update(2)
    card.update(3)


# These write to the firmware partition. The last two start from a card without slots.
SET_SCENARIOS = {
    "set-apply": Scenario(_update, lambda card: card.apply(3), boot_sets.finish_update(3), 3),
    "set-commit": Scenario(_stage_three, Card.commit, boot_sets.finish_update(3), 3),
    # Staging 4 has overwritten the set of 2.
    "set-rollback": Scenario(
        _update_twice,
        lambda card: card.rollback("2"),
        boot_sets.finish_rollback,
        2,
        lambda card: card.apply(4),
    ),
    "slots-arm": Scenario(boot_sets.stage_without_set, Card.commit, boot_sets.finish_move, 2),
    "slots-move": Scenario(boot_sets.await_move, boot_sets.pass_checks, boot_sets.finish_move, 2),
}
CASES = [
    *itertools.product(["seed", "snapshot"], SCENARIOS),
    *(("snapshot", name) for name in (*DATA_SCENARIOS, *SET_SCENARIOS)),
]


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


def record(releases, work, strategy, name):
    scenario, before = {**SCENARIOS, **DATA_SCENARIOS, **SET_SCENARIOS}[name], work / "before.img"
    if name in DATA_SCENARIOS:
        releases = Releases(work / "app", releases.key, data.shipped)
    if name == "live":
        releases = LiveReleases(work / "app", releases.key)
    if name in SET_SCENARIOS:
        releases = PiReleases(work / "pi", releases.key, slots=name.startswith("set-"))
    live = releases.image(work / "live.img", strategy)
    with powered(live, releases, work) as card:
        card.boot()
        for path, text in USER_FILES.items():
            put(card.root, path, text)
        scenario.earlier(card)
    with _recording(live, work) as (disk, log), powered(disk, releases, work) as card:
        card.boot()
        scenario.before(card)
        sh("sync", "-f", card.run / "data", card.run / "state")
        start = log.stat().st_size
        sh("cp", "--sparse=always", live, before)
        scenario.command(card)
        epochs = recorder.read_log(log, start)
    live.unlink()
    kept = {} if scenario.formats_data else USER_FILES
    log = Log(before, epochs)
    return Replay(
        log, releases, work, scenario.finish, scenario.goal, kept, scenario.formats_data, is_small=True
    )
