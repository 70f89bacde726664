"""Each way in which a release fails ends in the old one, or in a device that stays up and says so."""

from pathlib import Path

import pytest

from abupdate.service.access import Access
from abupdate.vm.machine import SERVER
from sites import Site
from stories import BAD_MOUNT, UNITS, check_unit, expect_another_try, expect_kept, expect_rejection, wipe
from trees import noise, put

# Once the root is mounted, a boot is the same under both strategies.
pytestmark = pytest.mark.strategy("snapshot")

UNEXPLAINED = "reset before the commit"
NO_SYSTEMD = {"usr/lib/systemd/systemd": "not a program"}


def early(script):
    """The files that run a script early in the boot."""
    return {
        f"{UNITS}/fault.service": "[Unit]\nDefaultDependencies=no\nAfter=abupdate-supervisor.service\n"
        "[Service]\nExecStart=/usr/bin/fault\n",
        f"{UNITS}/sysinit.target.wants/fault.service": Path("../fault.service"),
        "usr/bin/fault": f"#!/bin/sh\n{script}\n",
    }


@pytest.mark.full
def test_a_panic_becomes_a_reset_and_its_last_lines_are_kept(machines, card_with, release):
    # Longer than the journal of a trial stays in memory, and shorter than it would by itself.
    check = "#!/bin/sh\necho these are my last words\nsleep 12\necho c >/proc/sysrq-trigger\n"
    device = machines(card_with(release("2", {"usr/lib/abupdate/health.d/a-panic": check})))
    device.boot()
    assert "these are my last words" in expect_another_try(device, UNEXPLAINED)
    assert "Kernel panic - not syncing" in device.console.read_text(errors="replace")
    assert "WATCHDOG" not in device.events
    expect_kept(device)


@pytest.mark.minutes(3)
def test_the_watchdog_ends_a_hang(machines, card_with, release):
    # With no reboot after a panic, the kernel spins for ever.
    hang = early("echo 0 >/proc/sys/kernel/panic; echo c >/proc/sysrq-trigger")
    device = machines(card_with(release("2", hang)))
    device.boot()
    assert device.events.count("WATCHDOG") == 1
    expect_another_try(device, UNEXPLAINED)
    expect_kept(device)


@pytest.mark.full
@pytest.mark.parametrize(
    ("file", "damage"),
    [
        pytest.param("vmlinuz", lambda old: b"no kernel", id="kernel-garbled"),
        pytest.param("initrd", lambda old: old[: len(old) // 2], id="initrd-cut"),
    ],
)
def test_a_corrupt_boot_file_becomes_a_reset(machines, card_with, release, file, damage):
    device = machines(card_with(release("2", {f"usr/lib/modules/*/{file}": damage})))
    device.boot()
    expect_another_try(device, "(try 1 of 3)")
    assert "Hit any key" not in device.console.read_text(errors="replace")


@pytest.mark.minutes(0.2)
def test_a_kernel_that_is_cut_short_never_gets_a_trial(card, release, cli):
    two = release("2", {"usr/lib/modules/*/vmlinuz": lambda old: old[: len(old) // 2]})
    assert "is cut short" in cli("apply", two, "--disk", card, status=1).stderr
    assert "Next boot:   1\n" in cli("status", "--disk", card).stdout


@pytest.mark.full
@pytest.mark.minutes(4)
def test_the_tries_of_a_corrupt_initrd_run_out(machines, card_with, release):
    device = machines(card_with(release("2", {"usr/lib/modules/*/initrd": lambda old: noise(1, 100_000)})))
    device.boot()
    expect_another_try(device, UNEXPLAINED, number=2)
    device.reboot()
    expect_another_try(device, UNEXPLAINED, number=3)
    device.reboot()
    expect_rejection(device, "(try 3 of 3)")
    assert device.console.read_text(errors="replace").count("Kernel panic - not syncing") == 3


@pytest.mark.full
def test_a_failed_check_unit_rejects_the_release(machines, card_with, release):
    device = machines(card_with(release("2", check_unit("ls /missing"))))
    device.boot()
    assert "cannot access '/missing'" in expect_rejection(device, "the health check probe.service failed")


@pytest.mark.full
def test_a_service_that_never_becomes_ready_meets_the_deadline(machines, card_with, release):
    files = {
        f"{UNITS}/hello.service.d/mute.conf": "[Service]\nType=notify\nTimeoutStartSec=infinity\n",
        "etc/abupdate/abupdate.conf": "HealthDeadline=60s",
    }
    device = machines(card_with(release("2", files)))
    device.boot()
    assert "Starting hello.service" in expect_rejection(device, "did not pass within 60 s; still waiting for")
    assert "hello.service" in device.status()["fallback"]["reason"]


@pytest.mark.full
def test_a_trial_that_nothing_commits_meets_its_deadline(machines, card_with, release):
    files = {"etc/abupdate/abupdate.conf": "AutoCommit=no\nCommitDeadline=3s"}
    device = machines(card_with(release("2", files)))
    device.boot()
    expect_rejection(device, "nothing committed it within 3 s")


@pytest.mark.full
def test_emergency_mode_is_the_reason_even_if_it_was_left_again(machines, card_with, release):
    # The start of the checks can end emergency mode. Here it is over before the reason is recorded.
    enter, leave = (f"ExecStartPre=systemctl {verb} emergency.target\n" for verb in ("start", "stop"))
    files = {
        f"{UNITS}/abupdate-fallback.service.d/leave.conf": f"[Service]\n{enter}{leave}",
        "usr/lib/abupdate/health.d/a-fault": "#!/bin/sh\nexec systemctl start abupdate-fallback.service\n",
    }
    device = machines(card_with(release("2", files)))
    device.boot()
    expect_another_try(device, "emergency mode")


@pytest.mark.full
def test_a_supervisor_that_dies_becomes_a_reset(machines, card_with, release):
    check = "#!/bin/sh\nsystemctl kill --signal=KILL abupdate-supervisor.service\n"
    device = machines(card_with(release("2", {"usr/lib/abupdate/health.d/a-fault": check})))
    device.boot()
    expect_another_try(device, "the updater failed or hung")


@pytest.mark.full
def test_a_release_whose_updater_is_broken_is_not_committed(machines, card_with, release):
    device = machines(card_with(release("2", {"usr/bin/abupdate": "#!/bin/sh\nexit 1\n"})))
    device.boot()
    expect_another_try(device, UNEXPLAINED)


def without_root(card_with, release, cli, strategy, *, commit):
    """Two partitions can be damaged singly. On one, only the release itself can be at fault."""
    card = card_with(release("2", NO_SYSTEMD if strategy == "snapshot" else {}))
    if commit:
        cli("commit", "--force", "--disk", card)
    return wipe(card, "system-b") if strategy == "seed" else card


@pytest.mark.full
@pytest.mark.strategy("snapshot", "seed")
def test_a_trial_without_a_root_becomes_a_reset(machines, card_with, release, cli, strategy):
    device = machines(without_root(card_with, release, cli, strategy, commit=False))
    device.boot()
    assert "abupdate: its root cannot be mounted" in expect_another_try(device, "its root cannot be mounted")


@pytest.mark.full
@pytest.mark.strategy("snapshot", "seed")
def test_a_committed_release_without_a_root_demotes_itself(machines, card_with, release, cli, strategy):
    device = machines(without_root(card_with, release, cli, strategy, commit=True))
    device.boot()
    expect_rejection(device, "its root cannot be mounted")
    assert device.events.count("RESET") == 1


@pytest.mark.full
def test_the_only_release_does_not_loop_without_a_root(machines, card):
    device = machines(wipe(card, "system"))
    device.power_on()
    # The second time is a minute later, when the watchdog would have struck.
    for _ in range(2):
        device.wait_for_console("there is no other release to start")
    assert "RESET" not in device.events


@pytest.mark.full
def test_a_committed_release_that_is_unhealthy_stays_up_and_can_be_updated(machines, card_with, release, cli):
    card = card_with(release("2", check_unit("false")))
    cli("commit", "--force", "--disk", card)
    device = machines(card)
    device.boot()
    status = device.status()
    assert (status["running"], status["next_boot"], status["health"]) == ("2", "2", "failed")
    assert status["warnings"] == ["this boot is unhealthy: the health check probe.service failed"]
    assert device.apply(release("3"))["result"] == "reboot-needed"
    assert "RESET" not in device.events


@pytest.mark.full
@pytest.mark.minutes(5)
def test_a_committed_release_in_emergency_mode_is_demoted(machines, card_with, release, cli):
    card = card_with(release("2", BAD_MOUNT))
    cli("commit", "--force", "--disk", card)
    with Access(card).locked("test") as disk:  # as after four such boots
        put(disk.state_folder, f"unfinished-boots/{disk.default.id}", "2 4 0\n")
    device = machines(card)
    device.power_on()
    device.wait_for_console("falling back to the previous release")
    device.wait_for_console("Rebooting to try release 2 again")
    device.wait_for_event("RESET")
    device.settle()
    status = device.expect_release("1")
    assert any("several boots" in (item["reason"] or "") for item in device.abupdate("history")["history"])
    assert (status["rejected"], status["trial"]["try"], status["warnings"]) == ([], 2, [])
    assert ([boot.install for boot in device.boots[:2]], device.events.count("RESET")) == ([2, 1], 4)
    assert device.run("ls", "/run/abupdate/state/unfinished-boots").output.count("\n") == 1
    expect_kept(device)


@pytest.mark.full
@pytest.mark.minutes(6)
def test_the_only_release_takes_an_update_in_emergency_mode(
    machines, card_with, release, cli, scratch, image_key
):
    settings = f"Channel=http://{SERVER}/stable\nCheckInterval=1min\nRebootWindow=always\n".encode()
    files = {"usr/lib/abupdate/abupdate.conf": lambda old: old + settings}
    card = card_with(release("2", files | BAD_MOUNT))
    cli("commit", "--force", "--disk", card)
    with Access(card).locked("test") as disk:
        disk.loader.retain({disk.default.number})
    site = Site(scratch / "site", cli, image_key)
    site.publish(release("3", files))
    device = machines(card)
    device.port = site.port
    with site.serve():
        device.power_on()
        device.wait_for_verdict()
        device.wait_until("systemctl -q is-active emergency.target")
        assert device.run("systemctl", "is-active", "sysinit.target", check=False).output == "inactive\n"
        device.wait_for_event("RESET")
        device.settle()
    device.expect_release("3")
    assert [(boot.install, boot.trial) for boot in device.boots] == [(2, False), (3, True)]
    expect_kept(device)
