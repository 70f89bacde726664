"""Run with 'sudo pytest'. The device starts from the oldest image in shipped/ or mkosi.output/."""


def test_an_update_commits_and_a_broken_one_falls_back(device, new_bundle, broken_bundle):
    device.boot()

    update = device.apply(new_bundle)
    assert update["result"] == "reboot-needed", "build a release that is newer than the image"
    device.reboot()
    device.expect_release(update["version"])

    device.trust_signer_of(broken_bundle)
    broken = device.apply(broken_bundle)
    device.reboot()
    status = device.expect_release(update["version"])
    assert status["fallback"]["version"] == broken["version"]
