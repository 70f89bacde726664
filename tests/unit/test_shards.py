"""The shards of `ci/test full` run everything, and nothing twice."""

import json
import re
import shutil
import subprocess
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from released import CHECKOUT, TODAY
from shards import Shard
from trees import put

# In place of ci/setup.sh: each program only prints its name and its arguments.
SETUP = """
set -euo pipefail
checkout=$(dirname "$0")/.. cache=cache venv=. python=bin/python PYTHONPATH=
need_root() { :; }
install_packages() { :; }
in_tools() { echo "$@"; }
"""


@pytest.fixture
def ci_test(tmp_path):
    put(tmp_path, "ci/setup.sh", SETUP)
    for name in ("python", "ruff", "mypy"):
        put(tmp_path, f"bin/{name}", f'#!/bin/sh\necho {name} "$@"\n', 0o755)
    script = shutil.copy(CHECKOUT / "ci/test", tmp_path / "ci")
    return lambda *arguments: subprocess.run([script, *arguments], capture_output=True, text=True)


def work_of(run):
    """The linters, tests and crash scenarios that a run of ci/test asked for."""
    assert run.returncode == 0, run.stderr
    work = Counter()
    for line in run.stdout.splitlines():
        # This Python has no xdist, whose options change only where a test runs.
        program, *arguments = re.sub(r" --(numprocesses|dist|maxschedchunk) \S+| --verbose", "", line).split()
        if not program.startswith("python"):
            work[line] += 1
        elif arguments[1] in ("pytest", "crash"):
            brief = ["--quiet"] if arguments[1] == "pytest" else []
            listed = TODAY.python(*arguments, "--collect-only", *brief, cwd=CHECKOUT).stdout
            work.update(name for name in listed.splitlines() if "::" in name)
    return work


def test_the_shards_together_run_everything_once(ci_test):
    first, second = (work_of(ci_test("full", "--shard", f"{number}/2")) for number in (1, 2))
    tests = TODAY.python("-m", "pytest", "--collect-only", "--quiet", cwd=CHECKOUT).stdout
    scenarios = TODAY.python("-m", "crash", "--collect-only").stdout
    everything = work_of(ci_test("lint")) + Counter(re.findall(".*::.*", tests + scenarios))
    assert first + second == everything
    assert set(everything.values()) == {1}
    for kind in ("tests/unit/", "tests/disk/", "tests/vm/", "tests/cold/", "seed::"):
        assert all(any(name.startswith(kind) for name in work) for work in (first, second)), kind


@given(st.dictionaries(st.text(max_size=3), st.integers(1, 20)), st.integers(1, 20))
def test_any_number_of_shards_divides_any_tests_evenly(costs, total):
    shares = [Shard(number, total).share(costs) for number in range(1, total + 1)]
    assert sorted(name for share in shares for name in share) == sorted(costs)
    loads = [sum(costs[name] for name in share) for share in shares]
    assert max(loads) - min(loads) <= max(costs.values(), default=0)
    assert Shard(1, total).share(dict(reversed(costs.items()))) == shares[0]


def test_a_shard_with_none_of_a_tiers_tests_passes():
    assert "deselected" in TODAY.python("-m", "pytest", __file__, "--shard=99/99", cwd=CHECKOUT).stdout
    assert TODAY.python("-m", "crash", "--shard=99/99").stdout == "0 crash states, 0 failed\n"


@pytest.mark.parametrize("shard", ["0/4", "5/4", "1/0", "2", "-1/4", "a/b", "1/2/3", "1/2 -x", ""])
def test_a_bad_shard_is_refused_before_anything_runs(ci_test, shard):
    run = ci_test("full", "--shard", *shard.split())
    assert (run.returncode, run.stdout) == (2, "")
    assert "--shard takes K/N, with K from 1 to N" in run.stderr


def test_a_single_tier_refuses_one_too():
    assert "K from 1 to N" in TODAY.python("-m", "pytest", "--shard=5/4", cwd=CHECKOUT, status=4).stderr


def test_the_workflow_has_every_shard():
    """It passes the number of its jobs as N."""
    workflow = (CHECKOUT / ".github/workflows/test.yml").read_text()
    numbers = json.loads(re.search(r"shard: (\[.*\])", workflow)[1])
    assert numbers == list(range(1, len(numbers) + 1))
    assert "ci/test full --shard ${{ matrix.shard }}/${{ strategy.job-total }}" in workflow
