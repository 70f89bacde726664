"""A maker's day with the Python template: the VM, a push, the app's own update button, a pushed release."""

import json
import os
import pty
import re
import select
import socket
import subprocess
import threading
import time
import urllib.request
from contextlib import contextmanager, suppress

import pytest

from trees import noise, put
from vm.browser import browser
from vm.maker import Project, edit, run

# In the tab's storage, since the page loads itself anew after an update.
NOTE_THE_BAR = """
const bar = document.getElementById("bar"), shown = [];
const note = () => bar.hidden || (shown.push(bar.position), (sessionStorage.shown = JSON.stringify(shown)));
new MutationObserver(note).observe(bar, { attributes: true });
"""


class Terminal:
    def __init__(self, fd):
        self.fd, self.text = fd, ""
        threading.Thread(target=self._read, daemon=True).start()

    def _read(self):
        with suppress(OSError):
            while select.select([self.fd], [], []):
                self.text += os.read(self.fd, 4096).decode(errors="replace")

    def find(self, pattern):
        end = time.monotonic() + 600
        while not (match := re.search(pattern, self.text)):
            assert time.monotonic() < end and "\nabupdate: " not in f"\n{self.text[:2000]}", self.text[-3000:]
            time.sleep(0.1)
        return match


@contextmanager
def vm(project, *options):
    """Gives what it has printed, and the app's address."""
    ours, theirs = pty.openpty()
    command = ["setpriv", "--pdeathsig", "TERM", "abupdate", "vm", *options]
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], theirs)
    with subprocess.Popen(command, cwd=project.folder, env=project.environment, **streams) as process:
        os.close(theirs)
        try:
            terminal = Terminal(ours)
            yield terminal, terminal.find(r"port 8080 is (\S+)\s")[1]
        finally:
            with suppress(OSError):
                os.write(ours, b"\x1d")
    os.close(ours)
    assert process.returncode == 0


def seconds_until(url, text, start):
    while True:
        with suppress(OSError), urllib.request.urlopen(url, timeout=5) as response:
            if text in response.read().decode():
                return time.monotonic() - start
        assert time.monotonic() < start + 600
        time.sleep(0.2)


@pytest.mark.full
@pytest.mark.minutes(20)
def test_from_an_edit_to_a_committed_release(scratch, tmp_path, record_property):
    project = Project(scratch, "python")

    def abupdate(*arguments, status=0):
        result = subprocess.run(
            ["abupdate", *arguments, "--json"],
            cwd=project.folder,
            env=project.environment,
            capture_output=True,
        )
        assert result.returncode == status, result.stderr
        return json.loads(result.stdout)

    def guest(script):
        return run("ssh", "-F", ".abupdate/ssh-config", "vm", script, cwd=project.folder)

    project.build("1.0")
    abupdate("publish", project.bundle("1.0"), "--to", "site", "--channel", "stable")
    with vm(project) as (terminal, url):
        terminal.find("Booting a copy")
        seconds_until(url, "Hello", time.monotonic())
        terminal.find("saved, so the next start")

    start = time.monotonic()
    with vm(project, "--channel", "site/stable") as (terminal, url), browser(tmp_path) as page:
        terminal.find("Resuming a copy")
        resumed = seconds_until(url, "Hello", start)
        edit(project.folder / "app/main.py", "Hello", "Howdy")
        start = time.monotonic()
        assert abupdate("push")["files"] == ["/opt/app/main.py"]
        pushed = seconds_until(url, "Howdy", start)
        record_property(
            "summary", f"The VM resumed in {resumed:.1f} s, and a push was live in {pushed:.1f} s."
        )
        as_user = "setpriv --reuid=daemon --regid=daemon {} abupdate status 2>&1 || :"
        assert "Pushed:      /opt/app/main.py" in guest(as_user.format("--groups=abupdate-read"))
        assert "needs root, or the group" in guest(as_user.format("--clear-groups"))

        put(project.folder, "app/large", noise("large", 8_000_000))
        project.build("1.1", "--no-image")
        abupdate("publish", project.bundle("1.1"), "--to", "site", "--channel", "stable")
        page.open(url)
        page.wait_for("This device runs version 1.0.")
        page.click("#check")
        page.wait_for("This needs the device's password.")
        for password, answer in (
            ("a guess", "That password is wrong."),
            (guest("cat /run/abupdate/state/app/password").strip(), "Version 1.1 is available."),
        ):
            page.run(f"document.getElementById('password').value = {json.dumps(password)}")
            page.click("#unlock")
            page.wait_for(answer)
        page.run(NOTE_THE_BAR)
        page.click("#install")
        page.wait_for("Installing version 1.1")
        page.save(tmp_path / "installing.png")
        page.wait_for("This device runs version 1.1. The update worked.")
        assert any(0 < position < 1 for position in json.loads(page.run("return sessionStorage.shown")))
        assert json.loads(guest("abupdate status --json"))["pushed"] == []

        edit(project.folder / "app/main.py", "Howdy", "Salut")
        project.build("1.1", "--no-image")
        answer = abupdate("push", "--release")
        assert (answer["result"], answer["sent"] < 20_000) == ("done", True)
        seconds_until(url, "Salut", time.monotonic())

        edit(project.folder / "app/main.py", "app = FastAPI()", "app = FastAPI(no_such_name)")
        project.build("1.2", "--no-image")
        assert "release 1.2 has fallen back" in abupdate("push", "--release", status=1)["error"]
    assert not (project.folder / ".abupdate/ssh-config").exists()


@pytest.mark.full
@pytest.mark.minutes(4)
@pytest.mark.strategy("snapshot")
def test_a_kept_machine_goes_on_with_other_hardware_too(scratch, image):
    project = Project(scratch, "python")

    def guest(script):
        return run(
            "ssh", "-F", ".abupdate/ssh-config", "-oConnectTimeout=300", "vm", script, cwd=project.folder
        )

    with vm(project, image, "--keep") as (terminal, _):
        terminal.find("root@appliance:")
        guest("echo kept >/var/note; sync; echo running >/run/note")
    with vm(project, image, "--keep") as (terminal, _):
        terminal.find("Resuming the kept")
        assert guest("cat /var/note /run/note") == "kept\nrunning\n"
    with vm(project, image, "--keep", "--cpus=2", "--memory=1G", "--display") as (terminal, _):
        terminal.find("root@appliance:")
        with socket.create_connection(("127.0.0.1", terminal.find(r"display on \S+:(\d+)\s")[1])) as viewer:
            assert viewer.recv(3) == b"RFB"
        assert guest("cat /var/note; nproc; ls /dev/dri/card0") == "kept\n2\n/dev/dri/card0\n"
        assert int(guest("free -m").split()[7]) > 900
