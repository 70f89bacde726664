"""Each way in which a release fails ends in the old one, or in a device that stays up and says so."""

from pathlib import Path

import pytest

# Up to the root, and from there on, a boot is the same under both strategies.
pytestmark = pytest.mark.strategy("snapshot")

UNITS = "usr/lib/systemd/system"


def early(script):
    """The files that run a script early in the boot."""
    return {
        f"{UNITS}/fault.service": "[Unit]\nDefaultDependencies=no\nAfter=abupdate-supervisor.service\n"
        "[Service]\nExecStart=/usr/bin/fault\n",
        f"{UNITS}/sysinit.target.wants/fault.service": Path("../fault.service"),
        "usr/bin/fault": f"#!/bin/sh\n{script}\n",
    }


def check_unit(command):
    """A health check that is only ordered before the target, and not required by it."""
    return {
        f"{UNITS}/probe.service": f"[Unit]\nDefaultDependencies=no\nBefore=boot-complete.target\n"
        f"[Service]\nType=oneshot\nExecStart={command}\n",
        f"{UNITS}/boot-complete.target.wants/probe.service": Path("../probe.service"),
    }


def expect_another_try(device, reason):
    status = device.expect_release("1")
    assert reason in status["fallback"]["reason"]
    assert status["trial"] == {"version": "2", "try": 2, "tries": 3, "armed": True}


def expect_rejection(device, reason):
    status = device.expect_release("1")
    assert (status["trial"], status["next_boot"]) == (None, "1")
    [rejected] = status["rejected"]
    assert rejected["version"] == "2"
    assert reason in rejected["reason"]


def test_a_panic_becomes_a_reset(machines, card_with, release, expect_kept):
    device = machines(card_with(release("2", early("echo c >/proc/sysrq-trigger"))))
    device.boot()
    expect_another_try(device, "reset before the commit")
    assert "Kernel panic - not syncing" in device.console.read_text(errors="replace")
    assert "WATCHDOG" not in device.events
    expect_kept(device)


def test_the_watchdog_ends_a_hang(machines, card_with, release, expect_kept):
    # With no reboot after a panic, the kernel spins for ever.
    hang = early("echo 0 >/proc/sys/kernel/panic; echo c >/proc/sysrq-trigger")
    device = machines(card_with(release("2", hang)))
    device.boot()
    assert device.events.count("WATCHDOG") == 1
    expect_another_try(device, "reset before the commit")
    expect_kept(device)


@pytest.mark.full
def test_a_failed_check_unit_rejects_the_release(machines, card_with, release):
    device = machines(card_with(release("2", check_unit("false"))))
    device.boot()
    expect_rejection(device, "the health check probe.service failed")


@pytest.mark.full
def test_a_check_that_never_ends_meets_the_deadline(machines, card_with, release):
    files = {**check_unit("sleep infinity"), "etc/abupdate/abupdate.conf": "HealthDeadline=30s"}
    device = machines(card_with(release("2", files)))
    device.boot()
    expect_rejection(device, "did not pass within 30 s; still waiting for")
    assert "probe.service" in device.status()["fallback"]["reason"]


@pytest.mark.full
def test_a_trial_that_nothing_commits_meets_its_deadline(machines, card_with, release):
    device = machines(
        card_with(release("2", {"etc/abupdate/abupdate.conf": "AutoCommit=no\nCommitDeadline=3s"}))
    )
    device.boot()
    expect_rejection(device, "nothing committed it within 3 s")


@pytest.mark.full
def test_emergency_mode_becomes_a_reset(machines, card_with, release):
    device = machines(card_with(release("2", {"etc/fstab": "none /mnt nosuchfs defaults 0 0\n"})))
    device.boot()
    expect_another_try(device, "emergency mode")


@pytest.mark.full
def test_a_release_whose_updater_is_broken_is_not_committed(machines, card_with, release):
    device = machines(card_with(release("2", {"usr/bin/abupdate": "#!/bin/sh\nexit 1\n"})))
    device.boot()
    expect_another_try(device, "reset before the commit")


def test_a_trial_without_a_root_becomes_a_reset(machines, card_with, release):
    device = machines(card_with(release("2", {"usr/lib/systemd/systemd": "not a program"})))
    device.boot()
    expect_another_try(device, "its root cannot be mounted")


def test_uboot_does_not_stop_when_the_boot_loader_gives_up(machines, card_with, release):
    card = card_with(release("2", {"usr/lib/modules/*/vmlinuz": lambda old: b"no kernel"}))
    device = machines(card)
    device.boot()
    expect_another_try(device, "reset before the commit")
    assert "Hit any key" not in device.console.read_text(errors="replace")


def test_a_committed_release_without_a_root_demotes_itself(machines, card_with, release, cli):
    card = card_with(release("2", {"usr/lib/systemd/systemd": "not a program"}))
    cli("commit", "--force", "--disk", card)
    device = machines(card)
    device.boot()
    expect_rejection(device, "its root cannot be mounted")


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
def test_a_trial_that_cannot_clear_its_one_shot_stays_up(machines, card_with, release):
    device = machines(card_with(release("2", check_unit("false"))))
    device.power_on(read_only=True)
    device.settle()
    device.run("systemctl", "is-system-running", "--wait", check=False)
    status = device.status()
    assert (status["running"], status["default"]) == ("2", "1")
    assert any("cannot fall back" in warning for warning in status["warnings"])
    assert "RESET" not in device.events
