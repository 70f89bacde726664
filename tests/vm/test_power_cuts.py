"""The power fails at each stage of an update. The crash replay has the points in between."""

import pytest

from abupdate.vm import Boot
from abupdate.vm.storage import CARD_SIZE
from stories import MIB, expect_another_try, expect_kept, expect_untouched, payload

# The step's progress line, and for which strategy.
CUTS = [("Downloading", "snapshot"), ("Writing", "snapshot"), ("Writing", "seed"), ("Merging", "seed")]


@pytest.mark.full
@pytest.mark.parametrize(("step", "strategy"), CUTS)
@pytest.mark.minutes(4)
def test_during_apply(running, release, step):
    device, two = running, release("2", payload())
    device.start_apply(two).wait_for(step)
    if step == "Downloading":
        device.wait_for_download(4 * MIB)
    else:
        device.wait_for_writes(8 * MIB)
    device.cut_power()

    device.boot()
    expect_untouched(device)
    device.apply(two)
    device.reboot()
    device.expect_release("2")
    expect_kept(device)


@pytest.mark.full
@pytest.mark.strategy("snapshot")
def test_in_the_boot_loader(machines, card_with, release):
    device = machines(card_with(release("2")))
    device.power_on()
    device.wait_for_writes()  # U-Boot's, of its variable file
    device.cut_power()

    device.boot()
    if device.boots == [Boot(1, trial=False)]:
        expect_another_try(device, "a power cut")
        device.reboot()
    device.expect_release("2")
    expect_kept(device)


@pytest.mark.full
def test_in_the_trial_before_the_commit(machines, card_with, release):
    once = "#!/bin/sh\n[ ! -e /var/tried ] || exit 0\ntouch /var/tried\nsync\ntouch /run/waiting\nsleep 1d\n"
    device = machines(card_with(release("2", {"usr/lib/abupdate/health.d/slow": once})))
    device.power_on()
    device.wait_until("[ -e /run/waiting ]")
    device.cut_power()

    device.boot()
    assert expect_another_try(device, "a power cut")
    device.reboot()
    device.expect_release("2")
    expect_kept(device)


@pytest.mark.full
@pytest.mark.strategy("snapshot")
def test_while_the_data_partition_grows(machines, new_card, image):
    device = machines(new_card)
    device.power_on()
    device.wait_for_writes(beyond=CARD_SIZE - MIB)  # the table's second copy moves there first
    device.cut_power()

    device.boot()
    assert device.expect_release("1")["warnings"] == []
    assert (
        int(device.run("findmnt", "--bytes", "-no", "SIZE", "/var").output) > CARD_SIZE - image.stat().st_size
    )
    assert device.run("sfdisk", "--dump", "/dev/vda").errors == ""
