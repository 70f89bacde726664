"""The pytest plugin and `abupdate vm`, as their users run them."""

import os
import pty
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from trees import put

pytestmark = pytest.mark.strategy("snapshot")

USERS_TESTS = """
def test_passes(device):
    device.power_on()
    device.wait_for_console("U-Boot")

def test_fails(device):
    device.power_on()
    device.wait_for_console("U-Boot")
    assert device.boots

def test_is_interrupted(device, abupdate_scratch):
    device.power_on()
    print("\\nwaiting in", abupdate_scratch, flush=True)
    device.wait_for_event("NONE")
"""


def processes_naming(text):
    return [path for path in Path("/proc").glob("[0-9]*/cmdline") if text in read_or_nothing(path)]


def read_or_nothing(path):
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""


@pytest.mark.minutes(0.5)
def test_the_plugin_keeps_a_failed_tests_console_and_nothing_else(image, tmp_path):
    put(tmp_path, "test_mine.py", USERS_TESTS)
    put(tmp_path, "pytest.ini", f"[pytest]\nabupdate_image = {image}.zst\n")
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-p",
        "abupdate.vm.plugin",
        "-s",
        "--basetemp",
        tmp_path / "temp",
    ]
    with subprocess.Popen(
        ["env", "--default-signal=INT", *command], cwd=tmp_path, stdout=subprocess.PIPE, text=True
    ) as run:
        scratch = next(line for line in run.stdout if line.startswith("waiting in")).split()[-1]
        assert processes_naming(scratch)
        run.send_signal(signal.SIGINT)
        report = run.stdout.read()
    assert "1 failed, 1 passed" in report
    assert "the end of" in report
    [kept] = tmp_path.glob("temp/*[0-9]/console-1.log")
    assert kept.parent.name.startswith("test_fails")
    assert "U-Boot" in kept.read_text(errors="replace")
    assert not processes_naming(scratch)
    assert not Path(scratch).exists()
    assert scratch not in subprocess.check_output(["losetup", "--list"], text=True)
    assert scratch not in Path("/proc/mounts").read_text()


@pytest.mark.full
def test_a_person_gets_a_shell(image, tmp_path):
    ours, theirs = pty.openpty()
    offered = put(tmp_path, "note", "from the host")
    command = [sys.executable, "-m", "abupdate", "vm", image, "--offer", offered]

    def read_until(text):
        seen = b""
        while text not in seen:
            seen += os.read(ours, 4096)
        return seen

    with subprocess.Popen(
        ["timeout", "--foreground", "600", *command], stdin=theirs, stdout=theirs, stderr=theirs
    ) as vm:
        os.close(theirs)
        url = read_until(b"Booting a copy").split(b" at ")[1].split()[0]
        read_until(b"root@appliance:")
        os.write(ours, b"until busybox wget -qO- %s; do sleep 1; done\r" % url)
        read_until(b"from the host")
        os.write(ours, b"\x1d")
    os.close(ours)
    assert vm.returncode == 0


@pytest.mark.minutes(0.2)
def test_vm_refuses_what_is_no_image(built, cli):
    assert "there is no image" in cli("vm", built / "missing.img", status=1).stderr
    assert "appliance_1.abu is not an abupdate disk" in cli("vm", built / "appliance_1.abu", status=1).stderr
