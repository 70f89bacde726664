"""What `--debug` shows, and what goes to the journal."""

import json
import socket
import subprocess
import sys

import pytest

from abupdate import log, process
from abupdate.boot.deployment import Deployment
from abupdate.device.record import history
from abupdate.device.record.state import State
from trees import put


def run(*arguments, **options):
    command = [sys.executable, "-m", "abupdate", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, **options)


@pytest.mark.parametrize("place", [0, 2])
def test_a_failure_shows_its_request_and_its_causes_and_no_secret(server, place):
    url = f"http://me:hunter2@127.0.0.1:{server.server_port}/missing.abu?signature=s3cret"
    arguments = ["info", url, "--json"]
    arguments.insert(place, "--debug")
    result = run(*arguments)
    assert json.loads(result.stdout)["code"] == "refused"
    debug = [line for line in result.stderr.splitlines() if line.startswith("debug: ")]
    assert any("GET" in line and "missing.abu" in line for line in debug)
    assert any(line.startswith("debug: failure: Refused") for line in debug)
    assert not [word for word in ("hunter2", "s3cret", "bWU6") if word in result.stderr + result.stdout]


def test_a_signing_command_is_shown_without_its_pin_and_with_the_cause(tmp_path):
    result = run("sign", put(tmp_path, "a.abu", ""), "--key", "exec:/missing/signer --pin 4711", "--debug")
    assert "debug: running /missing/signer ... public" in result.stderr
    assert "debug: caused by: FileNotFoundError" in result.stderr
    assert "4711" not in result.stderr


def test_programs_and_ignored_failures_are_shown_only_on_request(monkeypatch, capsys, key_file):
    def work():
        process.run("echo", "two words")
        process.run("cat", stdin=b"hunter2", secret=True)
        process.run("cat", key_file)
        with log.ignoring("a check"):
            key_file.with_name("missing").read_bytes()
        return capsys.readouterr().err

    assert work() == ""
    monkeypatch.setattr(log, "debugging", True)
    shown = work()
    assert "debug: running echo 'two words'\ndebug:   two words\ndebug:   exit status 0\n" in shown
    assert "ignored a failure in a check" in shown
    assert "hunter2" not in shown
    assert key_file.read_text().splitlines()[1] not in shown


def test_a_transition_goes_to_the_journal_and_its_reason_cannot_add_a_field(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # a socket's path has to be short
    monkeypatch.setattr(log, "_journal", None)
    path = put(tmp_path, "run/systemd/journal/x", "").with_name("socket").relative_to(tmp_path)
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as journal:
        journal.bind(str(path))
        log.use_journal(path.parents[-1])
        history.record(State(), history.Event.FAILED, Deployment(5, "box", "2", "ab", "system"), "a\nB=c")
        fields = dict(line.split("=", 1) for line in journal.recv(4096).decode().splitlines())
    assert fields == {
        "MESSAGE": "Release 2: failed: a\\nB=c",
        "PRIORITY": "5",
        "SYSLOG_IDENTIFIER": "abupdate",
        "ABUPDATE_EVENT": "failed",
        "ABUPDATE_VERSION": "2",
        "ABUPDATE_ID": "ab",
        "ABUPDATE_DEPLOYMENT": "5",
    }
