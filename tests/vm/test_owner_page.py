"""The Python template's page in the real Chromium, with its own server and the real API of a card.

It needs no machine. Only systemd is played.
"""

import os
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress
from functools import cache as remember
from pathlib import Path

import pytest

from abupdate.api import server
from abupdate.build import starter
from abupdate.host import cache
from abupdate.release.request import Tunnel
from abupdate.service import tunnel
from abupdate.sources import network
from apis import Api, wait_until
from cards import Card, enter_private_mounts, in_memory, sh
from live_cards import BROKEN, LiveReleases
from played import PlayedSystemd
from sites import Site, free_port
from trees import noise, put
from vm.browser import browser

APP = Path(starter.__file__).with_name("files") / "python/app"
NOTES = "New:\n- Temperatures in °C or °F.\n- The app starts sooner."
ODD_NOTES = f"Sooner, in °C.\n<img src=x onerror=alert(1)> {{visits}}\nhttps://example.com/{'long' * 12}"
MORE = {3: {"usr/bin/tool": noise("tool", 300_000)}, 4: BROKEN}
# The app finds the sockets and its password where a device has them.
START = """
mount -t tmpfs tmpfs /run && mkdir -p /run/abupdate-api /run/abupdate/state
ln -s "$1/act" /run/abupdate-api/act.sock && ln -s "$1" /run/abupdate/state/app
exec "$2" -m gunicorn --no-control-socket -D --pid "$1/pid" --error-logfile "$1/log" --bind "$3" main:app
"""


@remember
def libraries():
    folder = cache.folder("template-libraries") / cache.key((pins := APP / "requirements.txt").read_text())
    with cache.locked("template-libraries"):
        if not (folder / "complete").exists():
            sh(
                sys.executable,
                "-m",
                "pip",
                "install",
                "--no-deps",
                "--upgrade",
                "--target",
                folder,
                "-r",
                pins,
            )
            (folder / "complete").touch()
    return folder


def files_of(number):
    files = {f"opt/app/{path.name}": path.read_text() for path in APP.iterdir() if path.is_file()}
    files["opt/app/main.py"] = files["opt/app/main.py"].replace("Hello", f"Hello from {number}")
    return files | MORE.get(number, {})


class Box(PlayedSystemd):
    """A card with its app. The API's processes have copies of this, so all that changes is in files."""

    def __init__(self, card, folder):
        super().__init__(card)
        self.card, self.folder, self.port, self.units = card, folder, free_port(), ["app.service"]
        self.url, self.api, self._libraries = f"http://127.0.0.1:{self.port}/", Api(card, folder), libraries()
        put(folder, "password", "secret")

    def is_up(self):
        with socket.socket() as probe:
            return not probe.connect_ex(("127.0.0.1", self.port))

    def start_app(self):
        command = ["unshare", "--mount", "sh", "-ec", START, "-", self.folder, sys.executable]
        variables = {**os.environ, "PYTHONPATH": str(self._libraries), "STATE_DIRECTORY": str(self.folder)}
        variables["PYTHONDONTWRITEBYTECODE"] = "1"  # it would outlast an update, since the dates are fixed
        app = self.card.root / "opt/app"
        subprocess.run([*command, f"127.0.0.1:{self.port}"], cwd=app, env=variables, check=True)
        wait_until(self.is_up)

    def signal_app(self, number):
        with suppress(FileNotFoundError, ProcessLookupError):
            os.killpg(os.getpgid(int((self.folder / "pid").read_text())), number)

    def stop(self, units):
        self.signal_app(signal.SIGKILL)
        wait_until(lambda: not self.is_up())
        (self.folder / "pid").unlink(missing_ok=True)

    def await_checks(self, deadline, note, tick, first=(), goal=None):
        if first:
            self.start_app()
            wait_until(lambda: not (self.folder / "slow-checks").exists())
        return super().await_checks(deadline, note, tick, first)

    def run_unit(self, unit):
        super().run_unit(unit)
        if self.rebooting:
            self.reboot()

    def run_for(self, unit, seconds, command):
        sh("mount", "-t", "tmpfs", "tmpfs", self.card.root / "run")
        (units := self.card.root / "run/systemd/units").mkdir(parents=True)
        (units / f"invocation:{unit}").symlink_to("1")

    def reboot(self):
        (self.folder / "reboot").touch()

    def switch_off(self):
        self.stop(self.units)
        self.api.stop()
        # A request's process may outlive the API's by a moment.
        wait_until(
            lambda: not self.card.loop or not sh("umount", "-R", self.card.work, check=False).returncode
        )
        self.card.power_off()

    def switch_on(self):
        number = self.card.boot()
        self.api("GET", "/status")
        self.start_app()
        return number

    def go_down_for_reboot(self):
        wait_until((self.folder / "reboot").exists)
        (self.folder / "reboot").unlink()
        self.switch_off()


@pytest.fixture(scope="module")
def apps(tmp_path_factory, key):
    enter_private_mounts()
    made = LiveReleases(tmp_path_factory.mktemp("releases"), key, files_of)
    made.image(made.folder / "first.img", "snapshot")
    return made


@pytest.fixture
def site(tmp_path, cli, key_file):
    with (made := Site(tmp_path / "site", cli, key_file)).serve():
        yield made


@pytest.fixture
def box(apps, site, tmp_path, monkeypatch):
    with in_memory(tmp_path / "card") as memory, tempfile.TemporaryDirectory(dir="/tmp") as folder:
        sh("cp", apps.folder / "first.img", memory / "card.img")
        card = Card(memory / "card.img", apps, tmp_path / "mounts")
        card.systemd = made = Box(card, Path(folder))
        monkeypatch.setattr(server, "Access", lambda boot, caller: card.access(caller))
        monkeypatch.setattr(server, "IDLE", 3600)  # no systemd would start it again
        monkeypatch.setattr(network, "_HURRIED", 3)
        try:
            made.switch_on()
            card.configure(Channel=f"{site.url}/stable", Automatic="check")
            yield made
        finally:
            made.switch_off()


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    with browser(tmp_path_factory.mktemp("browser")) as running:
        size = {"width": 360, "height": 680, "deviceScaleFactor": 1, "mobile": True}
        running.call("/goog/cdp/execute", {"cmd": "Emulation.setDeviceMetricsOverride", "params": size})
        yield running


def expect(page, *texts, without=()):
    for text in texts:
        page.wait_for(text, 30)
    shown = page.run("return document.body.innerText")
    assert not [text for text in without if text in shown], shown
    assert page.run("return document.documentElement.scrollWidth <= document.documentElement.clientWidth")


def press(page, button, password=None):
    wait_until(lambda: page.run(f"return !document.getElementById('{button}').hidden"))
    page.click(f"#{button}")
    if password:
        expect(page, "This needs the device's password.")
        log_in(page, password)


def log_in(page, password):
    page.run(f"document.getElementById('password').value = '{password}'")
    page.click("#unlock")


def test_a_live_update_ends_with_the_new_page(page, box, site, apps, tmp_path):
    site.publish(apps.bundle(2), "--notes", put(tmp_path, "notes", NOTES))
    page.open(box.url)
    expect(page, "Hello from 1", "This device runs version 1.", without=["worked", "Details"])
    press(page, "check", "secret")
    expect(page, "Version 2 is available.", NOTES)
    page.save(tmp_path / "offer.png")  # docs/update-page.png
    site.publish("2", "--notes", put(tmp_path, "notes", ODD_NOTES))
    press(page, "check")
    expect(page, ODD_NOTES)

    slow = put(box.folder, "slow-checks", "")
    press(page, "install")
    expect(page, "Testing version 2…", without=["Hello from 2", "worked", "Install now"])
    slow.unlink()
    expect(
        page, "Hello from 2", "This device runs version 2. The update worked.", without=["Sooner", "Install"]
    )
    assert (box.card.status()["booted"], box.card.states()["2"]) == ("1", "committed")
    assert not (box.folder / "reboot").exists()

    tunnel.open_to(box.card.this_boot, box, Tunnel("tunnel", "support.example.com", 22, "", 20000, 1800), "")
    expect(page, "Remote support is connected through support.example.com, for 30 more minutes.")


@pytest.mark.full
def test_tabs_reloads_and_a_second_press_do_not_disturb_an_update_with_a_reboot(
    page, box, site, apps, tmp_path
):
    site.publish(apps.bundle(3))
    box.card.configure(Channel=f"{site.url}/stable", RateLimit="10K")
    box.card.follow(dry_run=True)
    page.open(box.url)
    press(page, "install", "secret")
    expect(page, "Downloading version 3…")
    page.save(tmp_path / "download.png")
    first, tabs = (
        page.call("/window"),
        [page.call("/window/new", {"type": "window"})["handle"] for _ in range(7)],
    )
    for tab in tabs:
        page.call("/window", {"handle": tab})
        page.open(box.url)
        expect(page, "Downloading version 3…", without=["Install now"])
    press(page, "cancel", "wrong")
    expect(page, "That password is wrong.", "Downloading version 3…")
    page.open(box.url)
    page.call("/window", {"handle": first})
    page.run("document.getElementById('install').click()")
    expect(page, "Downloading version 3…", without=["did not work"])
    press(page, "cancel")
    for tab in tabs:
        page.call("/window", {"handle": tab})
        expect(page, "The update was stopped.", "Version 3 is available.")
        page.call("/window", method="DELETE")
    page.call("/window", {"handle": first})

    box.card.configure(Channel=f"{site.url}/stable")
    press(page, "install")
    wait_until(lambda: box.card.status()["activating"] or box.card.status()["rebooting"])
    page.open(box.url)
    expect(page, "The device is restarting…")
    box.go_down_for_reboot()
    expect(page, "normal while it restarts", without=["runs version"])
    assert box.switch_on() == 3
    expect(page, "Testing version 3…")
    box.card.commit()
    expect(page, "Hello from 3", "The update worked.")

    box.card.rollback(keep_data=True)
    expect(page, "Version 3 was removed on request.", "Version 1 is ready.", without=["Cancel"])
    press(page, "activate", "secret")
    box.go_down_for_reboot()
    assert box.switch_on() == 1
    expect(page, "Hello from 1", "runs version 1. Version 3 was removed on request.", without=["properly"])


@pytest.mark.full
def test_a_failed_update_is_told_in_plain_words(page, box, site, apps, tmp_path):
    box.card.apply(2)
    page.open(box.url)
    expect(page, "Version 2 is ready. It interrupts the app for a moment.")
    press(page, "cancel", "wrong")
    expect(page, "That password is wrong.")
    page.save(tmp_path / "password.png")
    log_in(page, "secret")
    expect(page, "The update to version 2 was cancelled.")

    site.publish(apps.bundle(4))
    press(page, "check")
    press(page, "install")
    wait_until(lambda: (box.card.status()["last_result"] or {}).get("code") == "unhealthy")
    box.go_down_for_reboot()
    assert box.switch_on() == 1
    words = "Version 4 did not start properly, so 1 is running again."
    expect(page, words, "Hello from 1", without=["exit status", "Install now"])
    page.click("#more summary")
    expect(page, "the health check live failed with exit status 1")
    page.save(tmp_path / "failure.png")


@pytest.mark.full
def test_no_wait_is_silent_or_endless(page, box):
    page.open(box.url)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        box.card.configure(Channel=f"http://127.0.0.1:{silent.getsockname()[1]}/stable")
        press(page, "check", "secret")
        assert "Checking for updates…" in page.run("return document.body.innerText")
        expect(page, "The check for updates did not work. The device cannot reach the update server.")
    box.signal_app(signal.SIGSTOP)  # as silent as a device without power
    expect(page, "This page cannot reach the device.", without=["runs version", "Check for updates"])
    box.signal_app(signal.SIGCONT)
    expect(page, "This device runs version 1.", without=["cannot reach the device"])
