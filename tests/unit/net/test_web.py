"""Fetching from servers, good and bad."""

import gzip
import threading
import time
from contextlib import closing, suppress

import pytest

from abupdate import log
from abupdate.errors import Code, Error
from abupdate.net import client, web
from abupdate.net.settings import HttpSettings
from abupdate.release.bundle import open_bundle
from abupdate.release.extract import extract
from abupdate.signing import keys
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
    monkeypatch.setattr(client.time, "sleep", waited.append)
    return waited


@pytest.fixture
def fetch(work, key, tmp_path):
    """Extracts through a server on which `answer` may handle a request. Gives the requests, and the bytes."""

    def run(answer=lambda handler, number: False, *, base=None, login="", link=None):
        requests = []

        class Handler(RangeHandler):
            def do_GET(self):
                requests.append(self.headers)
                if not answer(self, len(requests)):
                    super().do_GET()

        with FileServer(Handler) as server:
            url = f"http://{login}127.0.0.1:{server.server_port}{server.offer(work / 'new.abu')}"
            with open_bundle(url, {keys.public_of(key)}, link) as bundle:
                extract(bundle, tmp_path / "out", base=base)
        assert picture(tmp_path / "out") == picture(work / "new")
        return requests, server.bytes_sent

    return run


def respond(handler, code, body=b"", **headers):
    handler.send_response(code)
    for name, value in headers.items():
        handler.send_header(name.replace("_", "-"), value)
    handler.end_headers()
    with suppress(ConnectionError):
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


@pytest.mark.parametrize("status", [408, 429, 501, 520, 522])
def test_a_cdn_s_own_errors_are_retried(fetch, waits, status):
    fetch(lambda handler, number: number == 2 and respond(handler, status))
    assert waits == [1]


@pytest.mark.parametrize("first_end", [0, 100, 2_500_000])
def test_a_link_that_drops_in_an_answer_without_a_length_is_retried(fetch, work, waits, first_end):
    whole = (work / "new.abu").read_bytes()
    requests, _ = fetch(
        lambda handler, number: respond(handler, 200, whole[:first_end] if number == 1 else whole)
    )
    assert (len(requests), waits) == (2, [1])


def test_a_file_that_always_ends_early_is_called_damaged(fetch, work, waits):
    with pytest.raises(Error, match="cut short") as caught:
        fetch(lambda handler, number: respond(handler, 200, (work / "new.abu").read_bytes()[:2_500_000]))
    assert (caught.value.code, waits) == (Code.BAD_BUNDLE, [1])


def test_a_document_without_a_length_is_not_taken_half(waits):
    bodies = iter([b"who", b"whole", b"whole"])

    class Dropping(RangeHandler):
        def do_GET(self):
            respond(self, 200, next(bodies))

    with FileServer(Dropping) as server:
        reply = client.Client(f"http://127.0.0.1:{server.server_port}/a", HttpSettings()).ask({}, most=100)
    assert (reply.body, waits) == (b"whole", [])


def test_a_range_under_status_200_is_a_range(fetch, work):
    def always_200(handler, number):
        send = handler.send_response
        handler.send_response = lambda status: send(200)

    _, sent = fetch(always_200, base=work / "old")
    assert sent < (work / "new.abu").stat().st_size / 2.5


def test_forced_compression_is_named(fetch, work, waits):
    def compress(handler, number):
        assert handler.headers["Accept-Encoding"] == "identity"
        body = gzip.compress((work / "new.abu").read_bytes()[:10_000])
        return respond(handler, 200, body, Content_Encoding="gzip", Content_Length=str(len(body)))

    with pytest.raises(Error, match="Content-Encoding: gzip") as caught:
        fetch(compress)
    assert (caught.value.code, waits) == (Code.BAD_ANSWER, [])


def test_debug_shows_each_request_and_no_secret(fetch, waits, monkeypatch, capsys):
    def detour(handler, number):
        if number == 1:
            return respond(handler, 302, Location="/moved?key=secret")
        return number == 2 and respond(handler, 503)

    monkeypatch.setattr(log, "debugging", True)
    requests, _ = fetch(detour, login="me:secret@", link=HttpSettings(authorization="Bearer secret"))
    said = capsys.readouterr().err
    assert said.count("debug: request: GET http://127.0.0.1:") == said.count("answer: HTTP") == len(requests)
    assert all(part in said for part in ("/moved bytes=0-", "HTTP 302", "HTTP 503", "HTTP 206"))
    assert "secret" not in said


def test_retries_end(fetch, waits):
    with pytest.raises(Error, match="HTTP 500"):
        fetch(lambda handler, number: respond(handler, 500))
    assert waits == [1, 2, 4, 8, 16]


def test_a_redirect_cannot_leave_the_web(fetch, waits):
    with pytest.raises(Error, match="redirects away from HTTP"):
        fetch(lambda handler, number: respond(handler, 302, Location="ftp://127.0.0.1/a.abu"))
    assert not waits


def test_an_error_page_is_named(fetch):
    with pytest.raises(Error, match="not a bundle: it looks like a web page"):
        fetch(lambda handler, number: respond(handler, 200, b"\n<!DOCTYPE html><h1>Please log in</h1>"))


@pytest.mark.parametrize(
    ("options", "sent"),
    [
        ({"login": "me:se%20cret@"}, "Basic bWU6c2UgY3JldA=="),
        ({"link": HttpSettings(authorization="Bearer secret")}, "Bearer secret"),
    ],
)
def test_credentials_stay_with_their_server(fetch, work, options, sent):
    elsewhere = []

    class Store(RangeHandler):
        def do_GET(self):
            elsewhere.append(self.headers["Authorization"])
            super().do_GET()

    def redirect(handler, number):
        return respond(handler, 302, Location=url if handler.path == "/moved" else "/moved")

    with FileServer(Store) as store:
        url = f"http://127.0.0.1:{store.server_port}{store.offer(work / 'new.abu')}"
        requests, _ = fetch(redirect, **options)
    assert ({request["Authorization"] for request in requests}, set(elsewhere)) == ({sent}, {None})


def test_redirects_end(fetch):
    with pytest.raises(Error, match="in circles"):
        fetch(lambda handler, number: respond(handler, 302, Location=f"/{number}"))


def for_ever(start, piece, pause=0):
    """Answers with `start`, and then with `piece` until the client hangs up."""

    def answer(handler, number):
        with suppress(OSError):
            handler.wfile.write(start)
            while True:
                handler.wfile.write(piece)
                if not piece and not handler.rfile.read(1):
                    break
                threading.Event().wait(pause)
        return True

    return answer


OK = b"HTTP/1.1 200 OK\r\n"
CHUNKED = OK + b"Transfer-Encoding: chunked\r\n\r\n"


@pytest.mark.parametrize(
    "answer",
    [
        for_ever(b"", b""),
        for_ever(OK + b"\r\nabc", b""),
        for_ever(OK + b"Slow: ", b"a", 0.05),
        for_ever(OK + b"\r\n", b"a", 0.05),
    ],
    ids=["silent", "stalls", "trickles headers", "trickles"],
)
def test_a_slow_server_times_out(fetch, waits, answer):
    start = time.monotonic()
    with pytest.raises(Error, match=r"too slow|timed out"):
        fetch(answer, link=HttpSettings(timeout=0.3))
    assert [wait for wait in waits if wait] == [1, 2, 4, 8, 16]
    assert time.monotonic() - start < 30


@pytest.mark.parametrize(
    "answer",
    [
        for_ever(OK + b"\r\n", bytes(4096)),
        for_ever(OK, b"A: b\r\n"),
        for_ever(OK + b"A: ", b"b" * 4096),
        for_ever(b"", b"HTTP/1.1 100 Continue\r\n\r\n" * 100),
        for_ever(CHUNKED + b"0\r\n", b"A: b\r\n" * 100),
        for_ever(CHUNKED, b"1;" + b"a" * 4096 + b"\r\na\r\n"),
        for_ever(b"HTTP/1.1 404 No\r\n\r\n", bytes(4096)),
    ],
    ids=["body", "headers", "header", "continue", "trailers", "chunks", "error page"],
)
def test_an_endless_reply_is_cut_off(fetch, waits, answer):
    link = HttpSettings(patient=False)
    with pytest.raises(Error, match=r"not a bundle|not proper HTTP|404"):
        fetch(answer, link=link)
    assert link.spent < 1 << 20


def test_what_follows_a_bundle_is_not_read(fetch, work):
    link = HttpSettings()
    fetch(for_ever(OK + b"\r\n" + (work / "new.abu").read_bytes(), bytes(4096)), link=link)
    assert link.spent < (work / "new.abu").stat().st_size + (1 << 16)


def test_an_endless_document_is_cut_off():
    class Endless(RangeHandler):
        def do_GET(self):
            for_ever(OK + b"\r\n", bytes(4096))(self, 0)

    with FileServer(Endless) as server, pytest.raises(Error, match="larger than 100"):
        client.Client(f"http://127.0.0.1:{server.server_port}/a", HttpSettings()).ask({}, most=100_000)


def test_the_rate_limit_holds(fetch, work):
    link, start = HttpSettings(rate=3_000_000), time.monotonic()
    fetch(link=link)
    assert link.spent > (work / "new.abu").stat().st_size
    assert link.spent / (time.monotonic() - start) < 3_000_000 * 1.05


def test_a_download_that_cannot_fit_the_limit_is_not_begun(fetch):
    link = HttpSettings(limit=3_000_000)
    with pytest.raises(Error, match="download limit"):
        fetch(link=link)
    assert link.spent < 100_000


def test_the_download_limit_holds_when_a_server_wastes_bytes(fetch, work, waits):
    def start_over(handler, number):
        del handler.headers["Range"]
        send = handler.send_part
        handler.send_part = lambda file, start, end: send(file, 0, number * 1_000_000)

    link = HttpSettings(limit=8_000_000)
    with pytest.raises(Error, match="download limit"):
        fetch(start_over, link=link)
    assert 6_000_000 < link.spent <= 8_000_000


def test_the_server_s_own_words_are_not_repeated(fetch):
    def echo(handler, number):
        handler.send_error(403, handler.headers["Authorization"])
        return True

    with pytest.raises(Error, match="HTTP 403") as caught:
        fetch(echo, link=HttpSettings(authorization="Bearer secret"))
    assert "secret" not in f"{caught.value} {caught.value.hint}"


def test_secrets_in_a_url_are_not_shown(server):
    with (
        closing(
            web.WebSource(
                f"http://me:secret@127.0.0.1:{server.server_port}/a b.abu?token=secret", HttpSettings()
            )
        ) as source,
        pytest.raises(Error, match="404") as caught,
    ):
        source.read(0, 1)
    assert "secret" not in str(caught.value)
