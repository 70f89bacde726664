"""From any state that a device can reach, publishing a good release brings it there, with its data."""

import io
import multiprocessing
import os
import traceback
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stderr, redirect_stdout

import pytest

from abupdate.device.record import trust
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


@pytest.mark.parametrize("seed", range(2))
def test_a_life(strategy, seed):
    enter_private_mounts()
    live(strategy, seed + 1000 * (strategy == "seed"))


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


@pytest.mark.full
def test_it_finds_a_downgrade_that_retires_the_newer_key(monkeypatch):
    def has_the_steps(steps):
        return "rotate_keys" in steps and "downgrade" in steps[steps.index("rotate_keys") :]

    monkeypatch.setattr(trust, "_is_newest", lambda device, version: True)
    seeds = (seed for seed in range(0, SEQUENCES, 2) if has_the_steps(plan(seed)))
    failure = next(filter(None, (failure_of("snapshot", seed) for seed in seeds)), "")
    assert "it is stranded" in failure
    assert "this device has retired" in failure or "trust" in failure
