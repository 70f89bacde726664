"""From any state that a device can reach, publishing a good release brings it there, with its data."""

import io
import multiprocessing
import os
import traceback
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stderr, redirect_stdout

import pytest

from abupdate.device.lifecycle import hooks, rehearsal
from abupdate.device.record import state, trust
from cards import enter_private_mounts
from life.story import live, plan

SEQUENCES = 300


def failure_of(strategy, seed):
    """The steps of a life that ends badly, with the cause."""
    enter_private_mounts()
    with redirect_stdout(steps := io.StringIO()), redirect_stderr(io.StringIO()):
        try:
            live(strategy, seed)
        except Exception:
            return f"live({strategy!r}, {seed}):\n{steps.getvalue()}{traceback.format_exc(-4)}"
    return ""


# Together they take most kinds of step.
@pytest.mark.parametrize(("strategy", "seed"), [("snapshot", 108), ("seed", 147), ("snapshot", 216)])
def test_a_life(strategy, seed):
    enter_private_mounts()
    live(strategy, seed)


@pytest.mark.full
@pytest.mark.minutes(30)
def test_many_lives(record_property):
    strategies = ["snapshot", "seed"] * (SEQUENCES // 2)
    with ProcessPoolExecutor(len(os.sched_getaffinity(0)) + 1, multiprocessing.get_context("fork")) as pool:
        results = []
        for seed, failure in enumerate(pool.map(failure_of, strategies, range(SEQUENCES))):
            print(seed, failure or "passed", flush=True)
            results.append(failure)
    failures = list(filter(None, results))
    record_property("summary", f"{len(results)} sequences of a device's life, {len(failures)} failed")
    assert not failures, "\n".join(failures)


def expect_found(monkeypatch, symptom, *steps):
    """By one of the lives that take these steps in this order, and that ends well without the fault."""

    def has_the_steps(seed):
        rest = iter(plan(seed))
        return all(step in rest for step in steps)

    lives = ((seed, failure_of("snapshot", seed)) for seed in filter(has_the_steps, range(0, SEQUENCES, 2)))
    seed, failure = next((life for life in lives if life[1]), (0, "no life has failed"))
    print(failure)
    assert symptom in failure
    monkeypatch.undo()
    live("snapshot", seed)
    return failure


@pytest.mark.full
def test_it_finds_a_downgrade_that_retires_the_newer_key(monkeypatch):
    monkeypatch.setattr(trust, "_may_retire", lambda device, deployment: True)
    failure = expect_found(monkeypatch, "it is stranded", "rotate_keys", "downgrade")
    assert "this device has retired" in failure or "trust" in failure


@pytest.mark.full
def test_it_finds_a_hook_that_cannot_run_and_holds_every_release_back(monkeypatch):
    def run_before(device, version, *, can_veto=True):
        for hook in hooks.find(device) * can_veto:
            hooks.call(hook, "before-stage", version)

    monkeypatch.setattr(hooks, "run_before", run_before)
    assert "hook" in expect_found(monkeypatch, "it is stranded", "add_hook").rpartition("last_check")[2]


@pytest.mark.full
def test_it_finds_a_trial_that_commits_without_a_rehearsal(monkeypatch):
    monkeypatch.setattr(rehearsal, "rehearse", lambda device, tick: None)
    expect_found(monkeypatch, "was committed, with", "ship_hook")


@pytest.mark.full
def test_it_finds_a_failed_read_that_wipes_the_state(monkeypatch):
    """With one attempt, no copy, and no second look before a save."""
    monkeypatch.setattr(state, "_PAUSES", (0,))
    monkeypatch.setattr(
        state, "_combine", lambda original, copy: original.state if original else state.State()
    )
    monkeypatch.setattr(state, "_merge", lambda base, ours, theirs: ours)
    expect_found(monkeypatch, "it has forgotten", "publish_broken", "fail_reads")
