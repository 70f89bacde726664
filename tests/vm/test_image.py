"""The image that `abupdate build` makes."""

import json
import subprocess

import pytest

from abupdate.service.access import Access
from abupdate.vm import Board
from abupdate.vm.storage import CARD_SIZE
from trees import built_picture, picture

pytestmark = pytest.mark.minutes(0.5)


@pytest.mark.strategy("snapshot")
def test_the_first_boot(running, image):
    device = running
    assert device.expect_release("1")["warnings"] == []
    assert device.run("systemctl", "is-system-running", "--wait", check=False).output == "running\n"
    assert "Read-only" in device.run("touch", "/usr/x", check=False).errors
    device.run("systemctl", "is-active", "systemd-timesyncd.service")
    device.run("/usr/lib/systemd/systemd-networkd-wait-online", "--any", "--ipv4")
    watchdog = device.run(
        "cat", "/sys/class/watchdog/watchdog0/state", "/sys/class/watchdog/watchdog0/timeout"
    )
    assert watchdog.output == "active\n63\n"
    assert device.run("cat", "/proc/sys/kernel/panic").output == "5\n"
    assert "systemd" in device.run("dpkg-query", "--show", "systemd").output
    assert device.run("cat", "/proc/sys/kernel/sched_autogroup_enabled").output == "0\n"

    data = int(device.run("findmnt", "--bytes", "-no", "SIZE", "/var").output)
    assert data > CARD_SIZE - image.stat().st_size
    with image.open("rb") as file:
        mbr = file.read(512)
    assert (mbr[450], mbr[466]) == (0x0C, 0xEE)
    assert device.shell("head -c 512 /dev/vda | od -An -v -tx1 | tr -d ' \n'").output == mbr.hex()

    assert device.run("systemctl", "is-active", "abupdate-api.service", check=False).output == "inactive\n"
    user = ["setpriv", "--reuid=daemon", "--regid=daemon"]
    seen = device.run(*user, "--groups=abupdate-read", "abupdate", "status", "--json").output
    assert json.loads(seen) == device.status()
    assert (
        "the group abupdate-read"
        in device.run(*user, "--clear-groups", "abupdate", "status", check=False).errors
    )
    assert device.run(
        *user, "--groups=abupdate-read", "test", "-w", "/run/abupdate-api/act.sock", check=False
    ).status

    assert len(device.run("cat", "/etc/machine-id").output.strip()) == 32
    offered = device.run("ssh-keyscan", "-T", "120", "-t", "ed25519", "127.0.0.1").output.split()[-1]
    assert offered in device.run("cat", "/run/abupdate/state/ssh_host_ed25519_key.pub").output


@pytest.mark.strategy("snapshot")
def test_no_secret_or_identity_is_baked_in(built, image_key):
    tree = built / "tree"
    assert (tree / "etc/machine-id").read_text() == ""
    assert not list(tree.rglob("ssh_host_*"))
    assert not list(tree.rglob("random-seed"))
    assert not (tree / "work").exists()
    assert "AllowPush=yes" not in (tree / "usr/lib/abupdate/abupdate.conf").read_text()
    for line in (tree / "etc/shadow").read_text().splitlines():
        assert line.split(":")[1] in ("*", "!", "!*")
    assert [key.read_text() for key in tree.glob("usr/lib/abupdate/keys/*")] == [
        image_key.with_suffix(".pub").read_text()
    ]
    shipped = {path.name for path in tree.glob("usr/lib/python3/dist-packages/abupdate/*")}
    assert "device" in shipped
    assert not shipped & {"build", "host", "pi", "remote", "vm"}


@pytest.mark.strategy("snapshot")
def test_the_modules_are_those_that_a_pi_can_use(built):
    [folder] = built.glob("tree/usr/lib/modules/*")
    listed = {line.partition(":")[0] for line in (folder / "modules.dep").read_text().splitlines()}
    assert listed == {str(path.relative_to(folder)) for path in folder.rglob("*.ko*")}
    names = {path.rpartition("/")[2].removesuffix(".ko") for path in listed}
    on_board = {"vc4", "v3d", "brcmfmac", "genet", "lan78xx", "smsc95xx", "spi-bcm2835", "hci_uart"}
    assert on_board | {"option", "qmi_wwan", "cdc_mbim", "mhi_pci_generic", "uvcvideo", "nvme"} <= names
    assert not names & {"amdgpu", "mlx5_core", "msm", "rockchipdrm", "megaraid_sas"}


@pytest.mark.strategy("snapshot", full="seed")
def test_the_flashed_image_and_the_bundle_hold_the_built_tree(built, image, image_key, scratch, cli):
    card = scratch / "card.img"
    copied = subprocess.run(
        ["bmaptool", "copy", f"{image}.zst", card], capture_output=True, text=True, check=True
    )
    assert "discovered bmap file" in copied.stderr
    bundle = built / "appliance_1.abu"
    expected = built_picture(built / "tree")
    with Access(card).reading() as device:
        assert picture(device.tree(device.default)) == expected
    assert json.loads(cli("apply", bundle, "--disk", card, "--json").stdout)["result"] == ("nothing-to-do")
    cli("extract", bundle, scratch / "tree", "--trust", image_key.with_suffix(".pub"))
    assert picture(scratch / "tree") == expected


@pytest.mark.full
@pytest.mark.strategy("seed")
def test_both_strategies_have_the_same_bundle(built, images):
    assert (built / "appliance_1.abu").read_bytes() == (
        images.build("snapshot") / "appliance_1.abu"
    ).read_bytes()


@pytest.mark.strategy("snapshot", full="seed")
def test_the_firmware_partition_serves_every_board(image):
    listed = subprocess.run(
        ["mdir", "-b", "-/", "-i", f"{image}@@4M", "::"],
        capture_output=True,
        text=True,
        check=True,
    )
    boards = ["2837-rpi-3-b", "2837-rpi-3-b-plus", "2837-rpi-zero-2-w", "2711-rpi-4-b", "2711-rpi-cm4-io"]
    needed = [
        "bootcode.bin",
        "start.elf",
        "fixup.dat",
        "start4.elf",
        "fixup4.dat",
        "config.txt",
        "start-a.elf",
        "start4-a.elf",
        "slot-a/u-boot.bin",
    ]
    assert {f"::/{name}" for name in needed + [f"slot-a/bcm{board}.dtb" for board in boards]} <= set(
        listed.stdout.split()
    )


@pytest.mark.full
@pytest.mark.minutes(3)
@pytest.mark.strategy("snapshot")
def test_the_hardwares_groups_have_their_devices(machines, new_card):
    device = machines(new_card, Board.RASPI3B)
    device.boot()
    device.run("udevadm", "settle")
    groups = {"/dev/gpiochip0": "gpio", "/dev/i2c-1": "i2c", "/dev/ttyAMA0": "dialout", "/dev/fb0": "video"}
    groups = {path: f"{group} 660" for path, group in groups.items()}
    groups["/sys/class/pwm/pwmchip0/export"] = "gpio 220"
    found = device.run("stat", "--format=%n %G %a", *groups, check=False).output.splitlines()
    assert dict(line.split(" ", 1) for line in found) == groups
