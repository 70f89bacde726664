"""Fetching from servers, good and bad."""

from contextlib import closing

import pytest

from abupdate.errors import Error
from abupdate.release import keys, web
from abupdate.release.bundle import open_bundle
from abupdate.release.extract import extract
from abupdate.vm.server import FileServer, RangeHandler
from trees import bundle_of, noise, picture, put


@pytest.fixture(scope="module")
def work(tmp_path_factory, key):
    work = tmp_path_factory.mktemp("web")
    for n in range(30):
        put(work / "old", f"file{n:02}", noise(n, 200_000))
        put(work / "new", f"file{n:02}", noise(n + 100 * (n == 17), 200_000))
    bundle_of(work / "new", work / "new.abu", key)
    return work


@pytest.fixture
def waits(monkeypatch):
    waited = []
    monkeypatch.setattr(web.time, "sleep", waited.append)
    return waited


@pytest.fixture
def fetch(work, key, tmp_path):
    """Extracts through a server on which `answer` may handle a request. Gives the requests, and the bytes."""

    def run(answer=lambda handler, number: False, *, base=None, login=""):
        requests = []

        class Handler(RangeHandler):
            def do_GET(self):
                requests.append(self.headers)
                if not answer(self, len(requests)):
                    super().do_GET()

        with FileServer(Handler) as server:
            url = f"http://{login}127.0.0.1:{server.server_port}{server.offer(work / 'new.abu')}"
            with open_bundle(url, {keys.public_of(key)}) as bundle:
                extract(bundle, tmp_path / "out", base=base)
        assert picture(tmp_path / "out") == picture(work / "new")
        return requests, server.bytes_sent

    return run


def respond(handler, code, body=b"", **headers):
    handler.send_response(code)
    for name, value in headers.items():
        handler.send_header(name.replace("_", "-"), value)
    handler.end_headers()
    handler.wfile.write(body)
    return True


def test_a_whole_bundle_takes_few_requests(fetch):
    requests, _ = fetch()
    assert len(requests) <= 4


def test_only_lacking_blocks_are_fetched(fetch, work):
    _, sent = fetch(base=work / "old")
    assert 200_000 < sent < (work / "new.abu").stat().st_size / 2.5


@pytest.mark.parametrize("with_length", [True, False])
def test_one_plain_get_is_enough(fetch, work, with_length):
    def ignore_range(handler, number):
        del handler.headers["Range"]
        if not with_length:
            handler.send_response(200)
            handler.end_headers()
            handler.send_part(work / "new.abu", 0, 1 << 40)
        return not with_length

    requests, _ = fetch(ignore_range)
    assert len(requests) == 1


def test_a_dropped_link_resumes_where_it_was(fetch, work, waits):
    def drop(handler, number):
        send = handler.send_part
        handler.send_part = lambda file, start, end: send(file, start, min(end, start + 2_500_000))

    _, sent = fetch(drop)
    assert waits
    assert sent < 1.05 * (work / "new.abu").stat().st_size


def test_a_link_that_never_lasts_for_a_block_still_gets_there(fetch, waits):
    def drop(handler, number):
        send = handler.send_part
        handler.send_part = lambda file, start, end: send(file, start, min(end, start + 100_000))

    fetch(drop)
    assert set(waits) == {1}


def test_a_permanent_error_stops_at_once(fetch, waits):
    with pytest.raises(Error, match="HTTP 404"):
        fetch(lambda handler, number: respond(handler, 404))
    assert not waits


def test_a_passing_error_is_retried_when_the_server_says(fetch, waits):
    fetch(lambda handler, number: number == 1 and respond(handler, 503, Retry_After="42"))
    assert waits == [42]


def test_retries_end(fetch, waits):
    with pytest.raises(Error, match="HTTP 500"):
        fetch(lambda handler, number: respond(handler, 500))
    assert waits == [1, 2, 4, 8, 16]


def test_a_redirect_cannot_leave_the_web(fetch, waits):
    with pytest.raises(Error, match="redirects to FTP"):
        fetch(lambda handler, number: respond(handler, 302, Location="ftp://127.0.0.1/a.abu"))
    assert not waits


def test_an_error_page_is_named(fetch):
    with pytest.raises(Error, match="not a bundle: it looks like a web page"):
        fetch(lambda handler, number: respond(handler, 200, b"\n<!DOCTYPE html><h1>Please log in</h1>"))


def test_a_login_is_sent_but_does_not_follow_a_redirect(fetch):
    def redirect(handler, number):
        if handler.path == "/moved":
            handler.path = "/new.abu"
            return False
        return respond(handler, 302, Location="/moved")

    requests, _ = fetch(redirect, login="me:se%20cret@")
    assert [request["Authorization"] for request in requests[:2]] == ["Basic bWU6c2UgY3JldA==", None]


def test_secrets_in_a_url_are_not_shown(server):
    with (
        closing(
            web.WebSource(f"http://me:secret@127.0.0.1:{server.server_port}/a b.abu?token=secret")
        ) as source,
        pytest.raises(Error, match="404") as caught,
    ):
        source.read(0, 1)
    assert "secret" not in str(caught.value)
