"""A seeded sample of the states that a power cut can leave. `ci/test crash` replays them all."""

import random
from pathlib import Path

import pytest

from abupdate.disk import mounts
from crash.replay import powered
from crash.scenarios import CASES, record
from crash.states import Log, State


@pytest.mark.parametrize(
    ("strategy", "name"),
    [case for case in CASES if case[0] == "snapshot" or case[1] in ("apply", "replace", "commit")],
)
def test_a_sample_of_crash_states(releases, tmp_path, strategy, name):
    replay = record(releases, tmp_path, strategy, name)
    states = list(replay.log.states(on_esp=8, elsewhere=3))
    for state in random.Random(name).sample(states, 3):
        print(state)
        replay.check(state)


@pytest.mark.strategy("snapshot")
def test_the_replay_notices_missing_flushes(releases, tmp_path, strategy):
    replay = record(releases, tmp_path, strategy, "apply")
    # As if nothing were flushed before the end.
    replay.log = Log(replay.log.before, [[write for epoch in replay.log.epochs for write in epoch]])
    with pytest.raises(AssertionError):
        for state in replay.log.partial_states(0, 20):
            replay.check(state)


@pytest.mark.strategy("snapshot")
def test_the_replay_notices_an_entry_that_is_written_early(releases, tmp_path, strategy):
    replay = record(releases, tmp_path, strategy, "apply")
    log = replay.log
    replay.check(State(len(log.parts)))
    early = [epoch for flushes, epoch in enumerate(log.parts) if log.touched(flushes) == {"esp"}]
    replay.log = Log(log.before, early + [epoch for epoch in log.parts if epoch not in early])
    with pytest.raises(AssertionError, match="mount-root"):
        replay.check(State(len(early)))


@pytest.mark.strategy("snapshot")
def test_the_replay_notices_an_old_release_on_migrated_data(releases, tmp_path, strategy):
    replay = record(releases, tmp_path, strategy, "restore")
    with powered(replay.log.before, replay.releases, tmp_path) as card:
        card.plug_in()
        with mounts.mounted(Path(f"{card.loop}p5"), tmp_path / "data", "noatime") as data:
            (data / "trials/2").rename(data / "forgotten")
    with pytest.raises(AssertionError, match="release 1 has met the data of release 2"):
        replay.check(State(0))
