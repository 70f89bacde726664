"""Update, commit, fallback and rollback, on each kind of machine."""

import subprocess

import pytest

from abupdate.vm import Board, Boot

# Padding is legal in an initrd, and makes a new boot file.
NEW_INITRD = {"usr/lib/modules/*/initrd": lambda old: old + bytes(512)}
BROKEN_SERVICE = {
    "usr/lib/systemd/system/hello.service": lambda old: old.replace(b"share/hello", b"share/helo")
}


def page(device):
    return device.run("busybox", "wget", "-qO-", "http://127.0.0.1:8080/").output


@pytest.mark.parametrize("board", [Board.RASPI3B, Board.EDK2])
def test_update_and_fallback(machines, new_card, release, board):
    device = machines(new_card, board)
    device.boot()
    device.expect_release("1")
    efivars = device.run("findmnt", "-no", "OPTIONS", "/sys/firmware/efi/efivars").output
    assert efivars.startswith("rw" if board is Board.EDK2 else "ro")

    device.apply(release("2", NEW_INITRD))
    device.reboot()
    device.expect_release("2")

    device.apply(release("3", BROKEN_SERVICE))
    device.reboot()
    assert device.expect_release("2")["fallback"]["version"] == "3"
    assert device.boots == [Boot(1, False), Boot(2, True), Boot(3, True), Boot(2, False)]


def test_update_fallback_and_rollback_on_uboot(machines, used_card, release, expect_kept):
    device = machines(used_card)
    device.boot()
    identity = device.run("cat", "/etc/machine-id").output

    two = release("2", {**NEW_INITRD, "etc/shipped.conf": "from 2"})
    assert device.apply(two)["result"] == "reboot-needed"
    assert device.server.bytes_sent < two.stat().st_size / 20
    assert device.status()["default"] == "1"
    device.shell("echo late >/etc/late.conf")
    device.reboot()
    device.expect_release("2")
    assert page(device) == "Hello 2"
    assert device.run("cat", "/etc/late.conf", "/etc/shipped.conf").output == "late\nfrom 2"
    assert device.apply(two)["result"] == "nothing-to-do"
    expect_kept(device)

    device.shell("echo under 2 >/etc/late.conf")
    spoiler = "#!/bin/sh\necho spoilt >/etc/mine.conf\n"
    three = release("3", {**BROKEN_SERVICE, "usr/lib/abupdate/health.d/a-spoiler": spoiler})
    url = device.url(three)
    device.run("systemd-run", "abupdate", "apply", url, "--reboot")
    device.wait_for_event("RESET")
    device.settle()
    fallback = device.expect_release("2")["fallback"]
    assert fallback["reason"] == "the health check hello failed; failed units: hello.service"
    assert any("/usr/share/helo" in line for line in fallback["log"])
    assert "--retry" in device.run("abupdate", "apply", device.url(three), check=False).errors
    assert device.shell("cat /run/abupdate/data/set-aside/*/upper/mine.conf").output == "spoilt\n"
    expect_kept(device)

    assert device.abupdate("rollback")["result"] == "reboot-needed"
    device.reboot()
    device.expect_release("1")
    assert device.run("cat", "/etc/late.conf", "/etc/machine-id").output == "under 2\n" + identity
    assert device.run("test", "-e", "/etc/shipped.conf", check=False).status == 1
    expect_kept(device)
    assert device.boots == [Boot(1, False), Boot(2, True), Boot(3, True), Boot(2, False), Boot(1, False)]


def test_an_application_can_decide(machines, card_with, release):
    device = machines(card_with(release("2", {"etc/abupdate/abupdate.conf": "AutoCommit=no"})))
    device.power_on()
    device.wait_for_verdict()
    device.shell("until grep -q '\"healthy\": true' /run/abupdate/state/state.json; do sleep 1; done")
    status = device.status()
    assert (status["running"], status["default"], status["health"]) == ("2", "1", "passed")
    assert "is the default" in device.run("abupdate", "apply", device.url(release("3")), check=False).errors

    assert device.abupdate("commit")["result"] == "done"
    device.settle()
    device.expect_release("2")
    assert device.boots == [Boot(2, True)]


def test_a_clone_beside_the_card_is_left_alone(machines, used_card, built, release, tmp_path):
    clone = tmp_path / "clone.img"
    subprocess.run(["cp", "--sparse=always", built / "appliance_1.img", clone], check=True)
    written = clone.stat().st_mtime_ns
    device = machines(used_card)
    device.power_on(second_disk=clone)
    device.settle()
    assert device.shell("ls /dev/vd?5 | wc -l").output == "2\n"
    device.apply(release("2"))
    device.reboot()
    device.expect_release("2")
    device.cut_power()
    assert clone.stat().st_mtime_ns == written
