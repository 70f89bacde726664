"""Run with 'sudo pytest'. The device starts from the oldest image in shipped/ or mkosi.output/."""


def get(device, path):
    return device.run("busybox", "wget", "-q", "-O", "-", f"http://127.0.0.1:8080{path}").output


def test_an_update_commits_and_a_broken_one_falls_back(device, new_bundle, broken_bundle):
    device.boot()
    get(device, "/")
    visits = get(device, "/api/visits")

    update = device.apply(new_bundle)
    assert update["result"] == "reboot-needed", "build a release that is newer than the image"
    device.reboot()
    device.expect_release(update["version"])
    assert get(device, "/api/visits") == visits != "0"

    device.trust_signer_of(broken_bundle)
    broken = device.apply(broken_bundle)
    device.reboot()
    status = device.expect_release(update["version"])
    assert status["fallback"]["version"] == broken["version"]
    assert get(device, "/api/visits") == visits != "0"
