"""`abupdate vm --reports`: what the guest's server takes, and what it refuses."""

import os
import socket
from http.client import HTTPConnection

import pytest

from abupdate.net import put
from abupdate.net.settings import HttpSettings
from abupdate.release import report
from abupdate.signing import keys
from abupdate.vm.server import MAX_UPLOAD, MAX_UPLOADS

REPORT, ANSWER = "a" * 32 + ".report", "a" * 32 + ".0123456789abcdef.answer"


@pytest.fixture
def inbox(server, tmp_path):
    (folder := tmp_path / "inbox").mkdir()
    assert server.collect(folder) == "/reports"
    return folder


def status(server, method, path, body=None, headers=None):
    connection = HTTPConnection("127.0.0.1", server.server_port, timeout=10)
    try:
        connection.request(method, path, body, headers or {})
        return connection.getresponse().status
    finally:
        connection.close()


def raw(server, request):
    with socket.create_connection(("127.0.0.1", server.server_port), timeout=10) as connection:
        connection.sendall(request.encode())
        connection.shutdown(socket.SHUT_WR)
        with connection.makefile("rb") as answer:
            return answer.read().decode()


def test_fleet_shows_the_last_report_that_a_device_has_put(server, inbox, key, cli, tmp_path):
    url = f"http://127.0.0.1:{server.server_port}/reports/{report.name_for(keys.public_of(key))}"
    for counter, version in enumerate(["1.0", "1.1"], 1):
        release = report.Release(version, "0" * report.ID_DIGITS)
        sent = report.Report(
            counter=counter, device_id="shop-1", compatible="app", running=release, default=release
        )
        put.put(url, report.encode(sent, key), HttpSettings())
    environment = {**os.environ, "XDG_CACHE_HOME": str(tmp_path / "cache")}
    shown = cli("fleet", "shop-1", "--reports", inbox, env=environment).stdout
    assert "1.1" in shown and "1.0" not in shown


def test_an_answer_of_the_largest_size_is_stored_privately_and_not_served(server, inbox):
    assert status(server, "PUT", f"/reports/{ANSWER}", data := os.urandom(MAX_UPLOAD)) == 201
    assert [(path.name, path.read_bytes(), path.stat().st_mode & 0o777) for path in inbox.iterdir()] == [
        (ANSWER, data, 0o600)
    ]
    assert status(server, "GET", f"/reports/{ANSWER}") == 404


@pytest.mark.parametrize(
    "path",
    [
        "/reports/",
        "/reports/notes.txt",
        f"/{REPORT}",
        f"/reports/../{REPORT}",
        f"/reports/..%2F{REPORT}",
        f"/reports/below/{REPORT}",
        f"/reports/{REPORT}.sh",
    ],
)
def test_other_names_are_refused(server, inbox, tmp_path, path):
    assert status(server, "PUT", path, b"x") == 403
    assert list(tmp_path.rglob("*")) == [inbox]


def test_nothing_is_taken_unless_a_folder_is_named(server):
    assert status(server, "PUT", f"/reports/{REPORT}", b"x") == 403


@pytest.mark.parametrize(
    ("header", "refusal"),
    [
        (f"Content-Length: {MAX_UPLOAD + 1}", 413),
        ("Content-Length: 100", 400),
        ("Content-Length: -1", 411),
        ("Transfer-Encoding: chunked", 411),
    ],
)
def test_an_upload_that_is_too_large_or_cut_short_leaves_the_last_one(server, inbox, header, refusal):
    (inbox / REPORT).write_text("last")
    assert raw(server, f"PUT /reports/{REPORT} HTTP/1.1\r\n{header}\r\n\r\nnew").split()[1] == str(refusal)
    assert [path.read_text() for path in inbox.iterdir()] == ["last"]


def test_a_link_in_the_folder_is_not_followed(server, inbox, tmp_path):
    (other := tmp_path / "other").write_text("mine")
    (inbox / REPORT).symlink_to(other)
    assert status(server, "PUT", f"/reports/{REPORT}", b"x") == 409
    assert other.read_text() == "mine"


def test_a_guest_cannot_fill_the_disk_with_names(server, inbox):
    numbers = [*range(MAX_UPLOADS + 1), 0]
    answers = [status(server, "PUT", f"/reports/{number:032x}.report", b"x") for number in numbers]
    assert answers == [201] * MAX_UPLOADS + [507, 201]
    assert len(list(inbox.iterdir())) == MAX_UPLOADS


def test_head_says_whether_a_file_waits_beside_the_channel(server, inbox):
    (inbox / "waiting").write_text("content")
    folder = server.offer(inbox)
    assert raw(server, f"HEAD {folder}/waiting HTTP/1.1\r\n\r\n").endswith("Content-Length: 7\r\n\r\n")
    assert status(server, "HEAD", f"{folder}/absent") == 404


@pytest.mark.parametrize(
    ("options", "error"),
    [
        (["--reports", "file"], "file cannot be the folder for reports"),
        (["--reports", "s3://bucket/reports"], "cannot be the folder for reports"),
        (["--reports", "site/reports", "--channel", "site/stable"], "from which devices take their updates"),
        (["--reports", "reports", "--board", "raspi3b"], "raspi3b has no network"),
    ],
)
def test_vm_refuses_before_it_makes_anything(cli, tmp_path, options, error):
    (tmp_path / "site").mkdir()
    (tmp_path / "file").touch()
    assert error in cli("vm", "app.img", *options, cwd=tmp_path, status=1).stderr
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["file", "site"]
