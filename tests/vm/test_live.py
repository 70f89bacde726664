"""Trials without a reboot, with the real systemd."""

from pathlib import Path

import pytest

import app
from stories import UNITS, notes

pytestmark = pytest.mark.strategy("snapshot")

# Each step can be made to wait, by its name in /var/pause.
PAUSE = '#!/bin/sh\n[ "$(cat /var/pause 2>/dev/null)" = "$1" ] || exit 0\nrm /var/pause\nsync\n'
PAUSE += "touch /run/waiting\nsleep 1d\n"
WANTED = f"{UNITS}/multi-user.target.wants"


def files(number, *, broken=False):
    migrate = f"#!/bin/sh\npython3 /opt/app/app.py {number} start-of-{number} && exec /opt/pause start\n"
    return {
        **app.DECLARED,
        "usr/lib/abupdate/live": "/opt/app app\n/usr/share/hello hello\n",
        "usr/lib/os-release": lambda old: old + b"IMAGE_VERSION=%d\n" % number,
        "opt/pause": PAUSE,
        "opt/app/app.py": Path(app.__file__).read_text(),
        "opt/app/migrate": migrate,
        "opt/app/check": f"#!/bin/sh\n/opt/pause check\nexit {int(broken)}\n",
        "usr/lib/abupdate/health.d/app": "#!/bin/sh\nexec /opt/app/check\n",
        f"{UNITS}/app.service": "[Service]\nType=oneshot\nRemainAfterExit=yes\n"
        "ExecStart=/opt/app/migrate\nExecStop=/opt/pause stop\n",
        # It requires the application, and is a health check, and has to stay up all the same.
        f"{UNITS}/db.service": "[Unit]\nRequires=app.service\nBefore=boot-complete.target\n"
        "[Service]\nExecStart=sleep infinity\n",
        f"{WANTED}/app.service": Path("../app.service"),
        f"{UNITS}/boot-complete.target.requires/db.service": Path("../db.service"),
    }


@pytest.fixture
def device(machines, card_with, release):
    machine = machines(card_with(release("2", files(2))))
    machine.boot()
    return machine


def invocation(device, unit):
    return device.run("readlink", f"/run/systemd/units/invocation:{unit}").output


@pytest.mark.minutes(4)
def test_an_update_needs_no_reboot_and_a_failed_migration_falls_back(device, release):
    database = invocation(device, "db.service")
    assert device.apply(release("3", files(3)), "--activate")["result"] == "done"
    status = device.expect_release("3")
    assert (len(device.boots), status["booted"], status["warnings"]) == (1, "2", [])
    assert device.run("busybox", "wget", "-qO-", "http://127.0.0.1:8080/").output == "Hello 3"
    assert device.run("tail", "-n1", "/etc/os-release").output == "IMAGE_VERSION=3\n"
    assert invocation(device, "db.service") == database
    assert "frozen 0" in device.run("cat", "/sys/fs/cgroup/system.slice/db.service/cgroup.events").output
    before = notes(device, 3, "since-the-commit")

    device.apply(release("4", files(4, broken=True)))
    assert device.status()["live"]["units"] == ["app.service", "hello.service"]
    # Staging has not read the kernel, so the reboot has to find this.
    esp = "-i /run/abupdate/partitions/esp"
    device.shell(f"echo rot | mcopy -o {esp} - $(mdir -b {esp} '::/abupdate/*.linux')")
    device.start("abupdate", "activate")
    device.wait_for_event("RESET")
    device.settle()
    status = device.expect_release("3")
    assert status["fallback"]["reason"] == "the health check app failed"
    assert notes(device, 3) == [*before, "start-of-3"]


@pytest.mark.full
@pytest.mark.minutes(9)
def test_the_power_fails_at_each_step_and_the_updater_is_killed(device, release):
    device.shell("mkdir -p /etc/abupdate; echo Tries=9 >>/etc/abupdate/abupdate.conf")
    device.apply(release("3", files(3)))
    for number, (step, fault) in enumerate(
        [("stop", "cut"), ("start", "cut"), ("check", "cut"), ("check", "KILL")], 2
    ):
        before = notes(device, 2, f"before-{number}")
        device.shell(f"echo {step} >/var/pause; sync; systemctl start --no-block abupdate-live.service")
        device.wait_until("[ -e /run/waiting ]")
        if fault == "cut":
            device.cut_power()
            device.power_on()
        else:
            device.start("systemctl", "kill", f"--signal={fault}", "abupdate-live.service")
            device.wait_for_event("RESET")
        device.settle()
        status = device.expect_release("2")
        assert (status["trial"]["try"], status["live"]["possible"]) == (number, True)
        assert notes(device, 2) == [*before, "start-of-2"]

    assert device.abupdate("activate")["result"] == "done"
    before = notes(device, 3, "since-the-commit")
    device.run("sync")
    device.cut_power()
    device.boot()
    device.expect_release("3")
    assert notes(device, 3) == [*before, "start-of-3"]
