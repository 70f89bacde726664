"""The device's data: falling back with a release, encrypted, reset and checked."""

import hashlib
import mmap
import os
import re
from contextlib import suppress

import pytest

from abupdate.disk import table
from abupdate.vm import TPM_ARGUMENT
from cards import sh
from stories import copy_of, expect_kept, expect_set_aside, notes, with_app
from trees import noise

pytestmark = pytest.mark.strategy("snapshot")


def fall_back(device, bundle, version):
    before = notes(device, 1, "before")
    device.apply(bundle)
    notes(device, 1, "late")
    device.reboot()
    status = device.expect_release(version)
    assert status["fallback"]["reason"] == "the health check app failed"
    assert notes(device, 1) == [*before, "late"]
    expect_set_aside(device, "late", "boot-of-2")
    return status


@pytest.mark.full
def test_a_migrated_database_falls_back_with_its_release(running, release):
    device = running
    device.run("groupadd", "mine")
    files = {
        "etc/group": lambda old: old + b"app:x:900:\n",
        "etc/gshadow": lambda old: old + b"app:!::\n",
        "usr/lib/abupdate/health.d/accounts": "#!/bin/sh\ngetent group mine app\n",
    }
    status = fall_back(device, release("2", {**with_app(2, healthy=False), **files}), "1")
    assert ([item["name"] for item in status["set_aside"]], status["warnings"]) == (["data-1", "etc-1"], [])
    expect_kept(device)
    assert "/etc/mine.conf" in device.run("abupdate", "etc").output


@pytest.mark.full
@pytest.mark.minutes(4)
def test_rot_is_scrubbed_named_and_repaired(machines, card_with, release, scratch):
    content = noise("rot", 300_000)
    two = release("2", {"opt/data": content})
    card = card_with(two)
    with card.open("r+b") as file, mmap.mmap(file.fileno(), 0) as disk:
        disk[disk.find(content[:64], table.read(card)["system"].offset)] ^= 1
    device = machines(card)
    device.boot()
    assert "abupdate-scrub.timer" in device.run("systemctl", "list-timers").output
    device.run("systemctl", "start", "--wait", "abupdate-scrub.service")
    status = device.expect_release("2")
    assert {name: found["errors"] for name, found in status["scrub"]["partitions"].items()} == {
        "system": 1,
        "state": 0,
        "data": 0,
    }
    assert device.run("abupdate", "verify", check=False).output == "/opt/data: unreadable\n"
    assert device.status()["disk_errors"]["system"]["corruption"]
    device.abupdate("verify", "--repair", device.url(two))
    print("fetched", device.server.bytes_sent, "of", two.stat().st_size)
    assert device.server.bytes_sent < two.stat().st_size / 20
    device.reboot()
    assert device.expect_release("2")["rollback_to"] == "1"
    assert device.run("sha256sum", "/opt/data").output[:64] == hashlib.sha256(content).hexdigest()


encrypted = pytest.mark.parametrize("profiles", [["encrypted"]])
SECRET = "a secret that must not be on the card in plain"


def header(device):
    return device.run("cryptsetup", "luksDump", "/run/abupdate/partitions/data").output


def expect_locked_out(device, version):
    """Without its key, the device boots, says why, and writes nothing to the partition."""
    device.fit_key_holders()
    device.reboot()
    assert "its key is neither in a TPM nor on a USB stick" in device.expect_release(version)["warnings"][0]
    stat = device.shell("cat /sys/class/block/$(basename $(readlink /run/abupdate/partitions/data))/stat")
    assert stat.output.split()[6] == "0"


@encrypted
@pytest.mark.full
@pytest.mark.minutes(6)
def test_encrypted_with_a_stick(machines, new_card, release, scratch):
    device = machines(new_card)
    device.boot()
    assert device.expect_release("1")["warnings"] == []
    assert re.search(r"aes-xts-plain64.*argon2id.*Memory:\s+32768", header(device), re.S)
    assert int(device.shell("df --output=size /var | tail -1").output) > 2 << 20
    device.shell(f"echo {SECRET} | tee /var/secret >/etc/secret")
    expect_locked_out(device, "1")

    # It takes an update meanwhile, whose trial finds the stick and the data again.
    device.apply(release("2"))
    device.fit_key_holders(stick=True)
    device.reboot()
    assert device.expect_release("2")["warnings"] == []
    assert device.run("cat", "/var/secret", "/etc/secret").output == f"{SECRET}\n" * 2
    card = device.export(scratch / "card.img")
    with card.open("rb") as file:
        for start, end in extents(file.fileno(), table.read(card)["data"].offset):
            assert SECRET.encode() not in os.pread(file.fileno(), end - start, start)


def extents(fd, position):
    with suppress(OSError):
        while True:
            start = os.lseek(fd, position, os.SEEK_DATA)
            yield start, (position := os.lseek(fd, start, os.SEEK_HOLE))


@encrypted
@pytest.mark.full
@pytest.mark.minutes(10)
def test_encrypted_with_a_tpm_and_then_reset_on_a_cpu_without_aes(machines, new_card, release, scratch):
    card = copy_of(new_card, scratch / "card.img")
    entry = ["-i", f"{card}@@{table.read(card)['esp'].offset}"], "::/loader/entries/abupdate-1.conf"
    text = sh("mtype", *entry[0], entry[1]).stdout.rstrip() + f" {TPM_ARGUMENT}\n".encode()
    sh("mcopy", "-o", *entry[0], "-", entry[1], input=text)
    told = {"usr/lib/kernel/cmdline": lambda old: old + TPM_ARGUMENT.encode()}

    device = machines(card)
    device.fit_key_holders(tpm=True)
    device.boot()
    assert device.expect_release("1")["warnings"] == []
    first = header(device)
    assert ("systemd-tpm2" in first, first.count(": luks2\n")) == (True, 1)
    fall_back(device, release("2", {**with_app(2, healthy=False), **told}), "1")

    # QEMU has no such CPU, so this release is shown a /proc/cpuinfo that lacks the word.
    hide = b"sed s/aes//g /proc/cpuinfo >/run/cpuinfo; mount --bind /run/cpuinfo /proc/cpuinfo\n"
    without_aes = {"usr/lib/abupdate/open-data": lambda old: old.replace(b"set -eu\n", b"set -eu\n" + hide)}
    device.apply(release("3", {**told, **without_aes}))
    device.reboot()
    device.expect_release("3")
    expect_locked_out(device, "3")

    device.fit_key_holders(tpm=True, stick=True)
    device.abupdate("factory-reset", "--yes")
    device.reboot()
    assert (device.expect_release("3")["warnings"], notes(device, 3, "fresh")) == ([], ["fresh"])
    assert "xchacha12,aes-adiantum-plain64" in header(device)

    # The stick stands in for a TPM that has failed.
    device.fit_key_holders(stick=True)
    device.reboot()
    assert notes(device, 3) == ["fresh"]
