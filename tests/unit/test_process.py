"""Running other programs."""

import os
import signal
import subprocess
import sys
import time

import pytest

from abupdate import locking, process, shield
from abupdate.errors import Error

# Stands for a program that must not be interrupted. It ends when the test lets it.
WAITER = "touch started; until [ -e go ]; do sleep 0.02; done; echo said; touch ended"
CALLER = """
import os, sys
from abupdate import locking, shield
locking.acquire(fd := os.open(".", os.O_RDONLY), timeout=0)
shield.run("timeout", "60", "sh", "-c", sys.argv[1], timeout=60, holding=[fd])
"""


def wait_for(path):
    deadline = time.monotonic() + 30
    while not path.exists():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_a_time_limit_holds_within_its_block():
    with process.time_limit(0.05):
        with pytest.raises(Error, match=r"sleep did not finish within 0\.05 s"):
            process.run("sleep", "60")
        assert process.run("sleep", "0.1", timeout=60).returncode == 0
    assert process.run("sleep", "0.1").returncode == 0


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_a_shielded_program_outlives_its_caller_and_keeps_the_lock(tmp_path, number):
    command = [sys.executable, "-c", CALLER, WAITER]
    with subprocess.Popen(command, cwd=tmp_path, start_new_session=True, stderr=subprocess.DEVNULL) as caller:
        wait_for(tmp_path / "started")
        os.killpg(caller.pid, number)
        folder = os.open(tmp_path, os.O_RDONLY)
        assert not locking.acquire(folder, timeout=0.2)
        (tmp_path / "go").touch()
        assert locking.acquire(folder, timeout=30)
        os.close(folder)
    assert (tmp_path / "ended").exists()


def test_a_shielded_program_is_not_killed_at_its_timeout(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(Error, match="did not finish"):
        shield.run("timeout", "60", "sh", "-c", WAITER, timeout=0.05)
    (tmp_path / "go").touch()
    wait_for(tmp_path / "ended")
    with pytest.raises(Error, match=r"ls failed: .*missing"):
        shield.run("ls", "missing", timeout=30)
