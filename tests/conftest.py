import signal
import subprocess
import sys
from functools import cache

import pytest
from hypothesis import HealthCheck, settings

import shards
from abupdate.signing import keys
from abupdate.vm.server import FileServer
from released import RELEASES, check_out

# Seeded, so that a failure can be repeated.
settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--shard", type=shards.parse, metavar="K/N", help="run only the Kth of N parts")


def pytest_collection_modifyitems(config, items):
    if shard := config.getoption("--shard"):
        mine = shard.share({item.nodeid: shards.minutes(item) for item in items})
        config.hook.pytest_deselected(items=[item for item in items if item.nodeid not in mine])
        items[:] = [item for item in items if item.nodeid in mine]


def pytest_sessionfinish(session, exitstatus):
    # There may be more shards than a tier has tests.
    if session.config.getoption("--shard") and exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED:
        session.exitstatus = pytest.ExitCode.OK


def pytest_terminal_summary(terminalreporter):
    for report in (*terminalreporter.getreports("passed"), *terminalreporter.getreports("failed")):
        if summary := dict(report.user_properties).get("summary"):
            terminalreporter.write_line(summary)


def pytest_generate_tests(metafunc):
    """A test runs for both strategies, unless it is marked with the one that it is about.

    The mark's `full` names a strategy that only `ci/test full` runs it for.
    """
    own = (mark.args[0] for mark in metafunc.definition.iter_markers("parametrize"))
    if "strategy" in metafunc.fixturenames and not any("strategy" in names for names in own):
        mark = metafunc.definition.get_closest_marker("strategy")
        names = list(mark.args) if mark else ["snapshot", "seed"]
        if mark and "full" in mark.kwargs:
            names.append(pytest.param(mark.kwargs["full"], marks=pytest.mark.full))
        metafunc.parametrize("strategy", names)


@pytest.fixture(scope="session")
def key_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("keys") / "signing.key"
    keys.generate(path)
    return path


@pytest.fixture(scope="session")
def key(key_file):
    return keys.load_private(key_file)


@pytest.fixture(scope="session")
def checkout_of(tmp_path_factory):
    return cache(lambda name: check_out(name, tmp_path_factory.mktemp("released")))


@pytest.fixture(params=RELEASES)
def released(request, checkout_of):
    """Each earlier release of abupdate: devices and stored data are served for good."""
    return checkout_of(request.param)


@pytest.fixture
def server():
    with FileServer() as running:
        yield running


@pytest.fixture(scope="session")
def cli():
    """Runs the command line as a user would, and checks what holds for every run."""

    def run(*arguments, status=0, **options):
        command = [sys.executable, "-m", "abupdate", *map(str, arguments)]
        # In a session of its own, the low priority of `apply` does not starve it beside the other tests.
        options["start_new_session"] = True
        result = subprocess.run(command, capture_output=True, text=True, timeout=600, **options)
        assert "Traceback" not in result.stderr, result.stderr
        assert result.returncode == status, result.stderr
        if status == 1:
            error = result.stderr[result.stderr.index("abupdate: ") :]
            assert len(error.splitlines()) <= 2, error
        return result

    return run


@pytest.fixture(autouse=True)
def _signal_mask():
    """Whoever asks for a reboot blocks SIGTERM for good, and later tests' processes would inherit that."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    yield
    signal.pthread_sigmask(signal.SIG_SETMASK, before)
