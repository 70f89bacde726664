"""Update, commit, fallback and rollback, on each kind of machine."""

import shutil
import subprocess

import pytest

from abupdate.encode.writer import write_delta
from abupdate.service.access import Access
from abupdate.signing import keys
from abupdate.vm import Board, Boot
from stories import BROKEN_SERVICE, NEW_INITRD, copy_of, expect_kept, hat
from trees import put

NOTE = "#!/bin/sh\ncat /proc/device-tree/soc/i2c*/hat/revision | tr -d '\\0' >>/var/hats\nsync\n"
NOTE_THE_HAT = {"usr/lib/abupdate/health.d/a-hat": NOTE}


def partition(device):
    return device.shell("lsblk -no PARTLABEL $(findmnt -nvo SOURCE /)").output.strip()


def page(device):
    return device.run("busybox", "wget", "-qO-", "http://127.0.0.1:8080/").output


@pytest.mark.full
@pytest.mark.strategy("snapshot")
def test_a_pi_3_commits_a_release_with_a_hat(machines, new_card, release, cli, scratch):
    card = copy_of(new_card, scratch / "card.img")
    cli("apply", release("2", {**hat(2), **NOTE_THE_HAT}), "--disk", card)
    device = machines(card, Board.RASPI3B)
    device.boot()
    device.expect_release("2")
    assert (device.boots, device.run("cat", "/var/hats").output) == ([Boot(2, True)], "2")


@pytest.mark.full
@pytest.mark.strategy("snapshot")
@pytest.mark.parametrize("board", [Board.RASPI3B, Board.EDK2])
@pytest.mark.minutes(7)
def test_update_and_fallback(machines, new_card, release, board, scratch):
    card = copy_of(new_card, scratch / "card.img")
    with Access(card).locked("test") as disk:
        shutil.copy(release("2", {**NEW_INITRD, **hat(2), **NOTE_THE_HAT}), disk.data.mount)
        shutil.copy(release("3", {**BROKEN_SERVICE, **hat(3), **NOTE_THE_HAT}), disk.data.mount)
    device = machines(card, board)
    device.boot()
    device.expect_release("1")
    efivars = device.run("findmnt", "-no", "OPTIONS", "/sys/firmware/efi/efivars").output
    assert efivars.startswith("rw" if board is Board.EDK2 else "ro")

    device.abupdate("apply", "/run/abupdate/data/2.abu")
    device.reboot()
    device.expect_release("2")

    device.abupdate("apply", "/run/abupdate/data/3.abu")
    device.reboot()
    assert device.expect_release("2")["fallback"]["version"] == "3"
    assert device.boots == [Boot(1, False), Boot(2, True), Boot(3, True), Boot(2, False)]
    # Another board leaves the Pi's device tree out.
    assert device.run("cat", "/var/hats").output == ("232" if board is Board.RASPI3B else "")


@pytest.mark.full
@pytest.mark.minutes(8)
def test_update_fallback_and_rollback_on_uboot(running, release, strategy, built, image_key):
    device = running
    identity = device.run("cat", "/etc/machine-id").output

    two = release("2", {**NEW_INITRD, "etc/shipped.conf": "from 2"})
    delta = two.with_name("1-2.abu")
    write_delta(built / "appliance_1.abu", two, delta, [keys.load_private(image_key)])
    assert device.apply(delta)["result"] == "reboot-needed"
    assert device.server.bytes_sent < 20_000
    assert device.status()["default"] == "1"
    device.shell("echo late >/etc/late.conf")
    device.reboot()
    device.expect_release("2")
    assert page(device) == "Hello 2"
    assert device.run("cat", "/etc/late.conf", "/etc/shipped.conf").output == "late\nfrom 2"
    assert device.apply(two)["result"] == "nothing-to-do"
    expect_kept(device)

    spoiler = "#!/bin/sh\necho spoilt >/etc/mine.conf\n"
    three = release("3", {**BROKEN_SERVICE, "usr/lib/abupdate/health.d/a-spoiler": spoiler})
    device.start_apply(three, "--reboot")
    device.wait_for_event("RESET")
    device.settle()
    fallback = device.expect_release("2")["fallback"]
    assert fallback["reason"] == "the health check hello failed; failed units: hello.service"
    assert any("/usr/share/helo" in line for line in fallback["log"])
    assert "--retry" in device.run("abupdate", "apply", device.url(three), check=False).errors
    assert device.shell("cat /run/abupdate/data/set-aside/*/upper/mine.conf").output == "spoilt\n"
    expect_kept(device)

    four = release("4", {"usr/lib/abupdate/subvolumes": "/opt/app", "opt/app/version": "4"})
    before = device.server.bytes_sent
    device.apply(four)
    assert device.server.bytes_sent - before < four.stat().st_size / 20
    device.reboot()
    status = device.expect_release("4")
    assert ([release["version"] for release in status["releases"]], status["warnings"]) == (["4", "2"], [])
    assert device.run("btrfs", "subvolume", "list", "-d", "/").output == ""
    device.run("btrfs", "subvolume", "show", "/opt/app")
    device.shell("echo under 4 >/etc/late.conf")
    assert partition(device) == {"snapshot": "system", "seed": "system-a"}[strategy]

    assert device.abupdate("rollback")["result"] == "reboot-needed"
    device.reboot()
    device.expect_release("2")
    assert partition(device) == {"snapshot": "system", "seed": "system-b"}[strategy]
    assert device.run("cat", "/etc/late.conf", "/etc/machine-id").output == "under 4\n" + identity
    assert device.run("test", "-e", "/opt/app", check=False).status == 1
    expect_kept(device)
    installs = [(boot.install, boot.trial) for boot in device.boots]
    assert installs == [(1, False), (2, True), (3, True), (2, False), (4, True), (2, False)]


@pytest.mark.full
@pytest.mark.strategy("seed")  # the harder case; the disk tier has both
@pytest.mark.minutes(5)
def test_a_package_installed_by_dpkg_falls_back_with_its_release(machines, card_with, release, tmp_path):
    package = tmp_path / "package"
    put(
        package,
        "DEBIAN/control",
        "Package: probe\nVersion: 7\nArchitecture: all\nMaintainer: -\nDescription: -\n",
    )
    put(package, "DEBIAN/postinst", "#!/bin/sh\necho configured >/usr/share/probe\n", 0o755)
    # Its health check leaves a note of what the trial saw, and fails.
    check = "#!/bin/sh\n{ dpkg-query -W probe; cat /usr/share/probe; abupdate status; } >/var/seen\nexit 1\n"
    put(package, "usr/lib/abupdate/health.d/probe", check, 0o755)
    subprocess.run(["dpkg-deb", "--build", package], check=True)

    device = machines(card_with(release("2", {"usr/lib/abupdate/abupdate.conf": "AllowRun=yes"})))
    device.boot()
    device.run("busybox", "wget", "-O", "/tmp/probe.deb", device.url(tmp_path / "package.deb"))
    assert "is staged" in device.run("abupdate", "run", "--", "dpkg", "-i", "/tmp/probe.deb").output
    assert device.run("dpkg-query", "-W", "probe", check=False).status == 1
    device.reboot()
    seen = device.run("cat", "/var/seen").output
    assert seen.startswith("probe\t7\nconfigured\n")
    assert "2 (trial, locally changed)" in seen
    assert not device.expect_release("2")["locally_changed"]
    assert device.run("dpkg-query", "-W", "probe", check=False).status == 1


@pytest.mark.strategy("snapshot")
@pytest.mark.full
def test_an_application_can_decide(machines, card_with, release):
    device = machines(card_with(release("2", {"etc/abupdate/abupdate.conf": "AutoCommit=no"})))
    device.power_on()
    device.wait_for_verdict()
    device.wait_until("grep -q '\"healthy\": true' /run/abupdate/state/state.json")
    status = device.status()
    assert (status["running"], status["default"], status["health"]) == ("2", "1", "passed")
    assert "is the default" in device.run("abupdate", "apply", device.url(release("3")), check=False).errors

    assert device.abupdate("commit")["result"] == "done"
    device.settle()
    device.expect_release("2")
    assert device.boots == [Boot(2, True)]


@pytest.mark.strategy("snapshot")
@pytest.mark.full
def test_a_clone_beside_the_card_is_left_alone(machines, used_card, image, release, scratch):
    clone = copy_of(image, scratch / "clone.img")
    written = clone.stat().st_mtime_ns
    device = machines(used_card)
    device.power_on(second_disk=clone)
    device.settle()
    assert device.shell("ls /dev/vd?5 | wc -l").output == "2\n"
    device.apply(release("2"))
    assert device.status()["next_boot"] == "2"
    device.run("sync")
    device.cut_power()
    assert clone.stat().st_mtime_ns == written


@pytest.mark.strategy("snapshot")
@pytest.mark.full
@pytest.mark.parametrize("profiles", [["pi5"]])
@pytest.mark.minutes(10)
def test_the_kernel_for_the_pi_5(machines, new_card, release, built, image):
    [modules] = built.glob("tree/usr/lib/modules/*")
    assert not modules.name.startswith("6.12.")
    assert b"sdhci-brcmstb.ko" in (modules / "initrd").read_bytes()
    assert b"bcm2712-rpi-5-b.dtb" in subprocess.check_output(["mdir", "-b", "-i", f"{image}@@4M", "::slot-a"])
    device = machines(new_card)
    device.boot()
    assert device.run("uname", "-r").output.strip() == modules.name
    for version, files in (("2", {}), ("3", BROKEN_SERVICE)):
        device.apply(release(version, files))
        device.reboot()
        status = device.expect_release("2")
    assert status["fallback"]["version"] == "3"
