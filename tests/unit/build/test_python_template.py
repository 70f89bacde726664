"""Who may act through the Python template's page."""

import asyncio
import runpy
import socket
import time

import pytest

from abupdate.build import starter


@pytest.fixture
def access(tmp_path):
    starter.write_project(tmp_path / "app", "python")
    assert "\napp.add_middleware(access.Guard)\n" in (tmp_path / "app/app/main.py").read_text()
    return runpy.run_path(tmp_path / "app/app/access.py")


async def app(scope, receive, send):
    await send({"status": 200})


async def request(guard, method="POST", password=None, **headers):
    """Gives the status."""
    headers = {"host": "192.0.2.7:8080", **headers}
    headers |= {} if password is None else {"authorization": f"Bearer {password}"}
    encoded = [(name.encode(), value.encode()) for name, value in headers.items()]
    sent = asyncio.Queue()
    await guard({"type": "http", "method": method, "headers": encoded}, None, sent.put)
    return sent.get_nowait()["status"]


def status(*arguments, **options):
    return asyncio.run(request(*arguments, **options))


def test_each_device_makes_its_own_password_and_acting_needs_it(access, tmp_path):
    guard, _ = (access["Guard"](app, tmp_path / name) for name in ("one", "other"))
    own, others = ((tmp_path / name).read_text().strip() for name in ("one", "other"))
    assert (tmp_path / "one").stat().st_mode & 0o777 == 0o600
    assert [status(guard, method) for method in ("GET", "POST", "PUT", "DELETE")] == [200, 401, 401, 401]
    assert (status(guard, password=own), status(guard, password=others)) == (200, 401)
    assert status(access["Guard"](app, tmp_path / "one"), password=own) == 200


def test_a_provisioned_password_wins(access, tmp_path):
    (tmp_path / "password").write_text("größe 100%\r\n", encoding="utf-8")
    assert status(access["Guard"](app, tmp_path / "password"), password="größe 100%") == 200


@pytest.mark.parametrize("name", ["empty", "no-folder/password"])
def test_without_a_password_the_app_runs_and_nobody_acts(access, tmp_path, name):
    (tmp_path / "empty").write_text("\n")
    guard = access["Guard"](app, tmp_path / name)
    assert (status(guard, "GET"), status(guard), status(guard, password="")) == (200, 503, 503)


def test_guesses_take_turns(access, tmp_path):
    async def guess():
        guard = access["Guard"](app, tmp_path / "password")
        return await asyncio.gather(*(request(guard, password=number) for number in range(2)))

    start = time.monotonic()
    assert asyncio.run(guess()) == [401, 401]
    assert time.monotonic() - start > 1.9


def test_a_foreign_host_or_origin_is_refused_even_with_the_password(access, tmp_path, monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: "Pole-7")
    (tmp_path / "password").write_text("right")
    guard = access["Guard"](app, tmp_path / "password")
    for host in ("127.0.0.1:8080", "[fe80::1]:8080", "localhost", "pole-7:8080", "POLE-7.local.:8080"):
        assert status(guard, password="right", host=host, origin=f"http://{host}") == 200
    for host in ("example.com", "pole-7.example.com", "127.0.0.1.example.com", "example.com@pole-7", ""):
        assert status(guard, password="right", host=host) == status(guard, "GET", host=host) == 421
    for origin in ("http://example.com", "http://192.0.2.7:8081", "null", ""):
        assert status(guard, password="right", origin=origin) == 403
    access["HOSTS"].add("pole-7.example.com")
    assert status(guard, password="right", host="pole-7.example.com") == 200
