"""Disks that fail, fill up or vanish. Every command ends, with a clear error."""

import subprocess

import pytest

import app
from abupdate.disk import btrfs
from abupdate.disk.fat import Fat
from abupdate.service.access import Access
from cards import fill
from stories import (
    BAD_MOUNT,
    MIB,
    NEW_INITRD,
    check_unit,
    expect_another_try,
    expect_clear_error,
    expect_kept,
    expect_untouched,
    payload,
    wipe,
)

PATIENCE = 300  # seconds, after which a command counts as hanging


def fail_during_apply(device, bundle, kind, step):
    """It leaves the device off, with a disk that works again."""
    device.run("systemctl", "stop", "abupdate-watch-disk")  # its reboot would cut the commands short
    job = device.start_apply(bundle)
    job.wait_for(step)
    device.fail_io(kind)
    expect_clear_error(job.wait(check=False, timeout=PATIENCE))
    for verb in ("status", "commit", "rollback"):
        assert "Traceback" not in device.shell(f"abupdate {verb}", check=False, timeout=PATIENCE).errors
    device.cut_power()
    device.heal_io()


def pull_the_stick_during_apply(device):
    """One strategy is enough: both read the bundle before either writes."""
    device.wait_until("[ -b /dev/sda ]")
    device.run("mount", "-o", "ro", "/dev/sda", "/mnt")
    job = device.start("abupdate", "apply", "/mnt/2.abu")
    job.wait_for("Verifying")
    device.pull_usb_disk()
    expect_clear_error(job.wait(check=False, timeout=PATIENCE), "/mnt/2.abu")


@pytest.mark.minutes(4)
@pytest.mark.strategy("snapshot")
def test_failed_writes_then_a_pulled_stick_then_emergency_mode(running, release, scratch):
    device, two = running, release("2", {**payload(), **BAD_MOUNT})
    stick = scratch / "stick.img"
    subprocess.run(["mkfs.fat", "-C", "-F", "32", stick, str(300 * 1024)], check=True)
    Fat(stick).create("2.abu", two.read_bytes())

    fail_during_apply(device, two, "write", "Writing")
    device.power_on(usb_disk=stick)
    device.settle()
    expect_untouched(device)

    pull_the_stick_during_apply(device)
    expect_untouched(device)

    assert device.apply(two)["result"] == "reboot-needed"
    device.reboot()
    assert "mnt.mount" in expect_another_try(device, "emergency mode")
    expect_kept(device)


@pytest.mark.full
@pytest.mark.parametrize(
    ("kind", "step", "strategy"),
    [("read", "Writing", "snapshot"), ("write", "Merging", "seed"), ("read", "Merging", "seed")],
)
def test_io_errors_during_apply(running, release, kind, step):
    device, two = running, release("2", payload())
    fail_during_apply(device, two, kind, step)
    device.boot()
    expect_untouched(device)
    assert device.apply(two)["result"] == "reboot-needed"


@pytest.mark.full
@pytest.mark.strategy("snapshot")
def test_a_disk_that_turns_read_only_leads_to_a_reboot_once_it_answers_again(running):
    device = running
    # The programs have to be in memory already: nothing can be loaded while the disk is away.
    watch = "until [ -e /run/abupdate/warnings/read-only ]; do echo >>/var/note; sync -f /var; sleep 1; done"
    device.shell("sync -f /var; sleep 0")
    device.fail_io()
    device.shell(watch)
    assert "RESET" not in device.events
    device.heal_io()
    device.wait_for_event("RESET")
    device.settle()
    expect_untouched(device)
    assert device.run("cat", "/run/abupdate/state/watched-boots").output == "2\n"


@pytest.mark.full
@pytest.mark.strategy("snapshot")  # a seed's other partition is emptied for each update
def test_full_partitions(machines, card, release):
    with Access(card).locked("test") as disk:
        fill(disk.data.mount / "var/filler", spare=2 * MIB)
        with btrfs.writable(system := disk.data.mount.with_name("system")):
            fill(system / "filler", spare=8 * MIB)
        esp = Fat(disk.data.mount.with_name("partitions") / "esp")
        esp.create("filler", bytes(esp.free() - MIB))
    device = machines(card)
    device.boot()
    apply = ["abupdate", "apply", device.url(release("2", {**NEW_INITRD, **payload()})), "--reboot"]

    expect_clear_error(device.run(*apply, check=False), "too little space on the system partition")
    device.shell(
        "cd /run/abupdate/system && mount -o remount,rw . && rm filler && sync && mount -o remount,ro ."
    )
    expect_clear_error(device.run(*apply, check=False), "too little space on the boot partition")
    device.run("mdel", "-i", "/run/abupdate/partitions/esp", "::/filler")
    assert "RESET" not in device.events

    # The data partition stays full: the download has its reserve.
    device.start(*apply)
    device.wait_for_event("RESET")
    device.settle()
    device.expect_release("2")
    expect_kept(device)


@pytest.mark.full
def test_without_its_data_partition_a_device_boots_says_so_and_takes_an_update(machines, card, release):
    device = machines(wipe(card, "data"))
    device.boot()
    [warning] = device.expect_release("1")["warnings"]
    assert "the data partition cannot be used" in warning
    device.apply(release("2", app.DECLARED))
    device.reboot()  # and once more after the commit, since the trial wrote to memory
    assert device.expect_release("2")["warnings"] == [f"{warning}, and the declared folders are read-only"]
    assert "Read-only file system" in device.shell("touch /var/lib/app/new 2>&1", check=False).output


@pytest.mark.parametrize(
    ("locked", "strategy"),
    [
        (False, "snapshot"),
        pytest.param(True, "snapshot", marks=pytest.mark.full),
        pytest.param(True, "seed", marks=pytest.mark.full),
    ],
)
def test_a_card_that_turns_read_only_with_a_trial_armed_does_not_loop(machines, card_with, release, locked):
    """A locked card says that it is read-only. A worn one just fails every write."""
    device = machines(card_with(release("2", check_unit("false"))))
    if not locked:
        device.fail_io("write")
    device.power_on(read_only=locked)
    device.wait_for_verdict()
    device.run("systemctl", "is-system-running", "--wait", check=False)
    device.settle()
    status = device.status()
    assert (status["running"], status["default"], status["health"]) == ("2", "1", "failed")
    assert any("cannot fall back" in warning for warning in status["warnings"])
    assert "RESET" not in device.events
