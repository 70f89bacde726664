"""Run with 'sudo pytest'. The device starts from the oldest image in shipped/ or mkosi.output/."""

import time
from pathlib import Path

import pytest

SCREENS = Path(__file__).with_name("mkosi.output") / "screens"


def screen(device, name):
    """Waits for a picture that is not blank and stands still. Saves it, and returns its pixels."""
    if not device.emulated:
        return None  # look at it yourself
    last = None
    for _ in range(30):
        pixels = device.screenshot(SCREENS / "now.ppm").read_bytes().split(b"\n", 3)[3]
        if pixels == last and pixels.count(pixels[:3]) * 3 < len(pixels) * 0.999:
            device.screenshot(SCREENS / f"{name}.png")
            return pixels
        last = pixels
        time.sleep(10)
    raise AssertionError(f"the screen is blank, or keeps changing: {device.screenshot(SCREENS / 'now.png')}")


@pytest.mark.abupdate_machine(memory="1G", display=True)
def test_an_update_commits_and_a_broken_one_falls_back(device, new_bundle, broken_bundle):
    device.boot()
    screen(device, "first")

    update = device.apply(new_bundle)
    assert update["result"] == "reboot-needed", "build a release that is newer than the image"
    device.reboot()
    device.expect_release(update["version"])
    updated = screen(device, "updated")

    device.trust_signer_of(broken_bundle)
    broken = device.apply(broken_bundle)
    device.reboot()
    status = device.expect_release(update["version"])
    assert status["fallback"]["version"] == broken["version"]
    assert screen(device, "fallen-back") == updated
