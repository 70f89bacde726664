"""A project's tests on a real device. QEMU stands in for it, and is reached through forwarded SSH alone."""

import json
import subprocess
import sys

import pytest

from abupdate.build.starter import write_project
from abupdate.signing import keys
from abupdate.vm.real_device import MARK
from sites import free_port
from stories import payload
from trees import put
from vm.maker import run

MORE = """

def test_a_power_cut_during_the_update(device, broken_bundle):
    running = device.status()["running"]
    device.trust_signer_of(broken_bundle)
    device.start_apply(broken_bundle.with_name("4.abu")).wait_for("Writing")
    device.cut_power()
    device.boot()
    device.expect_release(running)


def test_what_only_qemu_can_do(device):
    device.fail_io("write")
"""
BROKEN = """
import pathlib, pytest

@pytest.fixture
def broken_bundle():
    return pathlib.Path({!r})
"""
SWITCH = """#!/bin/sh
echo "$2" >"$1.part" && mv "$1.part" "$1"
while [ -e "$1" ]; do sleep 0.1; done
"""


@pytest.mark.full
@pytest.mark.minutes(12)
@pytest.mark.strategy("snapshot")
def test_the_projects_test_runs_over_ssh(machines, used_card, release, scratch, cli):
    project, port, request = scratch / "project", free_port(), scratch / "power"
    write_project(project)
    run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", scratch / "id")
    other = {f"{keys.TRUSTED_FOLDER}/other.pub": keys.public_pem(keys.generate(scratch / "other"))}
    new = release("2")
    broken = release("3", {"usr/lib/abupdate/health.d/broken": "#!/bin/sh\nexit 1\n", **other})
    release("4", payload())
    cli(
        "bundle",
        scratch / "3",
        "-o",
        broken,
        "--key",
        scratch / "other",
        "--version=3",
        "--compatible=appliance",
    )
    put(project, "conftest.py", BROKEN.format(str(broken)))
    put(project, "test_rollback.py", (project / "test_rollback.py").read_text() + MORE)
    config = f"IdentityFile {scratch}/id\nUserKnownHostsFile {scratch}/known\n"
    options = [
        *(
            "-p",
            "abupdate.vm.plugin",
            f"--abupdate-bundle={new}",
            f"--abupdate-device=ssh://root@127.0.0.1:{port}",
        ),
        f"--abupdate-ssh-config={put(scratch, 'ssh-config', config)}",
        f"--abupdate-power={put(scratch, 'switch', SWITCH, 0o755)} {request}",
    ]

    device = machines(used_card, forwards={port: 22})
    device.resume()
    login = 'printf %s "$1" >/run/abupdate/state/root.authorized_keys; sync'
    device.run("sh", "-c", login, "sh", (scratch / "id.pub").read_text())

    def pytest_run():
        with (
            (scratch / "report").open("w") as report,
            subprocess.Popen(
                [sys.executable, "-m", "pytest", *options], cwd=project, stdout=report, stderr=report
            ) as tests,
        ):
            while tests.poll() is None:
                if request.exists():
                    device.power_on() if request.read_text() == "on\n" else device.cut_power()
                    request.unlink()
                if device.link.qemu:
                    device.link.step(0.05)
        return (scratch / "report").read_text()

    assert "is not marked for testing" in pytest_run()
    device.run("touch", MARK)
    report = pytest_run()
    assert "1 failed, 2 passed" in report, report
    assert "fail_io needs QEMU" in report
    summary = report.partition("abupdate's report on this device")[2]
    for line in (
        "Board:       linux,dummy-virt",
        "U-Boot:      20",
        "Tryboot:     not tried",
        "os_prefix:   not used",
        "Console:     tty",
        "Ethernet:    address from the chip",
        "Wi-Fi:       none",
        "Passed:      test_a_power_cut",
        "Failed:      test_what",
    ):
        assert f"\n{line}" in summary, summary

    device.expect_release("2")
    trusted = json.loads(device.run("cat", "/run/abupdate/state/state.json").output)["keys"]
    assert trusted == [key.hex() for key in keys.trusted_by(scratch / "2")]
