"""A disk with two paths."""

import pytest

from abupdate.vm import Board
from stories import MIB, copy_of, expect_clear_error, expect_kept, expect_untouched, payload

# What the docs state: seconds from the loss of the last path to the end of `apply`.
GIVES_UP_WITHIN = 120


@pytest.fixture
def profiles():
    return ["multipath"]


@pytest.fixture
def board():
    return Board.MULTIPATH


def wait_for_paths(device, count):
    device.wait_until(
        f"[ $(dmsetup status --target multipath | grep -oE '[0-9]+:[0-9]+ A ' | wc -l) = {count} ]"
    )


def expect_on_the_map(device):
    sources = device.run("findmnt", "-nvo", "SOURCE", "--types", "btrfs").output.split()
    assert {
        device.run("dmsetup", "info", "-Co", "uuid", "--noheadings", s).output[5:12] for s in set(sources)
    } == {"-mpath-"}


def expect_on(device, version, partition):
    assert device.expect_release(version)["warnings"] == []
    numbers = device.shell(f"stat -Lc %t:%T $(findmnt -nvo SOURCE /) /run/abupdate/partitions/{partition}")
    assert len(set(numbers.output.split())) == 1
    expect_on_the_map(device)
    expect_kept(device)


@pytest.mark.minutes(6)
@pytest.mark.strategy("seed")
def test_a_seed_cycle_through_a_pulled_path_and_a_power_cut(running, release):
    device, two = running, release("2", payload())
    expect_on(device, "1", "system-a")
    wait_for_paths(device, 2)

    job = device.start_apply(two)
    job.wait_for("Writing")
    device.pull_path(0)
    job.wait_for("Merging")
    device.wait_for_writes(8 * MIB)
    device.cut_power()
    device.boot()  # with that path dead
    expect_untouched(device)
    wait_for_paths(device, 1)

    device.restore_path(0)
    wait_for_paths(device, 2)
    device.pull_path(1)
    device.apply(two)  # through the path that came back
    device.restore_path(1)
    device.reboot()
    expect_on(device, "2", "system-b")

    device.apply(release("3"))
    device.reboot()
    expect_on(device, "3", "system-a")


@pytest.mark.full
@pytest.mark.minutes(6)
def test_paths_go_and_come_back(running, release):
    device = running
    expect_on_the_map(device)
    assert int(device.run("findmnt", "--bytes", "-no", "SIZE", "/var").output) > 2 << 30
    wait_for_paths(device, 2)

    job = device.start_apply(release("2", payload()))
    job.wait_for("Writing")
    device.pull_path(0)
    job.wait()
    device.reboot()  # with that path dead
    assert device.expect_release("2")["warnings"] == []
    expect_on_the_map(device)
    wait_for_paths(device, 1)

    device.restore_path(0)
    wait_for_paths(device, 2)
    device.pull_path(1)
    job = device.start_apply(release("3", payload("another")))
    job.wait_for("Writing")  # through the path that came back
    device.pull_path(0)
    expect_clear_error(job.wait(check=False, timeout=GIVES_UP_WITHIN))

    device.shell("until [ ! -w /var ]; do echo >>/var/note; sync -f /var; sleep 1; done")
    device.restore_path(0)
    device.restore_path(1)
    device.wait_for_event("RESET")
    device.settle()
    assert device.expect_release("2")["next_boot"] == "2"
    expect_kept(device)


@pytest.mark.full
@pytest.mark.strategy("snapshot")
def test_a_clone_is_not_taken_for_a_further_path(machines, used_card, board, scratch):
    clone = copy_of(used_card, scratch / "clone.img")
    written = clone.stat().st_mtime_ns
    device = machines(used_card, board)
    device.power_on(second_disk=clone)
    device.wait_for_console("are copies of one disk")
    device.cut_power()
    assert (clone.stat().st_mtime_ns, device.boots) == (written, [])


@pytest.mark.full
@pytest.mark.strategy("snapshot", "seed")
@pytest.mark.parametrize("profiles", [[]], ids=["plain"])
def test_an_image_without_the_profile_never_uses_two_paths(machines, new_card, board, release):
    device = machines(new_card, board)
    device.power_on()
    device.wait_for_console("are two paths to one disk")
    assert device.boots == []
    device.pull_path(1)
    device.settle()

    device.restore_path(1)
    device.wait_until("[ $(ls /dev/sd?5 | wc -l) = 2 ] && udevadm settle")
    device.apply(release("2"))
    device.run("sync")
    written = device.shell("cat /sys/block/sd?/stat").output.splitlines()
    assert sorted(int(line.split()[6]) > 0 for line in written) == [False, True]
