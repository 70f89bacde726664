"""A device that was flashed with an earlier release of abupdate."""

import pytest

from abupdate.host import cache
from abupdate.vm import Boot, prepare_disk
from stories import expect_kept, keep_files


@pytest.mark.full
@pytest.mark.minutes(20)
def test_its_image_takes_todays_release_and_rolls_back(released, strategy, machines, images, scratch):
    todays = images.build("snapshot") / "appliance_1.abu"  # both strategies have the same bundle
    options = ["--version=0", "--compatible=appliance", f"--strategy={strategy}", f"--key={images.key}"]
    with cache.locked("tests-build"):
        released.run("build", *options, cwd=scratch)
    device = machines(prepare_disk(scratch / "mkosi.output/appliance_0.img", scratch / "card.img"))
    device.boot()
    assert device.expect_release("0")["warnings"] == []
    keep_files(device)
    identity = device.run("cat", "/etc/machine-id").output

    assert device.apply(todays)["result"] == "reboot-needed"
    device.reboot()
    status = device.expect_release("1")
    assert (status["rollback_to"], status["warnings"]) == ("0", [])
    expect_kept(device)

    assert device.abupdate("rollback")["result"] == "reboot-needed"
    device.reboot()
    status = device.expect_release("0")
    assert ([item["version"] for item in status["rejected"]], status["warnings"]) == (["1"], [])
    assert device.run("cat", "/etc/machine-id").output == identity
    expect_kept(device)
    assert device.boots == [Boot(1, False), Boot(2, True), Boot(1, False)]
