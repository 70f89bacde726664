"""Boot sets on a Pi 3, through the real U-Boot, tryboot.efi and systemd-boot, and a model of the firmware."""

import shutil
from hashlib import sha256

import pytest

from abupdate.boot.boot_set import FOLDER
from abupdate.host import cache, loaders
from abupdate.service.access import Access
from abupdate.vm import Board, Boot, prepare_disk
from cards import sh
from released import FIRST, LAST
from stories import copy_of
from trees import put

# Overlays whose drivers need no more than QEMU's GPIOs, and what each then makes in /sys.
HATS = {
    "gpio-fan": "bus/platform/drivers/gpio-fan/gpio-fan@c",
    "gpio-led,label=hat": "class/leds/hat",
    "i2c-gpio,bus=7": "devices/platform/i2c-gpio@7/i2c-7",
}
LINES = "".join(["\n[all]\ndtparam=spi=on\n", *(f"dtoverlay={hat}\n" for hat in HATS)]).encode()
SPI = {f"{FOLDER}/firmware/slot-@/settings.txt": lambda old: old + LINES}
QUIET = dict.fromkeys(SPI, lambda old: old + LINES + b"dtoverlay=disable-serial-console\n")
NO_FIRMWARE = {f"{FOLDER}/firmware/start-@.elf": lambda old: old[4096:]}
DATA = "/run/abupdate/data"


def opens_spi(device, *groups):
    user = ["setpriv", "--reuid=nobody", "--regid=nogroup", *(groups or ["--clear-groups"])]
    return not device.run(*user, "sh", "-c", ": <>/dev/spidev0.0", check=False).status


def has_spi(device):
    return not device.run("test", "-e", "/dev/spidev0.0", check=False).status


def expect_a_free_serial_port(device):
    """Nothing has been sent since the power came on, and nothing else reads it."""
    assert device.link.console == ""
    script = "exec <>/dev/serial0; stty raw -echo clocal; echo ask >&0; head -c 7"
    job = device.start("setpriv", "--reuid=nobody", "--regid=nogroup", "--groups=dialout", "sh", "-c", script)
    device.link.wait("the application's question", lambda: "ask" in device.link.console)
    device.link.powered().send("console", b"answer\n")
    # QEMU's mini UART has no divisor latch, and sends the byte that Linux writes there when the port opens.
    assert (job.wait().output, device.link.console[1:]) == ("answer\n", "ask\n")


def bring(card, *bundles):
    """A Pi 3 in QEMU has no network."""
    with Access(card).locked("test") as disk:
        for bundle in bundles:
            shutil.copy(bundle, disk.data.mount)


@pytest.fixture
def stick(scratch):
    """With a boot partition, which U-Boot must not take for the card's."""
    with (path := scratch / "stick.img").open("wb") as file:
        file.truncate(64 << 20)
    sh("sfdisk", path, input=b"label: gpt\nstart=2048, size=120000, type=uefi, name=esp\n")
    sh("mkfs.fat", "--offset=2048", path, 60000)
    return path


@pytest.mark.strategy("snapshot")  # on two partitions, staging release 3 gives up release 1
@pytest.mark.parametrize(
    "whole",
    [
        pytest.param(False, marks=pytest.mark.minutes(8), id="core"),
        pytest.param(True, marks=[pytest.mark.full, pytest.mark.minutes(12)], id="whole"),
    ],
)
def test_a_set_brings_spi_a_broken_one_falls_back_and_a_rollback_takes_it_away(
    machines, new_card, release, cli, scratch, stick, whole
):
    """The core does without the two boots of release 1, and applies at the workstation."""
    card, two = copy_of(new_card, scratch / "card.img"), release("2", QUIET)
    three = release("3", {**QUIET, **NO_FIRMWARE})
    if whole:
        bring(card, two, three)
    else:
        cli("apply", two, "--disk", card)
    device = machines(card, Board.RASPI3B)
    device.firmware.card_is_second = True
    device.power_on(usb_disk=stick)
    device.settle()
    if whole:
        assert device.expect_release("1")["boot_set"]["slot"] == "a"
        assert not has_spi(device)
        device.abupdate("apply", f"{DATA}/2.abu")
        device.reboot()

    second = device.expect_release("2")["boot_set"]
    device.run("ls", "-d", *(f"/sys/{path}" for path in HATS.values()))
    assert (second["slot"], second["booted_slot"], second["trial"]) == ("b", "b", None)
    assert (opens_spi(device, "--groups=spi"), opens_spi(device)) == (True, False)
    loader = device.shell("cat /sys/firmware/efi/efivars/LoaderImageIdentifier-*").output
    assert "slot-b" in loader.replace("\0", "")

    if whole:
        device.abupdate("apply", f"{DATA}/3.abu")
        device.link.console = ""
        device.reboot()
    else:
        device.run("sync")
        cli("apply", three, "--disk", card := device.export(scratch / "second.img"))
        (device := machines(card, Board.RASPI3B)).boot()
    status = device.expect_release("2")
    assert device.firmware.halts == ["start-a.elf is not firmware"]
    assert (status["fallback"]["version"], status["fallback"]["reason"]) == (
        "3",
        "its boot set did not start",
    )
    assert (status["boot_set"], status["trial"], has_spi(device)) == (second, None, True)
    expect_a_free_serial_port(device)
    chip = device.run("udevadm", "info", "--query=path", "/dev/gpiochip-header").output
    assert "/3f200000.gpio/" in chip

    assert device.abupdate("rollback")["version"] == "1"
    if whole:
        device.reboot()
        assert device.expect_release("1")["boot_set"]["booted_slot"] == "a"
        assert not has_spi(device)
    else:
        settings = ["-i", "/run/abupdate/partitions/firmware", "::/config.txt", "::/slot-a/settings.txt"]
        text = device.run("mtype", *settings).output
        assert ("os_prefix=slot-a/" in text, "spi=on" in text) == (True, False)


@pytest.mark.full
@pytest.mark.minutes(6)
@pytest.mark.strategy("snapshot")
def test_a_pi_4_commits_a_set(machines, new_card, release, cli, scratch):
    card = copy_of(new_card, scratch / "card.img")
    cli("apply", release("2", SPI), "--disk", card)
    device = machines(card, Board.RASPI4B)
    device.boot()
    boot_set = device.expect_release("2")["boot_set"]
    assert (boot_set["slot"], boot_set["booted_slot"], has_spi(device)) == ("b", "b", True)


@pytest.mark.full
@pytest.mark.minutes(6)
@pytest.mark.strategy("seed")
def test_firmware_that_ignores_the_request_costs_nothing(machines, new_card, release, cli, scratch):
    card = copy_of(new_card, scratch / "card.img")
    cli("apply", release("2", SPI), "--disk", card)
    device = machines(card, Board.RASPI3B)
    device.firmware.honours_tryboot = False
    device.boot()
    status = device.expect_release("2")
    assert "the firmware ignores the request" in status["boot_set"]["problem"]
    assert (status["boot_set"]["slot"], status["fallback"], has_spi(device)) == ("a", None, False)


@pytest.mark.full
@pytest.mark.minutes(20)
@pytest.mark.strategy("snapshot")
@pytest.mark.parametrize("released", [FIRST], indirect=True)
def test_a_card_of_the_first_release_moves_to_slots_with_its_lines(
    released, machines, built, images, scratch
):
    put(scratch, "extra/boot/firmware/config.txt", "dtparam=spi=on\n")
    options = ["--version=0", "--compatible=appliance", "--extra-tree=extra", f"--key={images.key}"]
    with cache.locked("tests-build"):
        released.run("build", *options, cwd=scratch)
    card = prepare_disk(scratch / "mkosi.output/appliance_0.img", scratch / "card.img")
    bring(card, built / "appliance_1.abu")
    device = machines(card, Board.RASPI3B)
    device.boot()
    assert not has_spi(device)
    device.abupdate("apply", f"{DATA}/appliance_1.abu")
    device.reboot()
    boot_set = device.expect_release("1")["boot_set"]
    assert (boot_set["slot"], boot_set["trial"]["slot"]) == (None, "a")

    device.reboot()
    boot_set = device.expect_release("1")["boot_set"]
    assert (boot_set["slot"], boot_set["booted_slot"], has_spi(device)) == ("a", "a", True)

    device.abupdate("rollback")
    device.reboot()
    device.expect_release("0")
    assert device.boots == [Boot(1, False), Boot(2, True), Boot(2, False), Boot(1, False)]


@pytest.mark.full
@pytest.mark.minutes(20)
@pytest.mark.strategy("snapshot")
@pytest.mark.parametrize("released", [LAST], indirect=True)
def test_a_card_of_the_last_release_takes_todays_set_and_goes_back(
    released, machines, built, images, scratch
):
    with cache.locked("tests-build"):
        released.run("build", "--version=0", "--compatible=appliance", f"--key={images.key}", cwd=scratch)
    card = prepare_disk(scratch / "mkosi.output/appliance_0.img", scratch / "card.img")
    released.run("apply", built / "appliance_1.abu", "--disk", card)
    device = machines(card, Board.RASPI3B)
    device.boot()
    status = device.expect_release("1")
    assert (status["boot_set"]["slot"], status["boot_set"]["booted_slot"], status["warnings"]) == (
        "b",
        "b",
        [],
    )
    u_boot = device.shell(
        "mtype -i /run/abupdate/partitions/firmware ::/slot-b/u-boot.bin | sha256sum"
    ).output
    assert u_boot.split()[0] == sha256((loaders.ensure(loaders.PI) / "u-boot.bin").read_bytes()).hexdigest()

    device.abupdate("rollback")
    device.reboot()
    assert device.expect_release("0")["boot_set"]["booted_slot"] == "a"
