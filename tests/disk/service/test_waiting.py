"""Nothing waits for ever, or for a server, and `status` says what is under way."""

import json
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from abupdate.errors import Code, Error
from abupdate.service import locks, operations, scrub, supervisor, timer
from cards import sh
from trees import put

pytestmark = pytest.mark.strategy("snapshot")


@contextmanager
def elsewhere(card, code):
    """Runs it in another process, from the moment at which it prints a line."""
    script = (
        "import pathlib, sys, time; from abupdate.service.access import *; "
        f"access = Access(ThisBoot(*map(pathlib.Path, sys.argv[1:])), 'timer')\n{code}"
    )
    command = [sys.executable, "-uc", script, card.run, card.root]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline()
            yield process
        finally:
            process.kill()


def test_a_slow_server_holds_up_neither_a_commit_nor_the_timer(card):
    card.apply(2)
    card.boot()
    with socket.create_server(("127.0.0.1", 0)) as server, ThreadPoolExecutor() as pool:
        card.configure(Channel=f"http://127.0.0.1:{server.getsockname()[1]}/stable")
        check = pool.submit(card.follow, dry_run=True)
        with server.accept()[0] as connection:
            operation = card.status()["operation"]
            assert (operation["name"], operation["started_by"]) == ("check", "command")
            assert card.commit() == "done"
            assert not card.run_timer()
            assert card.systemd.next_run < 300
            assert not check.done()
            connection.recv(4096)
            connection.sendall(b"HTTP/1.1 404 Not Found\r\nContent-Length: 0\r\n\r\n")
        assert "404" in str(check.exception())
    assert card.status()["default"] == "2"


def test_a_scrub_yields_and_any_other_wait_is_bounded(card, monkeypatch, capsys):
    holding = "with access.locked({!r}): print(); time.sleep(600)"
    with elsewhere(card, holding.format("scrub")) as scrubbing:
        assert card.status()["operation"]["name"] == "scrub"
        assert card.apply(2) == "reboot-needed"
        assert scrubbing.wait() == -15
    assert "Waiting for 'scrub', started by timer" in capsys.readouterr().err

    monkeypatch.setattr(locks, "PATIENCE", 1)
    with (
        elsewhere(card, holding.format("etc")),
        pytest.raises(Error, match="'etc', started by timer") as busy,
    ):
        card.rollback()
    assert busy.value.code is Code.BUSY
    with card.access().updating("install"), pytest.raises(Error, match="the scrub makes way for 'install'"):
        scrub.run(card.access("timer"))


def test_a_stick_waits_for_a_supervisor_only_while_that_lives(card, releases, tmp_path, capsys):
    put(tmp_path, "stick/2.abu", releases.bundle(2).read_bytes())
    sh("mkfs.ext4", "-qd", tmp_path / "stick", tmp_path / "stick.img", "32M")
    card.start()
    card.configure(USB="yes")
    supervising = "with locks.for_supervisor(access.boot).taken(wait=True): print(); time.sleep(600)"
    with elsewhere(card, supervising) as supervisor_process:
        threading.Timer(1.5, supervisor_process.kill).start()
        timer.take_stick(card.access("usb"), tmp_path / "stick.img")
        assert supervisor_process.poll() is not None
    assert "Waiting for the health checks" in capsys.readouterr().err
    assert (card.status()["next_boot"], card.systemd.rebooting) == ("2", True)


def test_the_hooks_hear_of_a_commit_at_once_and_again_if_they_fail(card, tmp_path):
    log = tmp_path / "log"
    for name, succeeds_at in (("broken", 99), ("sound", 1), ("slow", 2)):
        script = f"[ $1 = after-commit ] || exit 0\necho {name} >>{log}\n"
        script += f"[ $(grep -c {name} {log}) = {succeeds_at} ]"
        put(card.root, f"etc/abupdate/hooks.d/{name}", f"#!/bin/sh\n{script}\n", 0o755)
    card.apply(2)
    card.boot()
    assert card.systemd.started == ["abupdate-boot-files.service"]
    card.commit()
    assert card.systemd.started[1:] == ["abupdate-hooks.service"]
    for _ in range(2):
        supervisor.tell_hooks(card.access("supervisor"))
    assert sorted(log.read_text().split()) == ["broken"] * 4 + ["slow"] * 2 + ["sound"]
    assert card.systemd.slept == [15, 60, 300]


def test_the_timer_says_why_the_reboot_waits_and_comes_back_for_it(card, site, releases):
    site.publish(releases.bundle(2))
    opens = time.localtime(time.time() + 7200).tm_hour
    card.configure(Channel=f"{site.url}/stable", RebootWindow=f"{opens}:00-{(opens + 2) % 24}:00")
    with site.serve():
        assert not card.run_timer()
        assert card.status()["waiting"] == "Release 2 waits for the reboot: its window is closed."
        card.systemd.sleep(card.systemd.next_run)
        operations.hold(card.access(), 100)
        assert not card.run_timer()
        assert card.status()["waiting"] == "Release 2 waits for the reboot: an application holds it back."
        assert card.systemd.next_run <= 100
        operations.hold(card.access(), 0)
        assert card.run_timer()


def test_the_shutdown_does_not_interrupt_the_run_that_asked_for_it(card, site, releases, tmp_path):
    site.publish(releases.bundle(2))
    card.configure(Channel=f"{site.url}/stable", RebootWindow="always")
    put(tmp_path, "bin/systemctl", '#!/bin/sh\n[ "$3" = reboot ] && kill $PPID && sleep 1\n', 0o755)
    for name, status in (("systemd-run", 0), ("busctl", 1)):
        put(tmp_path, f"bin/{name}", f"#!/bin/sh\nexit {status}\n", 0o755)
    script = (
        "import pathlib, sys; from abupdate import cli, process; from abupdate.cli import boot; "
        f"process.BASE_ENVIRONMENT['PATH'] = '{tmp_path}/bin:/usr/sbin:/usr/bin'; "
        f"real = boot.ThisBoot; boot.ThisBoot = lambda run: real(run, pathlib.Path('{card.root}')); "
        "sys.exit(cli.main())"
    )
    with site.serve():
        said = sh(sys.executable, "-c", script, "boot", "timer", card.run).stderr
    assert said.endswith(b"Rebooting\n")


def test_the_command_line_cancels_and_rejects_on_a_disk_too(card, releases, cli):
    def run(*arguments, status=0):
        return json.loads(cli(*arguments, "--json", "--disk", card.path, status=status).stdout)

    card.apply(2)
    card.power_off()
    assert [run("cancel")["result"] for _ in range(2)] == ["done", "nothing-to-do"]
    assert run("apply", releases.bundle(2))["result"] == "reboot-needed"
    assert [run("reject")["result"] for _ in range(2)] == ["done", "nothing-to-do"]
    assert run("apply", releases.bundle(2), status=1)["code"] == "rejected"
