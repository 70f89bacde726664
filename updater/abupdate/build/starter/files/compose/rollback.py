"""Run with 'sudo pytest'. The device starts from the oldest image in shipped/ or mkosi.output/."""


def get(device, path):
    return device.run("busybox", "wget", "-q", "-O", "-", f"http://127.0.0.1:8080{path}").output


def test_an_update_commits_and_a_broken_one_falls_back(device, new_bundle, broken_bundle):
    device.boot()
    starts = int(get(device, "/cgi-bin/starts"))

    update = device.apply(new_bundle)
    assert update["result"] == "reboot-needed", "build a release that is newer than the image"
    device.reboot()
    device.expect_release(update["version"])
    assert int(get(device, "/cgi-bin/starts")) == starts + 1

    device.trust_signer_of(broken_bundle)
    broken = device.apply(broken_bundle)
    device.reboot()
    status = device.expect_release(update["version"])
    assert status["fallback"]["version"] == broken["version"]
    # The start in the failed trial is not counted, since the volume has fallen back too.
    assert int(get(device, "/cgi-bin/starts")) == starts + 2
