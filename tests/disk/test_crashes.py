"""A seeded sample of the states that a power cut can leave. `ci/test crash` replays them all."""

import random

import pytest

from crash.replay import SCENARIOS, Recording


@pytest.mark.parametrize("name", SCENARIOS)
def test_a_sample_of_crash_states(releases, tmp_path, strategy, name):
    recording = Recording(releases, tmp_path, strategy, name)
    states = list(recording.states(4))
    for state in random.Random(name).sample(states, min(8, len(states))):
        print(state)
        recording.check(state)


@pytest.mark.strategy("snapshot")
def test_the_replay_notices_missing_flushes(releases, tmp_path, strategy):
    recording = Recording(releases, tmp_path, strategy, "apply")
    # As if nothing were flushed before the end.
    recording.epochs = [[write for epoch in recording.epochs for write in epoch]]
    with pytest.raises(AssertionError):
        for state in recording.states(20):
            recording.check(state)


@pytest.mark.strategy("snapshot")
def test_the_replay_notices_an_entry_that_is_written_early(releases, tmp_path, strategy):
    recording = Recording(releases, tmp_path, strategy, "apply")
    recording.check((len(recording.epochs), None))
    early = [epoch for epoch in recording.epochs if recording.on_esp(epoch[0][0])]
    recording.epochs = early + [epoch for epoch in recording.epochs if epoch not in early]
    with pytest.raises(AssertionError, match="mount-root"):
        recording.check((len(early), None))
